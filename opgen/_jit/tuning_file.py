"""The tuning file: for problems that `opgen tune` has timed, the schedule that won."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from opgen_runtime._devices import Target
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing
from opgen_runtime._launch import Choice
from opgen_runtime._problems import ALIGNMENT, Formula
from opgen_runtime._schedule import NARROW_REACH, Geometry, Schedule, Spread

from .alternatives import checked_choice
from .cache import cache_directory

TUNING_FORMAT = 1
_FIELD_TYPES = Schedule.__annotations__ | Spread.__annotations__ | {"mode": str}


def tuning_path() -> Path:
    return Path(os.environ.get("OPGEN_TUNING_FILE") or cache_directory() / "tuning.json").expanduser()


def problem_key(formula: Formula, geometry: Geometry, target: Target) -> str:
    """Of where the arrays start, only the alignment counts."""
    placed = geometry._replace(
        offsets=tuple(it % ALIGNMENT for it in geometry.offsets), reach=geometry.reach > NARROW_REACH
    )
    # Fields that most geometries leave at their defaults are no part of those geometries' keys.
    fields = placed if placed.lookups or placed.band > 1 else placed[:-2]
    return hashlib.sha256(json.dumps([str(target), formula, fields]).encode()).hexdigest()[:32]


def _described(choice: Choice) -> dict[str, Any]:
    return choice.kernel.schedule._asdict() | choice.spread._asdict()


def read_entries() -> dict[str, dict[str, Any]]:
    path = tuning_path()
    try:
        stored = json.loads(path.read_bytes())
        version, entries = stored["format"], stored["entries"]
        if version == TUNING_FORMAT:
            return {key: {**entry, "schedule": dict(entry["schedule"])} for key, entry in entries.items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InvalidArgument(
            f"{path} is not a tuning file ({error!r}); mend it, or delete it and tune again"
        ) from None
    raise InvalidArgument(f"{path} has format {version!r}, and this opgen reads format {TUNING_FORMAT}")


def tuned_choice(
    entries: dict[str, dict[str, Any]], formula: Formula, geometry: Geometry, target: Target
) -> Choice | None:
    """Only a schedule that is right for the problem is believed, so that no edit can make a result wrong."""
    entry = entries.get(problem_key(formula, geometry, target)) if entries else None
    if entry is None:
        return None
    stored = Schedule._field_defaults | entry["schedule"]  # The file may be older than a field.
    if {name: type(it) for name, it in stored.items()} != _FIELD_TYPES:
        return None
    spread = Spread(stored.pop("team"), stored.pop("splits"))
    return checked_choice(formula, geometry, Schedule(**stored), spread, target)


def save_choice(geometry: Geometry, choice: Choice, notes: dict[str, Any]) -> None:
    path = tuning_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    entry = {"target": str(choice.target), **notes, "schedule": _described(choice)}
    with FileLock(f"{path}.lock"):
        entries = read_entries() | {problem_key(choice.kernel.formula, geometry, choice.target): entry}
        with replacing(path) as file:
            file.write(json.dumps({"format": TUNING_FORMAT, "entries": entries}, indent=1).encode() + b"\n")
