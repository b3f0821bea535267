"""`opgen run`."""

from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime import load
from opgen_runtime._commands import run_on_files

from .._jit import operators
from . import options


def run(
    op: options.Op,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="The operator's arrays in order: .npy, .npz or .safetensors files, FILE:NAME, or numbers.",
        ),
    ],
    output: Annotated[
        list[str],
        typer.Option("-o", "--output", metavar="FILE", help="Once for each result, or one archive for all."),
    ],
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
        Path | None, typer.Option(metavar="FILE", help="Take the kernels from this bundle, and compile nothing.")
    ] = None,
) -> None:
    """Apply an operator to arrays in files. Only .safetensors can carry bf16 and f8.

    The file - is a .npy on standard input or output; several results go there as a .npz.

    \b
    Examples:
      opgen run softmax logits.npy --axis -1 -o probs.npy
      opgen run prelu x.npy model.safetensors:act.weight -o y.npy
      opgen run max x.npy --axis 1 -o values.npy -o indices.npy
      opgen run soft_margin_loss_backward x.npy target.npy 1.0 -o dx.npy
      opgen run transform a.npy b.npy --function numpy:maximum -o y.npz
      opgen run prelu x.npy -0.5 --bundle ops.opgen -o - > y.npy
      opgen run softmax x.npy --dtype u8 --set src_scale=255 -o q.npy
    """
    keywords = {"axis": axis, "keepdims": keepdims or None, "dtype": dtype, "reduction": reduction}
    chosen = load(bundle, device)._operators if bundle else operators
    run_on_files(chosen, op, inputs, output, settings, device, function=function, **keywords)
