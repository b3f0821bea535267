"""`opgen benchdnn`."""

import sys
from typing import Annotated

import typer

from opgen_runtime._verify import parse_shard

from .._upstream import FAILURES, Batch, Selection, Splicer, Word, run_batch


def benchdnn(
    words: Annotated[list[str], typer.Argument(metavar="OPTION|PROBLEM", show_default=False)],
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, rocm, vulkan or gpu, optionally with :N. It overrides --engine.")
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the I-th of N parts, counted from 1.")] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Run this many of the valid problems, at random.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
) -> None:
    """Run oneDNN's benchdnn commands and batch files for softmax and PReLU.

    \b
    Example: opgen benchdnn --softmax --sdt=f32,bf16 --axis=1 2x19x17x13
             opgen benchdnn --engine=gpu --prelu --batch=test_prelu_ci

    \b
    Global:  --mode=C|P|F|B|R|I|L --engine=cpu|gpu[:N] -vN --start= --canonical=
             --max-ms-per-prb= --fix-times-per-prb= --perf-template=
    Both:    --dir= --sdt= --stag= --batch= --reset --match= --skip-impl=
    Softmax: --ddt= --dtag= --alg= --axis= --mb= --inplace= --attr-scales=
             --attr-post-ops= --attr-dropout= --attr-acc-mode= --attr-scratchpad=
    """
    given = [Word(text, "the command line") for text in [f"--device={device}"] * bool(device) + words]
    batch = Batch(Splicer().splice(given))
    selection = Selection(batch, sample, seed, parse_shard(shard) if shard is not None else None)
    if batch.trailing and selection.total:
        text, place = batch.trailing[0]
        print(f"warning: {place}: {text} has no effect, as no problem follows it", file=sys.stderr)
    statuses = run_batch(selection)
    if not selection.total:
        print("error: there was no problem to run", file=sys.stderr)
    raise typer.Exit(int(not selection.total or any(statuses[status] for status in FAILURES)))
