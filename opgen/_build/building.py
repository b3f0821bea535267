"""`opgen.build` and `opgen.save`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from pathlib import Path
from typing import Any

from opgen_runtime._bundle import formula_text
from opgen_runtime._devices import Target
from opgen_runtime._errors import BundleError, InvalidArgument
from opgen_runtime._files import is_stream, replacing
from opgen_runtime._revisions import planning_as

from .._export import Exported
from .._jit import cached_module, in_parallel, kernel_source, operators, read_entries
from .._progress import shown
from .exporting import export_files, is_model_file
from .named import export_entry
from .programs import alternatives_of
from .recipe import Recipe, blaming, check_program_name, read_recipe, read_targets
from .selection import Selection
from .state import with_common_state
from .writer import Job, bundle_pieces

# For `save`: x86-64 and Arm, NVIDIA's and AMD's own drivers, and Vulkan on those, on Intel's GPUs and in software.
EVERY_VENDOR = (
    *("cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:aarch64", "cuda:sm_80", "cuda:sm_90"),
    *("rocm:gfx90a", "rocm:gfx942", "rocm:gfx1100", "vulkan:nvidia", "vulkan:subgroup32", "vulkan:llvmpipe"),
)


def select(recipe: Recipe, progress: bool = False) -> Selection:
    selection = Selection(recipe.targets, operators._source)
    with planning_as(recipe.revision):
        for request in shown(recipe.requests, len(recipe.requests), "planning ", progress):
            selection.add(request)
        for tuned in read_entries().values():
            if isinstance(tuned.get("entry"), dict):
                selection.add_tuned(tuned.get("target"), tuned["entry"])
    return selection


def export_named(recipe: Recipe) -> dict[str, Exported]:
    programs = {}
    for name, it in recipe.programs.items():
        with blaming(it.where):
            programs[name] = export_entry(it.entry, it.variants)
    return programs


def program_jobs(programs: Mapping[str, Exported], target: Target) -> list[Any]:
    jobs = []
    for name, program in programs.items():
        with blaming(f"the program {name}"):
            jobs += [it.module for it in alternatives_of(program.program_on(target))]
    return jobs


def compile_job(job: Job) -> bytes:
    """Renders too, since that holds the GIL."""
    kernel, target = job
    with blaming(f"{formula_text(kernel.formula)} for {target}"):
        return cached_module(kernel_source(kernel, target))


def _on_executor(executor: Executor, jobs: Sequence[Job]) -> Iterator[tuple[Job, bytes]]:
    futures = {executor.submit(compile_job, job): job for job in jobs}
    try:
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    except BrokenExecutor:
        futures.clear()  # It is failing them all, and Python 3.11 would trip over a cancelled one.
        raise
    finally:
        for future in futures:
            future.cancel()


def check_output(output: str | os.PathLike, recipe: object = None) -> Path:
    """Fail before the work, not after it."""
    if is_stream(path := Path(output)):
        return path
    if isinstance(recipe, str | os.PathLike) and Path(recipe).resolve() == path.resolve():
        raise InvalidArgument(f"the bundle would overwrite its recipe, {recipe}")
    if path.is_dir():
        raise InvalidArgument(f"cannot write {path}: it is a folder")
    if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
        raise InvalidArgument(f"cannot write {path}: its folder is missing or read-only")
    return path


def build_recipe(
    recipe: Recipe,
    output: Any,
    executor: Executor | None = None,
    progress: bool = False,
    programs: Mapping[str, Exported] = {},
) -> Path:
    path = check_output(output)
    programs, selection = with_common_state({**programs, **export_named(recipe)}), select(recipe, progress)
    kernels = selection.kernels()
    jobs: list[Any] = [(kernel, target) for target, chosen in kernels.items() for kernel in chosen]
    jobs += [it for target in recipe.targets for it in program_jobs(programs, target)]
    jobs = [*dict.fromkeys(jobs)]
    done = in_parallel(compile_job, jobs) if executor is None else _on_executor(executor, jobs)
    with contextlib.closing(done):  # type: ignore[type-var]
        modules = dict(shown(done, len(jobs), "compiling", progress))
    with planning_as(recipe.revision):
        pieces = bundle_pieces(kernels, modules, selection.benchmarks, programs)
    try:
        with replacing(path) as file:
            file.writelines(pieces)
            file.flush()
            if not is_stream(path):
                os.fsync(file.fileno())
    except OSError as error:
        raise BundleError(f"cannot write {path}: {error.strerror}") from None
    return path


def build(
    recipe: str | os.PathLike | Mapping[str, Any],
    output: str | os.PathLike,
    targets: Sequence[str] | None = None,
    *,
    executor: Executor | None = None,
    progress: bool = False,
) -> Path:
    """Compile a recipe, given as a TOML file or as a dict, into the bundle `output`, and return its path.

    A model's .pt2 file may stand for the recipe.
    `targets` replaces the recipe's own. `executor` runs the compilations, which otherwise take this machine's cores.
    An earlier file at `output` is replaced only by a complete bundle.
    """
    if is_model_file(recipe):
        path = check_output(output, recipe)
        return save(export_files([recipe]), path, targets, executor=executor, progress=progress)  # type: ignore[list-item]
    return build_recipe(read_recipe(recipe, targets), check_output(output, recipe), executor, progress)


def save(
    programs: Mapping[str, Exported],
    output: str | os.PathLike,
    targets: Sequence[str] | None = None,
    *,
    executor: Executor | None = None,
    progress: bool = False,
) -> Path:
    """Compile what `export` gave into the bundle `output`, each under its name, and return the bundle's path.

    By default it is for every vendor's devices. The other arguments are those of `build`.
    """
    if not isinstance(programs, Mapping) or not programs:
        raise InvalidArgument('save takes a dict of programs by name, as in {"norm": opgen.export(norm, (x, w))}')
    for name, program in programs.items():
        check_program_name(name)
        if not isinstance(program, Exported):
            raise InvalidArgument(f"the program {name} must come from opgen.export, but is a {type(program).__name__}")
    recipe = Recipe(read_targets(EVERY_VENDOR if targets is None else targets), [])
    return build_recipe(recipe, output, executor, progress, programs)
