"""`opgen build`."""

import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime._bundle import Archive, summary
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import STANDARD_STREAM, is_stream

from .._build import (
    EVERY_VENDOR,
    Recipe,
    build_recipe,
    check_output,
    export_files,
    export_named,
    is_model_file,
    program_jobs,
    read_recipe,
    read_targets,
    select,
    worker_processes,
)
from .._export import Exported
from .._jit import compiler_count
from .._upstream import Found
from . import options


@contextlib.contextmanager
def _workers(count: int | None) -> Iterator[Executor | None]:
    """Threads keep a few cores busy. Beyond that, rendering needs more than one GIL."""
    cores = compiler_count()
    if count is None and cores <= 4:
        yield None
        return
    with worker_processes(count or cores) as pool:
        yield pool


def build(
    recipe: Annotated[
        Path | None, typer.Argument(help="A TOML recipe, or a model's .pt2 file.", show_default=False)
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="A benchdnn batch file, MIOpenDriver lines or a oneDNN log."),
    ] = None,
    output: Annotated[
        Path | None, options.output_option("--output", "-o", help="The bundle; by default RECIPE.opgen.")
    ] = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", help="Replaces the recipe's targets; may be repeated.")
    ] = None,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", min=1, max=1024, help="Worker processes.")] = None,
    more: Annotated[
        list[Path] | None, typer.Argument(help="More .pt2 files.", metavar="[MODELS]...", show_default=False)
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Convert a model to f16 or bf16.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe and count its kernels.")] = False,
) -> None:
    """Compile a recipe, or models that torch.export saved, into a bundle that runs without the compiler.

    Each .pt2 file becomes a program of its own name, by default for every vendor's devices.
    The recipe, or the file of --from, may be - for standard input.

    Examples: opgen build ops.toml -o ops.opgen --target cpu:x86-64-v3 --target cuda:sm_90;
    opgen build prefill.pt2 decode.pt2 -o llama.opgen --dtype bf16
    """
    if (recipe and source) or not (recipe := recipe or source):
        raise InvalidArgument("give either a recipe or --from FILE")
    if recipe == STANDARD_STREAM and not (output or dry_run):
        raise InvalidArgument("name the bundle with -o, since standard input has no name to take")
    path = None if dry_run else check_output(output or recipe.with_suffix(".opgen"), recipe)
    models: dict[str, Exported] = {}
    if not source and is_model_file(recipe):
        for it in more or ():
            path = path and check_output(path, it)
        read = Recipe(read_targets(targets or EVERY_VENDOR), [])
        models = export_files([recipe, *(more or ())], dtype)
    elif more or dtype:
        raise InvalidArgument("only .pt2 files can be built several at a time, or with --dtype")
    elif source:
        found = Found(source)
        print(f"{source}: {found.summary()}")
        read = Recipe(read_targets(targets or "cpu"), found.requests)
    else:
        sys.path.append(str(recipe.resolve().parent))  # A recipe's module:function may lie beside it.
        read = read_recipe(recipe, targets)
    if path is None:
        programs = models | export_named(read)
        for name, program in programs.items():
            print(repr(program).replace(f"<program {program.name}", name, 1).removesuffix(">"))
        for target, kernels in select(read, sys.stderr.isatty()).kernels().items():
            count = len({*kernels, *(kernel for kernel, _ in program_jobs(programs, target))})
            print(f"{target!s:<16} {count:6,} kernels")
        return
    with _workers(jobs) as executor:
        build_recipe(read, path, executor, sys.stderr.isatty(), models)
    if not is_stream(path):
        print(summary(Archive(path)))
