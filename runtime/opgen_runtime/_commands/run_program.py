"""`run` with a bundle. A program needs no planner, which is imported only if the name is an operator's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import dense, dtype_name, is_float, padded, strided_array
from .._errors import InvalidArgument
from .._loading import load
from .._program import Input, Runnable, input_text
from .._tensors import Array, Tensor, as_array
from .array_files import Place
from .outline import result_names
from .run_files import Files, write_results
from .subjects import is_operator, run_operator


def _sources(program: Runnable, inputs: Sequence[str]) -> dict[str, str]:
    """For each input's name, its file or number. NAME=FILE comes first, and one archive may hold all the others."""
    names = [it.name for it in program.signature.inputs]
    sources, others = {}, []
    for text in inputs:
        name = next((it for it in names if text.startswith(f"{it}=")), None)
        if name in sources:
            raise InvalidArgument(f"{name} is given twice")
        if name:
            sources[name] = text.removeprefix(f"{name}=")
        elif (start := text.partition("="))[1] and start[0].isidentifier() and not Place.parse(text).path.exists():
            raise InvalidArgument(f"{program.name} has no input {start[0]!r}; it takes {', '.join(names)}")
        else:
            others.append(text)
    missing = [it for it in names if it not in sources]
    if len(others) == 1 < len(missing) and others[0].lower().endswith((".npz", ".safetensors")):
        return sources | {it: f"{others[0]}:{it}" for it in missing}
    if len(others) != len(missing):
        count = f"{len(names)} input{'s' * (len(names) != 1)}"
        raise InvalidArgument(f"{program.name} takes {count} ({', '.join(names)}), not {len(inputs)}")
    return sources | dict(zip(missing, others))


def _as_declared(value: Any, declared: Input) -> Array:
    """A number gets the declared type, and an array the blocks that no file has."""
    name, dtype = declared.name, declared.dtype
    if not isinstance(value, np.ndarray):
        if declared.shape or dtype.names:
            raise InvalidArgument(f"{name} is {input_text(declared)}, so it needs a file and not a number")
        if not is_float(dtype):
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if type(value) is not int or not low <= value <= high:
                raise InvalidArgument(f"{name} has the type {dtype_name(dtype)}, which cannot hold {value}")
        value = np.array(float(str(value)) if is_float(dtype) else value, dtype)
    array = as_array(name, value)
    if not declared.blocks or value.ndim != len(declared.shape):
        return array
    view = dense(array.shape, array.dtype, declared.order, declared.blocks)
    strided_array(view.unblocked(), memory := np.empty(view.nbytes, np.uint8))[...] = padded(value, view)
    return Tensor(view, memory, "cpu")


def run_bundled(
    path: Path,
    op: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    settings: Sequence[str] | None = None,
    device: str | None = None,
    **options: Any,
) -> None:
    """As `run_on_files`. A program's name wins over an operator's."""
    bundle = load(path, device)
    if op not in bundle.programs and (is_operator(op) or not bundle.programs):
        return run_operator(bundle._operators, op, inputs, outputs, settings, device, **options)
    program = bundle.programs[op]
    for flag in ["set"] * bool(settings) + [name for name, it in options.items() if it is not None]:
        raise InvalidArgument(f"{op} is a program, whose settings were fixed when it was built; leave out --{flag}")
    sources, results = _sources(program, inputs), result_names(program.signature.results)
    files = Files([*sources.values()], outputs)
    places = files.destinations(op, [name for name, _ in results])
    arrays = [_as_declared(files.load(sources[it.name], it.name), it) for it in program.signature.inputs]
    values = program.call(None, (), arrays, (None,) * len({number for _, number in results}), bundle.device)
    return write_results(places, [values[number] for _, number in results])
