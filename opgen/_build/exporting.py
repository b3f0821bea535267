"""`opgen.export`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from opgen_runtime._errors import InvalidArgument

from .._export import Exported, export_function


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
