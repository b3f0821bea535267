"""`opgen verify`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from opgen_runtime._commands import is_bundle, verify_subject
from opgen_runtime._devices import Target, get_device
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._ops import OPERATORS
from opgen_runtime._verify import (
    SUITES,
    Check,
    Report,
    Result,
    case_check,
    examples,
    named,
    run_checks,
    select,
    suite_checks,
)

from .._jit import FORMS, operators_for, resolve_target
from . import options
from .ahead import compile_checks

Subject = Annotated[
    str | None,
    typer.Argument(
        metavar="[OP|BUNDLE]", help="An operator, or a bundle.", show_default=False, autocompletion=lambda: [*OPERATORS]
    ),
]
Suites = Annotated[
    list[str] | None,
    typer.Option("--suite", help=f"{', '.join(SUITES)} or all. May be repeated.", autocompletion=lambda: SUITES),
]
Only = Annotated[str | None, typer.Option(metavar="NAME", help="The check of this name, or those that contain it.")]
Sample = Annotated[int | None, typer.Option(metavar="N", help="Only N checks of each suite, drawn by the seed.")]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Only every N-th check, from the I-th on.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the data and of the sample.")]
Chip = Annotated[str | None, typer.Option("--target", help="Only compile, for a chip such as rocm:gfx942.")]
Form = Annotated[str, typer.Option(help=f"What is compiled: {', '.join(FORMS)}.", autocompletion=lambda: FORMS)]
JunitFile = Annotated[Path | None, options.output_option("--junit", help="Write the report as JUnit XML too.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only what failed or is unsupported, and the totals.")]


def _compiled(checks: Sequence[Check], target: Target, form: str, report: Report, command: str) -> Iterator[Result]:
    # A check of an expected error has no kernel.
    checks = [check for check in checks if check.cases]
    for check, outcome in zip(checks, compile_checks(checks, target, form, sys.stderr.isatty())):
        report.results.append(check.result(outcome, 0.0, f"{command} --target {target}"))
        yield report.results[-1]


def verify(
    op: Subject = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    axis: options.Axis = None,
    settings: options.Settings = None,
    suites: Suites = None,
    only: Only = None,
    sample: Sample = None,
    shard: Shard = None,
    seed: Seed = 0,
    device: options.OptionalDevice = None,
    target: Chip = None,
    form: Form = "scheduled",
    json_file: options.JsonFile = None,
    junit_file: JunitFile = None,
    quiet: Quiet = False,
) -> None:
    """Check operators against NumPy: the quick suite, other suites, an operator's examples, one call, or a bundle.

    Examples: opgen verify; opgen verify softmax --shape 64x1000 --dtype f16 --device cuda;
    opgen verify --suite prelu --junit prelu.xml
    """
    describes_call = any(it is not None for it in (shape, dtype, layout, axis)) or bool(settings)
    if op is not None and is_bundle(op):
        if describes_call or suites or target is not None or form != "scheduled":
            raise InvalidArgument("a bundle is verified on its own cases; choose among its kernels with --only")
        raise typer.Exit(verify_subject(op, "opgen", device, only, sample, shard, seed, json_file, junit_file, quiet))
    if op is None and describes_call:
        raise InvalidArgument("name the operator too, as in: opgen verify softmax --shape 64x1000")
    if op is not None and suites:
        raise InvalidArgument(f"give either {op} or --suite, not both")
    if device is not None and target is not None:
        raise InvalidArgument("give --device to run or --target to compile, not both")

    operators = operators_for(form)
    runs_on = None if target is not None else get_device("cpu" if device is None else device)
    chip = runs_on.targets[0] if runs_on else resolve_target(str(target))
    if op is None:
        names = [*dict.fromkeys(it for name in suites or ["quick"] for it in (SUITES if name == "all" else [name]))]
        groups = [suite_checks(name, chip.kind) for name in names]
    elif describes_call:
        names, groups = [op], [[case_check(options.case_of(op, shape, dtype, layout, axis, settings))]]
    else:
        names, groups = [op], [examples(op)]
    checks = [check for group in groups for check in select(group, sample=sample, seed=seed)]
    checks = select(checks if only is None else named(checks, only), shard)

    report = Report(", ".join(names), runs_on, str(chip), form)
    command = "opgen verify {}" + f" --form {form}" * (form != "scheduled")
    if runs_on:
        # What does not compile fails again when it runs, and is reported then.
        compile_checks(checks, chip, form, sys.stderr.isatty())
        results = run_checks(checks, operators, report, seed, command)
    else:
        results = _compiled(checks, chip, form, report, command)
    for result in results:
        if not quiet or result.outcome.status in ("failed", "unsupported"):
            print(result.line(), flush=True)
    print(report.summary())
    if json_file:
        report.write_json(json_file)
    if junit_file:
        report.write_junit(junit_file)
    raise typer.Exit(report.exit_status)
