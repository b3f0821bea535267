"""`opgen inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime._commands import inspect_bundle

from . import options


def inspect(
    bundle: Annotated[Path, typer.Argument(help="A bundle that opgen build wrote.", show_default=False)],
    extract: Annotated[
        str | None,
        typer.Option(metavar="KERNEL", help="Write its module and inputs, and print the command that runs it."),
    ] = None,
    folder: Annotated[Path, typer.Option("--output", "-o", help="The folder to extract to.")] = Path(),
    json_file: options.JsonFile = None,
) -> None:
    """List a bundle's targets, kernels and sizes, or extract a module for iree-run-module.

    Example: opgen inspect ops.opgen --extract cpu:x86-64-v3/0 -o kernel
    """
    inspect_bundle(bundle, extract, folder, json_file)
