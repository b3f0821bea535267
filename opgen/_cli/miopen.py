"""`opgen miopen`."""

import shlex
import sys
from typing import Annotated

import typer

from opgen_runtime._devices import get_device

from .._jit import operators
from .._upstream import parse_command, run_command, usage
from . import options


def miopen(
    context: typer.Context,
    base: Annotated[str, typer.Argument(help="softmax, softmarginloss or reduceextreme; add fp16 or bfp16.")],
    flags: Annotated[list[str] | None, typer.Argument(help="MIOpenDriver's flags; -h lists them.")] = None,
    device: options.Device = "cpu",
) -> None:
    """Run an MIOpenDriver command. Unlike upstream's, a failed check exits with 1.

    Example: opgen miopen softmarginlossfp16 -D 256x4x8732 -R mean -F 0 -t 1
    """
    words = flags or []
    if "-h" in (base, *words):
        print(context.get_help() if base == "-h" else usage(base))
        return
    command = parse_command(base, words)
    print(shlex.join(["MIOpenDriver", base, *words]))
    if not command.cases:
        print("reduceextreme has no backward pass, so nothing was run", file=sys.stderr)
    raise typer.Exit(int(not run_command(operators, command, get_device(device))))
