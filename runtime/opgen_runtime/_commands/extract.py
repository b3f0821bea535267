"""Taking one module out of a bundle, with the files and the stock IREE command that run it."""

import math
import shlex
from pathlib import Path

import numpy as np

from .._arrays import shape_text, strided_array
from .._bundle import Archive, Stored, formula_text, numbered_kernels
from .._devices import Target
from .._errors import InvalidArgument
from .._extents import round_up
from .._faults import STATUS_BYTES
from .._files import STANDARD_STREAM, replacing
from .._launch import Scheduled
from .._ops import Case
from .._problems import WRITTEN, Problem
from .._revisions import planning_as
from .._schedule import uses_table
from .._verify import Forced, staged, witnesses_of

_DRIVERS = {"cpu": "local-sync", "cuda": "cuda", "rocm": "hip", "vulkan": "vulkan"}
# GPU kernels may read the whole of a last, partly used vector.
_BUFFER_STEP = 512


def _find(archive: Archive, name: str) -> tuple[Target, Stored]:
    """A bare number counts within the first target."""
    full = f"{archive.targets[0]}/{name}" if name.isdecimal() else name
    for target in archive.targets:
        if stored := dict(numbered_kernels(archive, target)).get(full):
            return target, stored
    raise InvalidArgument(f"{archive.path} has no kernel {name!r}; inspect without --extract lists their names")


def _buffers(problem: Problem) -> list[np.ndarray]:
    """The bytes of each binding: small whole numbers for inputs, which every type holds, and zeros elsewhere."""
    operands = [(slot, view) for slot, view in zip(problem.formula.slots, problem.views) if slot.binding is not None]
    ends = ([view.bounds()[1] for it, view in operands if it.binding == n] for n in range(len(problem.bindings)))
    sizes = [max(it, default=STATUS_BYTES) for it in ends]
    buffers = [np.zeros(round_up(size, _BUFFER_STEP), np.uint8) for size in sizes]
    random = np.random.default_rng(0)
    for slot, view in operands:
        if slot.role == "input":
            plain = view.unblocked()
            strided_array(plain, buffers[slot.binding or 0])[...] = random.integers(-4, 5, plain.shape).astype(
                view.dtype
            )
    return buffers


def _size(witness: Case | Problem) -> float:
    return math.prod(witness.shape if isinstance(witness, Problem) else witness.first.shape) or math.inf


def extract(archive: Archive, name: str, folder: Path) -> str:
    """Write the module and its smallest witness's buffers, and return the command, as a shell script."""
    if folder == STANDARD_STREAM:
        raise InvalidArgument("--extract writes several files, so -o names a folder and cannot be -")
    target, stored = _find(archive, name)
    source = Forced(archive, stored, target)
    witness = min(witnesses_of(archive, stored), key=_size)
    if isinstance(witness, Problem):
        problem, buffers, *_ = staged(witness, tuples=stored.kernel.tuples)
        step, call = Scheduled(problem, source, [target]), f"the shape {shape_text(problem.shape)}"
        buffers, words = [np.pad(it, (0, -it.size % _BUFFER_STEP)) for it in buffers], step.words(())
    else:
        with planning_as(source.revision):
            plan, scalars = witness.planned()
        steps = (Scheduled(problem, source, [target]) for problem in plan.problems)
        step, call = next(it for it in steps if it.choice.kernel is stored.kernel), witness.flags()
        buffers, words = _buffers(step.problem), step.words(scalars)
    if step.launch.workspace_bytes:
        buffers.append(np.zeros(step.launch.workspace_bytes, np.uint8))
    if uses_table(stored.kernel, target):
        buffers, words = [*buffers, np.array(words, np.int32).view(np.uint8)], ()

    files = {"module.vmfb": archive.module(stored.module)}
    files |= {f"buffer{number}.bin": buffer.tobytes() for number, buffer in enumerate(buffers)}
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, data in files.items():
        with replacing(folder / file_name) as file:
            file.write(data)
    command = ["iree-run-module", f"--device={_DRIVERS[target.kind]}", f"--module={folder / 'module.vmfb'}"]
    command += ["--function=run"]
    command += [f"--input=&{it.size}xi8=@{folder / f'buffer{n}.bin'}" for n, it in enumerate(buffers)]
    command += [f"--input={number}" for number in (*step.launch.counts, *words)]
    written = sorted({it.binding or 0 for it in step.problem.formula.slots if it.role in WRITTEN})
    command += [f"--output=@{folder / f'result{n}.bin'}" for n in written]
    command += [f"--output=@{folder / 'status.bin'}"] * step.problem.formula.checks
    command += ["--output="] * bool(step.launch.workspace_bytes)
    notes = [f"{formula_text(stored.kernel.formula)} for {call}"] + [
        f"{slot.name}: {'result' if slot.binding in written else 'buffer'}{slot.binding}.bin, {slot.dtype}, "
        f"byte strides {view.strides} from byte {view.offset}"
        for slot, view in zip(step.problem.formula.slots, step.problem.views)
        if slot.binding is not None
    ]
    return "".join(f"# {' '.join(note.split())}\n" for note in notes) + shlex.join(command)
