"""`opgen run`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime._commands import run_bundled, run_operator
from opgen_runtime._ops import OPERATORS

from .._jit import operators
from . import options


def run(
    op: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="An operator, such as softmax, or a program of the bundle.",
            show_default=False,
            autocompletion=lambda: [*OPERATORS],
        ),
    ],
    output: Annotated[
        list[str],
        typer.Option("-o", "--output", metavar="FILE", help="Once for each result, or one archive for all."),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...",
            help="Its arrays in order: .npy, .npz or .safetensors files, FILE:NAME, or numbers. A program takes "
            "INPUT=FILE too.",
            show_default=False,
        ),
    ] = None,
    axis: options.Axis = None,
    keepdims: Annotated[
        bool, typer.Option("--keepdims", "--keepdim", help="Keep reduced axes, with extent 1.")
    ] = False,
    dtype: Annotated[str | None, typer.Option(help="The result's type, for softmax and transform.")] = None,
    reduction: Annotated[
        str | None, typer.Option(help="none, sum or mean for a loss; the op of transform_reduce.")
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="The function of a transform, or an expression.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help='Any other keyword, as JSON or text; {"file": "b.npy"} is an array.'
        ),
    ] = None,
    device: options.OptionalDevice = None,
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Take the program or the kernels from this bundle, and compile nothing."),
    ] = None,
) -> None:
    """Apply an operator or a program to arrays in files. Only .safetensors can carry bf16 and f8.

    The file - is a .npy on standard input or output; several results go there as a .npz.

    \b
    Examples:
      opgen run softmax logits.npy --axis -1 -o probs.npy
      opgen run prelu x.npy model.safetensors:act.weight -o y.npy
      opgen run max x.npy --axis 1 -o values.npy -o indices.npy
      opgen run soft_margin_loss_backward x.npy target.npy 1.0 -o dx.npy
      opgen run transform a.npy b.npy --function numpy:maximum -o y.npz
      opgen run prelu x.npy -0.5 --bundle ops.opgen -o - > y.npy
      opgen run norm x.npy w=model.safetensors:norm.weight --bundle ops.opgen -o y.npy
      opgen run softmax x.npy --dtype u8 --set src_scale=255 -o q.npy
    """
    keywords = {"axis": axis, "keepdims": keepdims or None, "dtype": dtype, "reduction": reduction}
    command = functools.partial(run_bundled, bundle) if bundle else functools.partial(run_operator, operators)
    command(op, inputs or [], output, settings, device, function=function, **keywords)
