"""`opgen.export`, and the same for the files of `torch.export.save`."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opgen_runtime._errors import InvalidArgument

from .._export import Exported, export_function
from .recipe import blaming, check_program_name


def _is_model(subject: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(subject, torch.nn.Module | torch.export.ExportedProgram)


def export(
    function: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dtype: Any = None,
    cases: Sequence[Any] = (),
    variants: Mapping[str, int] | None = None,
) -> Exported:
    """Plan a call once, for all the extents that `dynamic_shapes` opens.

    It takes a torch Module, an ExportedProgram, a NumPy function, a gradient or an operator. `args` and `kwargs` are
    an example, whose arrays become the program's inputs; its other arguments are fixed. `variants` limits a step's
    kernels, by kind of device.

    For a model, `dtype` is the type of 16 bits in which to store its matrices and multiply. `cases` are real inputs
    that `verify` is to replay, each a tuple of arguments or a dict of keywords.
    """
    if _is_model(function):
        from .._models import export_model  # It needs torch.

        return export_model(function, args, kwargs or {}, dynamic_shapes, variants or {}, dtype, cases)
    if dtype is not None or len(cases):
        raise InvalidArgument("dtype= and cases= are for a torch model; a function's own keywords go into kwargs")
    return export_function(function, args, kwargs or {}, dynamic_shapes, variants or {})


def is_model_file(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() == ".pt2"


def export_files(paths: Sequence[str | os.PathLike], dtype: Any = None) -> dict[str, Exported]:
    """Each under the name of its file, made an identifier."""
    names = [re.sub(r"[^0-9A-Za-z_]|^(?=[0-9])", "_", Path(it).stem) for it in paths]
    for name, path in zip(names, paths):
        check_program_name(name)
        if not is_model_file(path) or names.count(name) > 1:
            raise InvalidArgument(f"each model needs a .pt2 file with a name of its own, which {path} is not")
    if importlib.util.find_spec("torch") is None:
        raise InvalidArgument(f"reading {paths[0]} needs torch, which is not installed")
    from .._models import load_exported_program

    programs = {}
    for name, path in zip(names, paths):
        program = load_exported_program(path)
        with blaming(os.fspath(path)):
            programs[name] = export(program, dtype=dtype)
    return programs
