"""`verify`, `inspect` and `bench` on a bundle, for both command lines. Each returns the exit status."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._archive import device_for
from .._bundle import Archive, contents, listing
from .._devices import get_device
from .._errors import DeviceError, InvalidArgument, KernelNotFound, Unimplemented
from .._files import replacing
from .._loading import Bundle
from .._ops import OPERATORS, Case
from .._revisions import planning_as
from .._verify import Report, bundle_checks, entry_checks, program_checks, run_checks, select, time_case
from .extract import extract


def is_bundle(subject: str) -> bool:
    """Whether a command's argument is a file. No operator has a dot or a slash in its name."""
    return any(mark in subject for mark in "./\\") or (Path(subject).is_file() and subject not in OPERATORS)


def write_json(path: Path | None, value: Any) -> None:
    if path:
        with replacing(path) as file:
            file.write(json.dumps(value, indent=1).encode() + b"\n")


def _open(path: str | Path, reports: Sequence[Path | None]) -> Archive:
    """Check the whole bundle, and the reports' places, before any work."""
    for report in filter(None, reports):
        if report.resolve() == Path(path).resolve():
            raise InvalidArgument(f"cannot write a report to {report}: it is the bundle")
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
    groups = [{it.name for it in kernels}] + [
        {it.name for it in checks if it.program == name and not it.name.endswith("bytes at a time")}
        for name in bundle.programs
    ]
    statuses = [{it.outcome.status for it in report.results if it.name in names} for names in groups]
    return report.exit_status or int({"unsupported"} in statuses)


def inspect_bundle(
    path: str | Path, kernel: str | None = None, folder: Path = Path(), json_file: Path | None = None
) -> int:
    archive = _open(path, [json_file])
    print("\n".join(listing(archive)) if kernel is None else extract(archive, kernel, folder))
    write_json(json_file, contents(archive))
    return 0


def bench_bundle(
    path: str | Path, device: str | None = None, only: str | None = None, json_file: Path | None = None
) -> int:
    """Time each entry of the recipe: at its own shape, or at a typical one where it has none."""
    archive = _open(path, [json_file])
    bundle = Bundle(archive, device_for(archive, device))
    cases = [case for case in map(Case.from_entry, archive.cases["benchmarks"]) if (only or "") in case.flags()]
    if not cases:
        raise InvalidArgument(f"no entry of {archive.path} has {only!r} in it")
    print(f"{bundle.target} on {bundle.device} ({get_device(bundle.device).model})")
    rows, failed = [], False
    for case in cases:
        try:
            with planning_as(archive.revision):
                timing = time_case(bundle._operators, case, bundle.device)
        except (DeviceError, KernelNotFound, MemoryError, Unimplemented) as error:
            failed = True
            print(f"not timed: {case.flags()}\n    {error}")
            continue
        print(f"{timing.line()}  {case.flags()}", flush=True)
        rows.append({"case": case.entry(), "device": bundle.device, **timing._asdict()})
    write_json(json_file, rows)
    return int(failed)
