"""`opgen emit`."""

from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing

from .._jit import FORMS, modules, resolve_target
from . import options

# As `--split-input-file` expects it.
_SEPARATOR = "\n// -----\n\n"


def emit(
    op: options.Op,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    axis: options.Axis = None,
    settings: options.Settings = None,
    form: Annotated[str, typer.Option(help=f"One of {', '.join(FORMS)}.")] = "scheduled",
    target: Annotated[
        str, typer.Option(help="The chip to schedule for, such as cuda:sm_90. A kind alone means this machine's.")
    ] = "cpu",
    output: Annotated[Path | None, options.output_option("--output", "-o", help="Write this file instead.")] = None,
) -> None:
    """Print the MLIR of a call: one module for each launch.

    Example: opgen emit softmax --shape 64x1000 --dtype f16 --form stablehlo
    """
    case = options.case_of(op, shape, dtype, layout, axis, settings)
    text = _SEPARATOR.join(modules(case, form, resolve_target(target)))
    if not text:
        raise InvalidArgument(f"{case.flags()} has no elements to compute, and so no module")
    if output is None:
        print(text, end="")
        return
    with replacing(output) as file:
        file.write(text.encode())
