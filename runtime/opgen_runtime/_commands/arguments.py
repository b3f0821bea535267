"""Reading the arguments that both command lines have."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import InvalidArgument
from .._files import STANDARD_STREAM, replacing

# Several are axes, as in -1,-2.
_NEGATIVE_NUMBERS = re.compile(r"-([0-9.]+(e[-+]?[0-9]+)?|inf|infinity|nan)(,-?[0-9]+)*", re.IGNORECASE)


def shield_numbers(words: Sequence[str]) -> list[str]:
    """Both parsers would take a negative input of `run` for an option, but not with a space before it."""
    is_run = [*words[:1]] == ["run"]
    return [f" {word}" if is_run and _NEGATIVE_NUMBERS.fullmatch(word) else word for word in words]


def output_path(text: str) -> Path:
    """Checked before any work. `-` gives standard output to the file, and what is printed goes to standard error."""
    path = Path(text)  # The errors are OSErrors, since both parsers drop the message of a ValueError.
    if text == "-":
        if sys.stdout is sys.stderr:
            raise OSError("only one output can be -, the standard output")
        sys.stdout = sys.stderr
    elif path.is_dir() or not path.parent.is_dir():
        raise OSError(f"cannot write {path}: {'it is a' if path.is_dir() else 'there is no such'} folder")
    elif path == STANDARD_STREAM:  # It was typed as ./-
        return path.absolute()
    return path


def parse_settings(settings: Sequence[str] | None) -> dict[str, Any]:
    entry = {}
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        if not equals:
            raise InvalidArgument(f"--set takes KEY=VALUE, not {setting!r}")
        try:
            entry[key] = json.loads(text)
        except ValueError:
            entry[key] = text
    return entry


def check_reports(bundle: str | Path, reports: Sequence[Path | None]) -> None:
    for report in filter(None, reports):
        if report.resolve() == Path(bundle).resolve():
            raise InvalidArgument(f"cannot write a report to {report}: it is the bundle")


def write_json(path: Path | None, value: Any) -> None:
    if path:
        with replacing(path) as file:
            file.write(json.dumps(value, indent=1).encode() + b"\n")
