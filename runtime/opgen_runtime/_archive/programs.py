"""The programs of a bundle."""

import copy
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from .._devices import Device, Launcher, Run, Target
from .._errors import InvalidArgument, suggestion
from .._program import Alternative, Commands, Program, Runnable, State, Step, Variant, Weights
from .cases import StoredCases, read_cases
from .file import BundleFile, target_stem, usable_targets
from .reading import read_program, read_signature, read_state


def signature_member(number: int) -> str:
    return f"programs/{number}.json"


def steps_member(number: int, target: object) -> str:
    return f"steps/{number}-{target_stem(target)}.json"


class StoredProgram(Runnable):
    def __init__(self, file: BundleFile, name: str, state: State, device: str) -> None:
        self.file, self.number = file, file.program_names.index(name)
        with file.reading():
            signature = read_signature(file.json(signature_member(self.number)), state.arrays)
        super().__init__(name, signature, state, device)
        self._programs: dict[Target, Program] = {}
        self._is_loaded: set[Launcher] = set()

    def with_state(self, state: State) -> "StoredProgram":
        """It shares the kernels that either of them loads."""
        other = copy.copy(self)
        other.state, other._calls = state, {}
        return other

    @functools.cached_property
    def cases(self) -> StoredCases:
        return read_cases(self.file, self.number, self.signature)

    def program_on(self, target: Target) -> Program:
        if target not in self._programs:
            with self.file.reading():
                record, weights = self.file.json(steps_member(self.number, target)), self.file.manifest["weights"]
                self._programs[target] = read_program(record, self.signature, weights)
        return self._programs[target]

    def program_for(self, device: Device) -> Program:
        return self.program_on(usable_targets(self.file, device.targets)[0])

    def ready(self, planned: Commands, device: Device, launcher: Launcher) -> Run:
        """The first call loads all kernels, so that no later extent stalls."""
        if launcher not in self._is_loaded:
            steps = (step for it in self.program_for(device).variants if isinstance(it, Variant) for step in it.steps)
            alternatives = (it for step in steps if isinstance(step, Step) for it in step.alternatives)
            usable = (it for it in alternatives if isinstance(it, Alternative) and it.runs_on(device.targets[0]))
            self._load({(it.module, False) for it in usable}, launcher)
            self._is_loaded.add(launcher)
        return super().ready(planned, device, launcher)

    def _modules(self, keys: Collection[Any]) -> dict[Hashable, bytes]:
        return {digest: self.file.module(digest) for digest in keys}


class _Unknown(InvalidArgument, KeyError):
    __str__ = InvalidArgument.__str__


class Programs(Mapping[str, StoredProgram]):
    """By name. Each is read when it is first asked for. They share all but their `state` with those of `model`."""

    def __init__(self, file: BundleFile, device: str, model: "Programs | None" = None) -> None:
        self._file, self._device = file, device
        self._model: Programs | None = model and (model._model or model)
        with file.reading():
            sizes = {name: it[1] for name, it in file.manifest.get("weights", {}).items()}
            weights = model.state.weights if model else Weights(sizes, file.weight)
            self.state: State = State(read_state(file.manifest), weights)
        self._read: dict[str, StoredProgram] = {}

    def __getitem__(self, name: str) -> StoredProgram:
        if name in self._read:
            return self._read[name]
        if name not in (names := self._file.program_names):
            advice = suggestion(name, names) if names else "it has only kernels, which calls of its operators look up"
            raise _Unknown(f"{self._file.path} has no program {name!r}; {advice}")
        if self._model:
            return self._read.setdefault(name, self._model[name].with_state(self.state))
        return self._read.setdefault(name, StoredProgram(self._file, name, self.state, self._device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.program_names)

    def __len__(self) -> int:
        return len(self._file.program_names)

    def __repr__(self) -> str:
        return repr(dict(self))
