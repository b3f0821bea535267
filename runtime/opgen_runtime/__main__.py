"""`python -m opgen_runtime`: the commands that need no compiler."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._commands import (
    bench_subject,
    inspect_subject,
    output_path,
    run_and_exit,
    run_bundled,
    shield_numbers,
    show_devices,
    verify_subject,
)
from ._version import __version__

PROGRAM = "python -m opgen_runtime"


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    run.set_defaults(run=run_bundled)
    run.add_argument("op", metavar="NAME", help="one of the bundle's programs, or an operator such as softmax")
    run.add_argument(
        "inputs",
        nargs="*",
        metavar="FILE",
        help=".npy, .npz, .safetensors, FILE:NAME, - or a number; INPUT=FILE for a program",
    )
    run.add_argument("--bundle", dest="path", required=True, type=Path, metavar="FILE", help="the bundle to run")
    run.add_argument(
        "--output",
        "-o",
        dest="outputs",
        action="append",
        required=True,
        metavar="FILE",
        help="each result's, or an archive",
    )
    run.add_argument("--axis", "--dim", help="the axis to work along; or several, as in 0,2; or all")
    run.add_argument(
        "--keepdims", "--keepdim", action="store_const", const=True, help="keep reduced axes, with extent 1"
    )
    run.add_argument("--dtype", help="the result's type, for softmax and transform")
    run.add_argument("--reduction", help="none, sum or mean for a loss; the op of transform_reduce")
    run.add_argument("--function", metavar="MODULE:FUNCTION", help="the function of a transform, or an expression")
    run.add_argument("--set", dest="settings", action="append", metavar="KEY=VALUE", help="any other keyword")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM,
        description="Run, inspect, verify and time opgen bundles without a compiler.",
        epilog="Exit status: 0 all is well, 1 a check failed or nothing could be run, 2 bad input.",
    )
    parser.add_argument("--version", "-V", action="version", version=f"opgen {__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., Any], text: str) -> argparse.ArgumentParser:
        it = choices.add_parser(name, help=text, description=text)
        it.set_defaults(run=run)
        it.add_argument(
            "--json", dest="json_file", type=output_path, metavar="FILE", help="write the report as JSON too"
        )
        return it

    verify = command("verify", functools.partial(verify_subject, program=PROGRAM), "Check every program and kernel.")
    inspect = command("inspect", inspect_subject, "List what a bundle holds, show one program, or extract a kernel.")
    bench = command("bench", bench_subject, "Time a bundle's programs and entries beside a plain copy.")
    command("devices", show_devices, "List the devices that run here, and say why the rest do not.")
    summary = "Apply one of a bundle's programs or operators to arrays in files."
    _add_run_arguments(run := choices.add_parser("run", help=summary, description=summary))
    for it in (verify, inspect, bench):
        it.add_argument("path", metavar="BUNDLE")
    for it in (inspect, bench):
        it.add_argument("name", nargs="?", metavar="PROGRAM", help="one of the bundle's programs")
        it.add_argument("--bundle", type=Path, metavar="FILE", help="the bundle, if the first argument is a program")
        it.add_argument("--extent", dest="extents", action="append", metavar="NAME=VALUE", help="of the program")
    inspect.add_argument("--target", help="whose steps of the program to show")
    for it in (verify, bench, run):
        it.add_argument("--device", help="cpu, cuda, rocm, vulkan or gpu, optionally with :N")
    for it in (verify, bench):
        it.add_argument("--only", metavar="TEXT", help="only what has this text in its name")
    verify.add_argument("--junit", dest="junit_file", type=output_path, metavar="FILE", help="write JUnit XML too")
    verify.add_argument("--shard", metavar="I/N", help="only every N-th check, from the I-th on")
    verify.add_argument("--sample", type=int, metavar="N", help="only N checks, drawn by the seed")
    verify.add_argument("--seed", type=_seed, default=0, help="the seed of the data and of the sample")
    verify.add_argument("--quiet", "-q", action="store_true", help="print only what did not pass, and the totals")
    inspect.add_argument(
        "--extract", dest="kernel", metavar="KERNEL", help="write its module and inputs; print the command that runs it"
    )
    inspect.add_argument("--output", "-o", dest="folder", type=Path, default=Path(), help="the folder to extract to")
    return parser


def main() -> int | None:
    parser = _parser()
    parsed, others = parser.parse_known_args(shield_numbers(sys.argv[1:]))
    if len(others) == 1 and not others[0].startswith("-") and getattr(parsed, "name", "") is None:
        parsed.name = others.pop()  # argparse leaves a name that follows an option.
    if others and ("inputs" not in parsed or any(it.startswith("-") and it != "-" for it in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if others:  # argparse leaves the inputs that follow an option.
        parsed.inputs = [*parsed.inputs, *others]
    arguments = vars(parsed)
    return arguments.pop("run")(**arguments)


if __name__ == "__main__":
    run_and_exit(main)
