"""`opgen.record`."""

import contextlib
import copy
import os
import sys
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opgen_runtime._bundle import Entry, entry_of_call, entry_text, formula_key, problem_key, toml_value
from opgen_runtime._devices import excluded, get_device
from opgen_runtime._errors import InvalidArgument, OpgenError
from opgen_runtime._files import replacing
from opgen_runtime._ops import Case, map_leaves, observers
from opgen_runtime._revisions import NEWEST, current_revision
from opgen_runtime._tensors import Tensor, as_array, library_of

from .recipe import FORMAT, read_targets

_DYNAMIC = "dynamic = true  # Each entry serves other extents too, as if it had ? for each of its own."


class Recording:
    """The distinct calls made so far, as recipe entries. Iterate over it to see them."""

    def __init__(self) -> None:
        self._entries: dict[tuple, Entry] = {}
        self._texts: set[str] = set()
        self._devices: set[str] = set()
        self._revision: int | None = None  # That which traced its functions.

    def _hear(self, op: str, positional: tuple, keywords: dict[str, Any]) -> None:
        arguments: list[Any] = []
        map_leaves(arguments.append, [*positional, *keywords.values()])
        arrays = [as_array("an argument", it) if library_of(type(it)) else it for it in arguments]  # type: ignore[arg-type]
        homes = [it.device for it in arrays if isinstance(it, Tensor)]
        self._devices.add(keywords.get("device") or (homes[0] if homes else "cpu"))
        try:
            if (text := entry_text(entry_of_call(op, positional, keywords))) in self._texts:
                return
            entry = tomllib.loads(text)["kernel"][0]
            if "function" in entry:
                self._bind_revision()
            problems = Case.from_entry(entry).planned()[0].problems
        except OpgenError as error:  # The call itself has succeeded, so the program goes on.
            warnings.warn(f"a call of {op} is left out of the recording: {error}", stacklevel=3)
            return
        self._texts.add(text)
        # Calls that differ only in run-time numbers, such as a scale, share an entry.
        self._entries.setdefault(tuple((formula_key(it.formula), problem_key(it)) for it in problems), entry)

    def _bind_revision(self) -> None:
        if self._revision not in (None, current_revision()):
            raise InvalidArgument(
                f"it was traced by planner revision {current_revision()}, and earlier calls by {self._revision}; "
                "record the calls of an older bundle apart from others"
            )
        self._revision = current_revision()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(copy.deepcopy(list(self._entries.values())))

    def save(self, path: str | os.PathLike, targets: Sequence[str] | None = None, *, dynamic: bool = False) -> None:
        """Write the recipe. With `dynamic`, its bundle will serve every other extent at the same ranks too.

        The targets are by default those of the devices that the calls ran on; that choice is told on standard error.
        """
        chosen = read_targets(targets or [str(get_device(name).targets[0]) for name in self._devices or ["cpu"]])
        names, others = toml_value([*map(str, chosen)]), excluded(chosen)
        lines = [f"format = {FORMAT}", f"revision = {NEWEST if self._revision is None else self._revision}"]
        lines += [f"# These targets exclude {it}." for it in others]
        lines += [f"targets = {names}", *[_DYNAMIC] * bool(dynamic), ""]
        with replacing(Path(path)) as file:
            file.write("\n".join([*lines, *map(entry_text, self)]).encode())
        if not targets:
            limits = f"The bundle will not run on {'; '.join(others)}. Give save() targets= to choose others."
            print(f"{path} has the targets of the devices that were used, {names}. {limits}", file=sys.stderr)


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Note every operator call that any thread makes within the block; `save` writes their recipe."""
    recording = Recording()
    observers.append(recording._hear)
    try:
        yield recording
    finally:
        observers.remove(recording._hear)
