"""Options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opgen_runtime._commands import output_path, parse_settings
from opgen_runtime._devices import DEVICE_NAMES
from opgen_runtime._ops import OPERATORS, Case

Op = Annotated[
    str, typer.Argument(help="An operator, such as softmax.", show_default=False, autocompletion=lambda: [*OPERATORS])
]
Shape = Annotated[str | None, typer.Option(help="The first input's shape, such as 64x1000.")]
Dtype = Annotated[str | None, typer.Option(help="Its type: f32 (the default), f16, bf16, f64, s8, ...")]
Layout = Annotated[str | None, typer.Option(help="Its layout, such as nhwc or nChw16c.")]
Axis = Annotated[
    str | None, typer.Option("--axis", "--dim", help="The axis to work along; or several, as in 0,2; or all.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other key of a recipe entry; the value is JSON or text."),
]
Device = Annotated[
    str, typer.Option(help="cpu, cuda, rocm, vulkan or gpu, optionally with :N.", autocompletion=lambda: DEVICE_NAMES)
]
OptionalDevice = Annotated[
    str | None,
    typer.Option(
        help="cpu (the default), cuda, rocm, vulkan or gpu, optionally with :N.", autocompletion=lambda: DEVICE_NAMES
    ),
]
ProgramName = Annotated[
    str | None, typer.Argument(metavar="[PROGRAM]", help="One of the bundle's programs.", show_default=False)
]
ProgramsBundle = Annotated[
    Path | None, typer.Option("--bundle", metavar="FILE", help="The bundle, if the first argument is a program.")
]
Extents = Annotated[
    list[str] | None,
    typer.Option("--extent", metavar="NAME=VALUE", help="An extent of the program; the others are typical ones."),
]


def output_option(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="FILE", parser=output_path, help=f"{help} - is standard output.")


JsonFile = Annotated[Path | None, output_option("--json", help="Write the report as JSON too.")]


def case_of(
    op: str, shape: str | None, dtype: str | None, layout: str | None, axis: str | None, settings: Sequence[str] | None
) -> Case:
    """The case that the options describe, validated."""
    given = {"op": op, "shape": shape, "dtype": dtype, "layout": layout, "axis": axis}
    case = Case.from_entry({key: value for key, value in given.items() if value is not None} | parse_settings(settings))
    case.planned()
    return case
