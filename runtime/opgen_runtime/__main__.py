"""`python -m opgen_runtime`: the commands that need no compiler."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._commands import (
    bench_bundle,
    inspect_bundle,
    reporting_errors,
    run_and_exit,
    show_devices,
    verify_bundle,
)
from ._version import __version__

PROGRAM = "python -m opgen_runtime"


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM,
        description="Inspect, verify and time opgen bundles without a compiler.",
        epilog="Exit status: 0 all is well, 1 a check failed or nothing could be run, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"opgen {__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., Any], text: str) -> argparse.ArgumentParser:
        it = choices.add_parser(name, help=text, description=text)
        it.set_defaults(run=run)
        it.add_argument("--json", dest="json_file", type=Path, metavar="FILE", help="write the report as JSON too")
        return it

    verify = command("verify", functools.partial(verify_bundle, program=PROGRAM), "Check every kernel against NumPy.")
    inspect = command("inspect", inspect_bundle, "List a bundle's targets and kernels, or extract one.")
    bench = command("bench", bench_bundle, "Time each entry of the bundle's recipe beside a plain copy.")
    command("devices", show_devices, "List the devices that run here, and say why the rest do not.")
    for it in (verify, inspect, bench):
        it.add_argument("path", metavar="BUNDLE")
    for it in (verify, bench):
        it.add_argument("--device", help="cpu, cuda, rocm, vulkan or gpu, optionally with :N")
        it.add_argument("--only", metavar="TEXT", help="only what has this text in its name")
    verify.add_argument("--junit", dest="junit_file", type=Path, metavar="FILE", help="write JUnit XML too")
    verify.add_argument("--shard", metavar="I/N", help="only every N-th kernel, from the I-th on")
    verify.add_argument("--sample", type=int, metavar="N", help="only N kernels, drawn by the seed")
    verify.add_argument("--seed", type=_seed, default=0, help="the seed of the data and of the sample")
    verify.add_argument("--quiet", "-q", action="store_true", help="print only what did not pass, and the totals")
    inspect.add_argument(
        "--extract", dest="kernel", metavar="KERNEL", help="write its module and inputs; print the command that runs it"
    )
    inspect.add_argument("--output", "-o", dest="folder", type=Path, default=Path(), help="the folder to extract to")
    return parser


def main() -> int:
    arguments = vars(_parser().parse_args())
    return reporting_errors(functools.partial(arguments.pop("run"), **arguments))


if __name__ == "__main__":
    run_and_exit(main)
