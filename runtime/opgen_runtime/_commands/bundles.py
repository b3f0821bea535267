"""`verify`, `inspect` and `bench` on a bundle, for both command lines. Each returns the exit status."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._archive import StoredProgram, device_for, usable_targets
from .._bundle import Archive, contents, listing
from .._devices import get_device
from .._errors import DeviceError, InvalidArgument, KernelNotFound, Unimplemented
from .._loading import Bundle
from .._ops import Case
from .._program import extents_text
from .._revisions import planning_as
from .._verify import (
    STEP_HEADINGS,
    Report,
    StepTiming,
    Timing,
    bundle_checks,
    entry_checks,
    program_checks,
    run_checks,
    select,
    time_case,
    time_program,
    time_steps,
)
from .arguments import check_reports, write_json
from .extract import extract
from .outline import extents_for, planned_at, signature_line, signatures, weight_bytes


def _open(path: str | Path, reports: Sequence[Path | None]) -> Archive:
    """Check the whole bundle, and the reports' places, before any work."""
    check_reports(path, reports)
    archive = Archive(path)
    archive.check()
    return archive


def verify_bundle(
    path: str | Path,
    program: str,
    device: str | None = None,
    only: str | None = None,
    sample: int | None = None,
    shard: str | None = None,
    seed: int = 0,
    json_file: Path | None = None,
    junit_file: Path | None = None,
    quiet: bool = False,
) -> int:
    archive = _open(path, [json_file, junit_file])
    bundle = Bundle(archive, device_for(archive, device))
    runs_on = get_device(bundle.device)
    # A bundle of programs alone is bound to no revision of the planner.
    kernels = bundle_checks(archive, runs_on.targets) if archive.manifest["formulas"] else []
    checks = kernels + (entry_checks(archive, runs_on.targets) if archive.cases["benchmarks"] else [])
    checks += [check for it in bundle.programs.values() for check in program_checks(it, runs_on)]
    if only is not None:
        exact = [it for it in checks if only == it.program or it.name.startswith(f"{only} ")]
        checks = exact or [it for it in checks if only in it.name]
        if not checks:
            raise InvalidArgument(f"no kernel for {bundle.device}, and no entry or program, has {only!r} in its name")
    report = Report(archive.path, runs_on, bundle.target)
    checks, operators = select(checks, shard, sample, seed), bundle._operators if kernels else None
    for result in run_checks(checks, operators, report, seed, f"{program} verify {{}}"):  # type: ignore[arg-type]
        if not quiet or result.outcome.status != "passed":
            print(result.line(), flush=True)
    print(report.summary())
    if json_file:
        report.write_json(json_file)
    if junit_file:
        report.write_junit(junit_file)
    # That entries find kernels, or that a program copies arrays, counts for nothing if none of the kernels was checked.
    statuses = collections.defaultdict(set)
    for check, result in zip(checks, report.results):
        if not check.is_auxiliary:
            statuses[check.program].add(result.outcome.status)
    return report.exit_status or int({"unsupported"} in statuses.values())


def inspect_bundle(
    path: str | Path, kernel: str | None = None, folder: Path = Path(), json_file: Path | None = None
) -> int:
    archive = _open(path, [json_file])
    programs = signatures(archive)
    lines = [*(f"program {signature_line(it)}" for it in programs), *listing(archive)]
    print("\n".join(lines) if kernel is None else extract(archive, kernel, folder))
    write_json(json_file, contents(archive) | {"programs": programs})
    return 0


class _Timed(NamedTuple):
    """`about` starts its row of the JSON report."""

    title: str
    about: dict[str, Any]
    time: Callable[[], Timing]
    time_steps: Callable[[Timing], list[StepTiming]] = lambda whole: []


def _timed_entry(archive: Archive, bundle: Bundle, case: Case) -> _Timed:
    def time() -> Timing:
        with planning_as(archive.revision):
            return time_case(bundle._operators, case, bundle.device)

    return _Timed(case.flags(), {"case": case.entry()}, time)


def _timed_program(bundle: Bundle, stored: StoredProgram, settings: Sequence[str] | None) -> _Timed:
    device = get_device(bundle.device)
    target = usable_targets(stored.file, device.targets)[0]
    extents = extents_for(stored, stored.program_on(target), settings)

    def time() -> Timing:
        variant, commands = planned_at(stored, target, extents)
        return time_program(stored, extents, commands.outputs, weight_bytes(stored, variant), device)

    def by_step(whole: Timing) -> list[StepTiming]:
        variant, commands = planned_at(stored, target, extents)
        return time_steps(stored, variant, extents, commands.outputs, whole, device) if len(variant.steps) > 1 else []

    title = f"{stored.name} at {extents_text(extents)}"
    return _Timed(title, {"program": stored.name, "extents": extents}, time, by_step)


def bench_bundle(
    path: str | Path,
    name: str | None = None,
    device: str | None = None,
    only: str | None = None,
    extents: Sequence[str] | None = None,
    json_file: Path | None = None,
) -> int:
    """Time one program, or each program and each entry of the recipe: at typical extents where none are given."""
    if extents and name is None:
        raise InvalidArgument("--extent is for one program; name it after the bundle")
    archive = _open(path, [json_file])
    bundle = Bundle(archive, device_for(archive, device))
    timed = [
        _timed_program(bundle, bundle.programs[it], extents) for it in (bundle.programs if name is None else [name])
    ]
    timed += [_timed_entry(archive, bundle, Case.from_entry(it)) for it in archive.cases["benchmarks"] if name is None]
    if not (timed := [it for it in timed if (only or "") in it.title]):
        raise InvalidArgument(f"no entry of {archive.path} has {only!r} in it")
    print(f"{bundle.target} on {bundle.device} ({get_device(bundle.device).model})")
    rows = []
    for it in timed:
        try:
            timing = it.time()
        except (DeviceError, KernelNotFound, MemoryError, Unimplemented) as error:
            print(f"not timed: {it.title}\n    {error}")
            continue
        print(f"{timing.line()}  {it.title}", flush=True)
        rows.append({**it.about, "device": bundle.device, **timing._asdict()})
        if steps := it.time_steps(timing):
            print(STEP_HEADINGS, *(each.line() for each in steps), sep="\n", flush=True)
            rows[-1]["steps"] = [each._asdict() for each in steps]
    write_json(json_file, rows)
    return int(len(rows) < len(timed))
