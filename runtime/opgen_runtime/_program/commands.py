"""A program at given extents, as plain numbers, and the function that has a launcher play them."""

import functools
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import DTYPES, View, frozen
from .._devices import Command, Copy, Device, Dispatch, Launcher, Memory, Place, Play, Run
from .._errors import BundleError, InvalidArgument, Unimplemented
from .._extents import Number, evaluator, round_up
from .record import STATUS, Alternative, Refusal, ScalarOperand, Step, Transfer, Variant

Guarded = TypeVar("Guarded", Alternative, Variant)
Evaluate = Callable[[Number], Any]
# A module, and whether a CPU's threads share its work.
Wanted = tuple[Hashable, bool]

ERRORS = {it.__name__: it for it in (InvalidArgument, Unimplemented)}
# Waking a CPU's threads takes as long as this many elements of light work.
POOL_ELEMENTS = 2**18
_ALIGNMENT = 256
# Vulkan binds less than 4 GiB at once, so a call that needs more gets several arenas.
_ARENA_BYTES = 2**31
_TABLES = "tables"

_dispatch = functools.partial(tuple.__new__, Dispatch)  # A third of the constructor's time.


def is_worth_the_pool(elements: int, is_light: bool, threads: int) -> bool:
    """Whether the other threads save more than waking them costs. Heavier work pays at that size with any number."""
    return threads > 1 and (elements - elements // threads if is_light else elements) >= POOL_ELEMENTS


def scalar_words(dtype: str) -> int:
    return 2 if DTYPES[dtype].itemsize == 8 else 1


@functools.lru_cache(1024)
def scalar_encoder(dtypes: tuple[str, ...]) -> Callable[[Sequence[Any]], tuple[int, ...]]:
    """A function from scalars to words: the bits of each, low word first."""
    types = [(DTYPES[dtype].type, 4 * scalar_words(dtype)) for dtype in dtypes]
    unpack = struct.Struct(f"<{sum(size for _, size in types) // 4}i").unpack

    def encode(values: Sequence[Any]) -> tuple[int, ...]:
        return unpack(b"".join([kind(it).tobytes().ljust(size, b"\0") for (kind, size), it in zip(types, values)]))

    return encode


def low_words(numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple([it if -(2**31) <= it < 2**31 else (it + 2**31) % 2**32 - 2**31 for it in numbers])


def best_among(choices: Sequence[Guarded | Refusal], value: Evaluate) -> Guarded | Refusal | None:
    best = next((it for it in choices if value(it.preferred) and value(it.guard)), None)
    return best or next((it for it in choices if value(it.guard)), None)


def chosen_among(choices: Sequence[Guarded | Refusal], value: Evaluate, extents: Mapping[str, int]) -> Guarded:
    if (best := best_among(choices, value)) is None:
        raise BundleError(f"the program is inconsistent: nothing in it serves the extents {dict(extents)}")
    if isinstance(best, Refusal):
        raise ERRORS[best.error](f"at {', '.join(f'{name}={it}' for name, it in extents.items())}: {best.message}")
    return best


class _Kernel(NamedTuple):
    """All of a dispatch but its bindings. `late` has its scalars, if only the call can tell one of them."""

    wanted: Wanted
    counts: tuple[int, ...]
    words: tuple[int, ...]
    uses_table: bool
    late: tuple[ScalarOperand, ...]
    name: str


class Commands:
    """One call's launches and copies. Its memories are numbered: inputs, outputs, and then the `others`.

    Each of those is a weight's name, an arena's number, `STATUS`, or the tables of words.
    """

    def __init__(self, inputs: int, outputs: Sequence[View], device: Device) -> None:
        self.inputs, self.outputs, self._device = inputs, tuple(outputs), device
        self._kernels: list[_Kernel] = []
        # A dispatch is the place of its kernel among those, and its bindings.
        self._items: list[tuple[int, tuple[Place, ...]] | Copy] = []
        self.arenas: list[int] = []
        self.others: dict[Hashable, int] = {}

    def _memory(self, name: Hashable) -> int:
        return self.others.setdefault(name, self.inputs + len(self.outputs) + len(self.others))

    def temporary(self, nbytes: int) -> Place:
        if not self.arenas or (self.arenas[-1] and self.arenas[-1] + nbytes > _ARENA_BYTES):
            self.arenas.append(0)
        start = round_up(self.arenas[-1], _ALIGNMENT)
        self.arenas[-1] = start + nbytes
        return self._memory(len(self.arenas) - 1), start

    def places_for(self, variant: Variant, value: Evaluate, inputs: list[Place], outputs: list[Place]) -> list[Place]:
        """Of each of its arrays."""
        weights = [(self._memory((name,)), 0) for name in variant.weights]
        return [*inputs, *weights, *outputs, *(self.temporary(value(it)) for it in variant.buffers)]

    def add_variant(
        self, variant: Variant, value: Evaluate, extents: Mapping[str, int], inputs: list[Place], outputs: list[Place]
    ) -> None:
        self.add_steps(variant.steps, value, extents, self.places_for(variant, value, inputs, outputs))

    def add_steps(
        self, steps: Sequence[Step | Transfer], value: Evaluate, extents: Mapping[str, int], places: list[Place]
    ) -> None:
        """A model repeats its layers, so steps that differ only in their bindings share the work on them."""
        alike = {(id(it.alternatives), id(it.scalars), it.elements): it for it in steps if type(it) is Step}
        choices = {id(it.alternatives): it.alternatives for it in alike.values()}
        chosen = {key: self._choose(it, value, extents) for key, it in choices.items()}
        sizes = [value(it.workspace_bytes) for it, _, _ in chosen.values() if it.workspace_bytes is not None]
        workspace, threads = (self.temporary(max(sizes)),) if sizes else (), self._device.threads
        kernels = {}
        for key, it in alike.items():
            (alternative, counts, words), (more, late) = chosen[key[0]], _encoded(it.scalars, value)
            wanted = alternative.module, threads > 1 and is_worth_the_pool(value(it.elements), it.is_light, threads)
            kernels[key] = len(self._kernels), workspace * (alternative.workspace_bytes is not None)
            self._kernels.append(_Kernel(wanted, counts, words + more, alternative.uses_table, late, it.name))
        if any(STATUS in it.bindings for it in alike.values()):
            places = [*places, (self._memory(STATUS), 0)]
        place_of, add = places.__getitem__, self._items.append
        for step in steps:
            if isinstance(step, Step):
                kernel, last = kernels[id(step.alternatives), id(step.scalars), step.elements]
                add((kernel, (*map(place_of, step.bindings), *last)))
            else:
                (source, start), (target, at) = places[step.source], places[step.target]
                add(Copy((source, start + value(step.start)), (target, at + value(step.at)), value(step.nbytes)))

    def _choose(
        self, alternatives: Sequence[Alternative | Refusal], value: Evaluate, extents: Mapping[str, int]
    ) -> tuple[Alternative, tuple[int, ...], tuple[int, ...]]:
        usable = [it for it in alternatives if isinstance(it, Refusal) or it.runs_on(self._device.targets[0])]
        chosen = chosen_among(usable, value, extents)
        counts = tuple(map(value, chosen.counts))
        if min(counts) < 1 or max(counts) >= 2**31:
            raise (BundleError if min(counts) < 1 else Unimplemented)(f"a step cannot launch {counts} workgroups")
        return chosen, counts, low_words(map(value, chosen.words))

    @property
    def weights(self) -> list[str]:
        """The names of those that it binds, and of the state."""
        return [it[0] for it in self.others if isinstance(it, tuple)]

    @property
    def wanted(self) -> set[Wanted]:
        return {it.wanted for it in self._kernels}

    def on(self, launcher: Launcher, modules: Mapping[Wanted, Any], weight: Callable[[str], Memory]) -> Run:
        """The function that plays them on the inputs' and the outputs' memories, with the call's scalars."""
        if any(it.uses_table for it in self._kernels):
            self._memory(_TABLES)
        sequence = functools.partial(self._sequence, launcher, modules)
        if any(it.late for it in self._kernels):
            current = _for_latest_scalars(sequence)
        elif self.others:
            current = functools.partial(lambda made, scalars: made, sequence(()))
        else:
            play, _ = sequence(())
            return launcher.watching(lambda memories, scalars: play(memories), self.inputs, len(self.outputs), False)
        others = [weight(it[0]) if isinstance(it, tuple) else None for it in self.others]
        arenas = [(self.others[number], nbytes) for number, nbytes in enumerate(self.arenas)]
        status_at, tables_at, allocate = self.others.get(STATUS), self.others.get(_TABLES), launcher.allocate

        def run(memories: list[Memory], scalars: Sequence[Any]) -> None:
            play, tables = current(scalars)
            if others:
                status = status_at and memories.pop()
                memories += others
                if status_at:
                    memories[status_at] = status
                if tables_at:
                    memories[tables_at] = launcher.constant(tables)
                for place, nbytes in arenas:
                    memories[place] = allocate(nbytes)
            play(memories)

        return launcher.watching(run, self.inputs, len(self.outputs), status_at is not None)

    def _sequence(self, launcher: Launcher, modules: Mapping[Wanted, Any], scalars: Sequence[Any]) -> tuple[Play, Any]:
        commands, tables = self.listed(launcher, modules, scalars)
        names = ["copy" if type(it) is Copy else self._kernels[it[0]].name for it in self._items]  # type: ignore[index]
        return launcher.named_sequence(commands, names), tables

    def listed(
        self, launcher: Launcher, modules: Mapping[Wanted, Any], scalars: Sequence[Any]
    ) -> tuple[list[Command], np.ndarray | None]:
        """With the tables of words, if there are any."""
        tables: list[int] = []
        made = []
        for wanted, counts, words, uses_table, late, _ in self._kernels:
            counts = launcher.in_pieces(counts) if wanted[1] else counts
            if late:
                values = [it.value if it.argument is None else scalars[it.argument] for it in late]
                words += scalar_encoder(tuple([it.dtype for it in late]))(values)
            if uses_table:
                made.append((modules[wanted], ((self._memory(_TABLES), 4 * len(tables)),), counts))
                tables += words + (0,) * (-len(words) % (_ALIGNMENT // 4))
            else:
                made.append((modules[wanted], (), counts + words))  # type: ignore[arg-type]
        commands: list[Any] = []
        for it in self._items:
            if type(it) is Copy:
                commands.append(it)
            else:
                module, table, numbers = made[it[0]]  # type: ignore[index]
                commands.append(_dispatch((module, it[1] + table, numbers)))
        return commands, frozen(np.array(tables, np.int32).view(np.uint8)) if tables else None


def _encoded(scalars: tuple[ScalarOperand, ...], value: Evaluate) -> tuple[tuple[int, ...], tuple[ScalarOperand, ...]]:
    """Their words; or, if one is the call's to tell, themselves."""
    if any(it.argument is not None for it in scalars):
        return (), scalars
    return scalar_encoder(tuple([it.dtype for it in scalars]))([value(it.value) for it in scalars]), ()


def _for_latest_scalars(make: Callable[[Sequence[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
    latest: tuple = None, False, None

    def current(scalars: Sequence[Any]) -> Any:
        nonlocal latest
        known, has_zero, made = latest
        if scalars is not known and (scalars != known or (has_zero and repr(scalars) != repr(known))):  # 0.0 is -0.0.
            made = make(scalars)
            latest = scalars, not all(scalars), made
        return made

    return current


def fixed_commands(variant: Variant, inputs: int, device: Device) -> Commands:
    """Of a variant that has no open extents."""
    commands = Commands(inputs, variant.outputs, device)
    places = [(number, 0) for number in range(inputs + len(variant.outputs))]
    commands.add_variant(variant, evaluator({}), {}, places[:inputs], places[inputs:])
    return commands
