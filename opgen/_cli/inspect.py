"""`opgen inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime._commands import inspect_subject

from . import options


def inspect(
    path: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle.", show_default=False)],
    name: options.ProgramName = None,
    bundle: options.ProgramsBundle = None,
    extents: options.Extents = None,
    target: Annotated[str | None, typer.Option(help="Whose steps of the program to show.")] = None,
    extract: Annotated[
        str | None,
        typer.Option(metavar="KERNEL", help="Write its module and inputs, and print the command that runs it."),
    ] = None,
    folder: Annotated[Path, typer.Option("--output", "-o", help="The folder to extract to.")] = Path(),
    json_file: options.JsonFile = None,
) -> None:
    """List what a bundle holds, show one program's steps and memory, or extract a module for iree-run-module.

    Examples: opgen inspect ops.opgen norm --extent rows=8192;
    opgen inspect ops.opgen --extract cpu:x86-64-v3/0 -o kernel
    """
    inspect_subject(path, name, bundle, extract, folder, target, extents, json_file)
