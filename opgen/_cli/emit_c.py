"""`opgen emit-c`."""

from pathlib import Path
from typing import Annotated

import typer

from .._c import emit_c as write_files


def emit_c(
    bundle: Annotated[Path, typer.Argument(help="A bundle with programs.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the files.")],
    targets: Annotated[
        list[str] | None, typer.Option("--target", help="Only this target, or all of a kind; may be repeated.")
    ] = None,
    programs: Annotated[list[str] | None, typer.Option("--program", help="Only this program; may be repeated.")] = None,
    prefix: Annotated[str | None, typer.Option(help="Of all names; by default the bundle's file name.")] = None,
    keep_layouts: Annotated[
        bool, typer.Option("--keep-layouts", help="Arrays lie as they did at export, and not always row-major.")
    ] = False,
) -> None:
    """Write a bundle's programs as C, which needs no Python.

    Example: opgen emit-c ops.opgen -o out --target cpu --target cuda
    """
    header, *others = write_files(bundle, output, targets or (), programs or (), prefix, keep_layouts)
    weights = "".join(f", {it}" for it in others if it.suffix == ".safetensors")
    print(f"Wrote {header}{weights}, {sum(it.suffix == '.c' for it in others)} sources and {others[-1]}.")
