"""The way into each command, by what it is given. What imports the planner is imported only if it is needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import InvalidArgument
from .outline import inspect_program


def is_operator(name: str) -> bool:
    from .._ops import OPERATORS

    return name.lower().replace("-", "_") in OPERATORS


def is_bundle(subject: str) -> bool:
    """Whether a command's argument is a file. No operator has a dot or a slash in its name."""
    return any(mark in subject for mark in "./\\") or (Path(subject).is_file() and not is_operator(subject))


def run_operator(*arguments: Any, **options: Any) -> None:
    from .run import run_on_files

    run_on_files(*arguments, **options)


def _bundle_and_name(first: str | Path, name: str | None, bundle: Path | None) -> tuple[str | Path, str | None]:
    """From BUNDLE, BUNDLE NAME, or NAME --bundle BUNDLE as `run` has it."""
    if bundle and name is not None:
        raise InvalidArgument("give either BUNDLE NAME, or NAME --bundle BUNDLE")
    return (bundle, str(first)) if bundle else (first, name)


def inspect_subject(
    path: str | Path,
    name: str | None,
    bundle: Path | None,
    kernel: str | None,
    folder: Path,
    target: str | None,
    extents: Sequence[str] | None,
    json_file: Path | None,
) -> int:
    path, name = _bundle_and_name(path, name, bundle)
    if name is not None:
        if kernel is not None:
            raise InvalidArgument("--extract takes a kernel that calls look up, and no program's")
        return inspect_program(path, name, target, extents, json_file)
    if extents or target is not None:
        raise InvalidArgument("--extent and --target are for one program; name it after the bundle")
    from .bundles import inspect_bundle

    return inspect_bundle(path, kernel, folder, json_file)


def bench_subject(path: str | Path, name: str | None, bundle: Path | None, **options: Any) -> int:
    from .bundles import bench_bundle

    return bench_bundle(*_bundle_and_name(path, name, bundle), **options)


def verify_subject(*arguments: Any, **options: Any) -> int:
    from .bundles import verify_bundle

    return verify_bundle(*arguments, **options)
