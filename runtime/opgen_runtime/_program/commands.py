"""A program at given extents, as plain numbers, and the function that has a launcher play them."""

import functools
import itertools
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


class Launch(NamedTuple):
    """A dispatch whose module is not loaded yet. `late` has its scalars, if only the call can tell one of them."""

    wanted: Wanted
    bindings: tuple[Place, ...]
    counts: tuple[int, ...]
    words: tuple[int, ...]
    uses_table: bool
    late: tuple[ScalarOperand, ...]

    def words_for(self, scalars: Sequence[Any]) -> tuple[int, ...]:
        if not self.late:
            return self.words
        values = [it.value if it.argument is None else scalars[it.argument] for it in self.late]
        return self.words + scalar_encoder(tuple([it.dtype for it in self.late]))(values)


class Commands:
    """One call's launches and copies. Its memories are numbered: inputs, outputs, and then the `others`.

    Each of those is a weight's name, an arena's number, `STATUS`, or the tables of words.
    """

    def __init__(self, inputs: int, outputs: Sequence[View], device: Device) -> None:
        self.inputs, self.outputs, self._device = inputs, tuple(outputs), device
        self.items: list[Launch | Copy] = []
        self.arenas: list[int] = []
        self._others: dict[Hashable, int] = {}

    def _memory(self, name: Hashable) -> int:
        return self._others.setdefault(name, self.inputs + len(self.outputs) + len(self._others))

    def temporary(self, nbytes: int) -> Place:
        if not self.arenas or (self.arenas[-1] and self.arenas[-1] + nbytes > _ARENA_BYTES):
            self.arenas.append(0)
        start = round_up(self.arenas[-1], _ALIGNMENT)
        self.arenas[-1] = start + nbytes
        return self._memory(len(self.arenas) - 1), start

    def add_variant(
        self, variant: Variant, value: Evaluate, extents: Mapping[str, int], inputs: list[Place], outputs: list[Place]
    ) -> None:
        weights = [(self._memory((name,)), 0) for name in variant.weights]
        buffers = [self.temporary(value(it)) for it in variant.buffers]
        self.add_steps(variant.steps, value, extents, [*inputs, *weights, *outputs, *buffers])

    def add_steps(
        self, steps: Sequence[Step | Transfer], value: Evaluate, extents: Mapping[str, int], places: list[Place]
    ) -> None:
        """A model repeats its layers. Steps that share their alternatives or their scalars share the work on them."""
        launches = [it for it in steps if isinstance(it, Step)]
        if any(STATUS in it.bindings for it in launches):
            places = [*places, (self._memory(STATUS), 0)]
        choices = {id(it.alternatives): it.alternatives for it in launches}
        chosen = {key: self._choose(it, value, extents) for key, it in choices.items()}
        scalars = {key: _encoded(it, value) for key, it in {id(it.scalars): it.scalars for it in launches}.items()}
        sizes = [value(it.workspace_bytes) for it, _, _ in chosen.values() if it.workspace_bytes is not None]
        workspace, threads = [self.temporary(max(sizes))] if sizes else [], self._device.threads
        for step in steps:
            if isinstance(step, Transfer):
                (source, start), (target, at) = places[step.source], places[step.target]
                self.items.append(
                    Copy((source, start + value(step.start)), (target, at + value(step.at)), value(step.nbytes))
                )
                continue
            (alternative, counts, words), (more, late) = chosen[id(step.alternatives)], scalars[id(step.scalars)]
            bindings = [places[it] for it in step.bindings] + workspace * (alternative.workspace_bytes is not None)
            wanted = alternative.module, threads > 1 and is_worth_the_pool(value(step.elements), step.is_light, threads)
            self.items.append(Launch(wanted, tuple(bindings), counts, words + more, alternative.uses_table, late))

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
    def wanted(self) -> set[Wanted]:
        return {it.wanted for it in self.items if isinstance(it, Launch)}

    def on(self, launcher: Launcher, modules: Mapping[Wanted, Any], weight: Callable[[str], Memory]) -> Run:
        """The function that plays them on the inputs' and the outputs' memories, with the call's scalars."""
        launches = [it for it in self.items if isinstance(it, Launch)]
        if any(it.uses_table for it in launches):
            self._memory(_TABLES)
        sequence = functools.partial(self._sequence, launcher, modules)
        if any(it.late for it in launches):
            current = _for_latest_scalars(sequence)
        elif self._others:
            current = functools.partial(lambda made, scalars: made, sequence(()))
        else:
            play, _ = sequence(())
            return launcher.watching(lambda memories, scalars: play(memories), self.inputs, len(self.outputs), False)
        others = [weight(it[0]) if isinstance(it, tuple) else None for it in self._others]
        arenas = [(self._others[number], nbytes) for number, nbytes in enumerate(self.arenas)]
        status_at, tables_at, allocate = self._others.get(STATUS), self._others.get(_TABLES), launcher.allocate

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
        commands: list[Command] = []
        tables: dict[tuple[int, ...], int] = {}
        for it in self.items:
            if isinstance(it, Copy):
                commands.append(it)
            elif it.uses_table:
                words = it.words_for(scalars)
                words += (0,) * (-len(words) % (_ALIGNMENT // 4))
                start = tables[words] if words in tables else tables.setdefault(words, 4 * sum(map(len, tables)))
                commands.append(Dispatch(modules[it.wanted], (*it.bindings, (self._others[_TABLES], start)), it.counts))
            else:
                commands.append(Dispatch(modules[it.wanted], it.bindings, it.counts + it.words_for(scalars)))
        packed = frozen(np.array([*itertools.chain(*tables)], np.int32).view(np.uint8)) if tables else None
        return launcher.sequence(commands), packed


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
