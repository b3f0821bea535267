"""Options that several commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opgen_runtime._devices import DEVICE_NAMES
from opgen_runtime._errors import InvalidArgument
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
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON too.")]


def parse_settings(settings: Sequence[str] | None) -> dict[str, Any]:
    entry = {}
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        if not equals:
            raise InvalidArgument(f"--set takes KEY=VALUE, not {setting!r}")
        try:
            entry[key] = json.loads(text)
        except ValueError:
            entry[key] = text
    return entry


def case_of(
    op: str, shape: str | None, dtype: str | None, layout: str | None, axis: str | None, settings: Sequence[str] | None
) -> Case:
    """The case that the options describe, validated."""
    given = {"op": op, "shape": shape, "dtype": dtype, "layout": layout, "axis": axis}
    case = Case.from_entry({key: value for key, value in given.items() if value is not None} | parse_settings(settings))
    case.planned()
    return case
