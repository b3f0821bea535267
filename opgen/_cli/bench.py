"""`opgen bench`."""

import json
from typing import Annotated

import typer

from opgen_runtime._commands import bench_bundle, is_bundle
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing
from opgen_runtime._verify import time_case

from .._jit import operators
from . import options


def bench(
    op: Annotated[str, typer.Argument(metavar="OP|BUNDLE", help="An operator, or a bundle.", show_default=False)],
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    axis: options.Axis = None,
    settings: options.Settings = None,
    device: options.OptionalDevice = None,
    only: Annotated[str | None, typer.Option(metavar="TEXT", help="Of a bundle, the entries with this text.")] = None,
    json_file: options.JsonFile = None,
) -> None:
    """Time calls made back to back, beside a plain copy of as many bytes.

    Example: opgen bench softmax --shape 16384x4096 --dtype bf16 --device cuda
    """
    if is_bundle(op):
        if settings or any(it is not None for it in (shape, dtype, layout, axis)):
            raise InvalidArgument("a bundle is timed on its recipe's entries; choose among them with --only")
        raise typer.Exit(bench_bundle(op, device, only, json_file))
    device = device or "cpu"
    case = options.case_of(op, shape, dtype, layout, axis, settings)
    timing = time_case(operators, case, device)
    print(f"{timing.line()}  {case.flags()}")
    if json_file:
        with replacing(json_file) as file:
            file.write(json.dumps([{"case": case.entry(), "device": device, **timing._asdict()}], indent=1).encode())
