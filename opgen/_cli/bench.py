"""`opgen bench`."""

import json
from typing import Annotated

import typer

from opgen_runtime._commands import bench_subject, is_bundle
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing
from opgen_runtime._verify import time_case

from .._jit import operators
from . import options


def bench(
    op: Annotated[str, typer.Argument(metavar="OP|BUNDLE", help="An operator, or a bundle.", show_default=False)],
    name: options.ProgramName = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    axis: options.Axis = None,
    settings: options.Settings = None,
    device: options.OptionalDevice = None,
    only: Annotated[str | None, typer.Option(metavar="TEXT", help="Of a bundle, the entries with this text.")] = None,
    bundle: options.ProgramsBundle = None,
    extents: options.Extents = None,
    json_file: options.JsonFile = None,
) -> None:
    """Time calls made back to back, beside a plain copy of as many bytes.

    Examples: opgen bench softmax --shape 16384x4096 --dtype bf16 --device cuda;
    opgen bench ops.opgen norm --extent rows=8192
    """
    if bundle or is_bundle(op):
        if settings or any(it is not None for it in (shape, dtype, layout, axis)):
            raise InvalidArgument(
                "a bundle is timed on its own entries; choose with --only, or give a program --extent"
            )
        raise typer.Exit(
            bench_subject(op, name, bundle, device=device, only=only, extents=extents, json_file=json_file)
        )
    if name is not None or extents:
        raise InvalidArgument(f"{op} is no bundle, so it has no programs")
    device = device or "cpu"
    case = options.case_of(op, shape, dtype, layout, axis, settings)
    timing = time_case(operators, case, device)
    print(f"{timing.line()}  {case.flags()}")
    if json_file:
        with replacing(json_file) as file:
            file.write(json.dumps([{"case": case.entry(), "device": device, **timing._asdict()}], indent=1).encode())
