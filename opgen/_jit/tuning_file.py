"""The tuning file: for problems that `opgen tune` has timed, the schedule that won."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from opgen_runtime._devices import Target, parse_target
from opgen_runtime._errors import FileError, InvalidArgument, Unimplemented
from opgen_runtime._files import replacing, writing
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Case
from opgen_runtime._problems import ALIGNMENT, Formula
from opgen_runtime._revisions import NEWEST, UNNAMED, current_revision, planning_as
from opgen_runtime._schedule import NARROW_REACH, Geometry, Schedule, Spread, geometry_of

from .alternatives import checked_choice, tile_name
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
    except OSError as error:
        raise FileError(error.errno, error.strerror, str(path)) from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InvalidArgument(
            f"{path} is not a tuning file ({error!r}); mend it, or delete it and tune again"
        ) from None
    if type(version) is not int:
        raise InvalidArgument(f"{path}: format is the number {TUNING_FORMAT}, without quotes, not {version!r}")
    raise InvalidArgument(f"{path} has format {version!r}, and this opgen reads format {TUNING_FORMAT}")


def _keys_of_call(entry: dict[str, Any], revision: int) -> list[list[str]]:
    """For each plan of the call that was tuned, the keys of its problems."""
    with planning_as(revision):
        target, plans = parse_target(entry["target"]), Case.from_entry(entry["entry"]).plans()
        return [[problem_key(it.formula, geometry_of(it), target) for it in plan.problems] for plan in plans]


def keyed_anew(entries: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """An entry that an older planner made also gets the key of the problem that has taken its problem's place."""
    moved = {}
    for key, entry in entries.items():
        if (revision := entry.get("revision", UNNAMED)) not in range(NEWEST) or not _names_call(entry):
            continue
        with contextlib.suppress(InvalidArgument, Unimplemented):  # It was edited, or names a chip that is unknown.
            for then, now in zip(_keys_of_call(entry, int(revision)), _keys_of_call(entry, NEWEST)):
                if key in then and len(then) == len(now):
                    moved[now[then.index(key)]] = entry
                    break
    return moved | entries


def _names_call(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("entry"), dict) and isinstance(entry.get("target"), str)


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
    return checked_choice(formula, geometry, Schedule(**stored), spread, target, entry.get("tile", ""))


def save_choice(geometry: Geometry, choice: Choice, notes: dict[str, Any]) -> None:
    path = tuning_path()
    entry = {"target": str(choice.target), "revision": current_revision(), **notes, "schedule": _described(choice)}
    if tile := tile_name(choice.kernel):
        entry["tile"] = tile
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), FileLock(f"{path}.lock"):
        entries = read_entries() | {problem_key(choice.kernel.formula, geometry, choice.target): entry}
        with replacing(path) as file:
            file.write(json.dumps({"format": TUNING_FORMAT, "entries": entries}, indent=1).encode() + b"\n")
