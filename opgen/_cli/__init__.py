"""The `opgen` command. Each module here holds one command."""

import sys
from typing import Annotated

import typer

from opgen_runtime import __version__
from opgen_runtime._commands import run_and_exit, shield_numbers

from ..compile import stop_other_threads_compilers
from . import bench, benchdnn, build, cache, devices, emit, emit_c, inspect, miopen, run, tune, verify

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command()(verify.verify)
app.command()(run.run)
app.command()(emit.emit)
app.command()(bench.bench)
app.command()(tune.tune)
app.command(context_settings={"ignore_unknown_options": True})(benchdnn.benchdnn)
# After its base, -h is MIOpenDriver's own.
app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})(miopen.miopen)
app.command()(devices.devices)
app.command()(cache.cache)
app.command()(build.build)
app.command()(inspect.inspect)
app.command("emit-c")(emit_c.emit_c)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opgen {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Generate, verify, time and bundle operators for CPU, CUDA, ROCm and Vulkan.

    Exit status: 0 all is well, 1 a check failed or nothing could be run, 2 bad input.
    """


def main() -> None:
    run_and_exit(lambda: app(shield_numbers(sys.argv[1:]), prog_name="opgen"), stop_other_threads_compilers)
