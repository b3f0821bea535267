"""The k best of a sequence of keys, found by one workgroup in its own memory.

The sequence is dealt out to at least 2k groups. The k-th best of the groups' bests is a floor that few entries reach,
whether the keys are random, sorted or equal. Those are collected and sorted. If the buffer fills nevertheless,
it is cut back to its k best, which raises the floor.
"""

import abc
import functools
from collections.abc import Callable

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Schedule

from .._lower import Operand, Value, broadcast, constant, identity, maximum, minimum, select, typed
from .listing import mlir_type
from .statements import Builder, Values

# From a number in the sequence to its key, and whether it has an element. On a CPU both are vectors that start there.
Keys = Callable[[Value], tuple[Value, Value | None]]
# A key and its number, as words that compare in order, so that the lower number wins a tie.
Entry = Values


def entry_of(key: Value, number: Value) -> Entry:
    tag = ~number.reinterpret("u32")
    return [key, tag] if key.bits == 64 else [key.to("s64") << 32 | tag.to("s64")]


def key_of(entry: Entry) -> Value:
    return entry[0] if len(entry) == 2 else (entry[0] >> 32).to("s32")


def number_of(entry: Entry) -> Value:
    return (~entry[-1].to("u32")).reinterpret("s32")


def _beats(one: Entry, other: Entry) -> Value:
    ahead = one[0] > other[0]
    return ahead if len(one) == 1 else ahead | (one[0].eq(other[0]) & (one[1] > other[1]))


def _either(condition: Value, if_true: Entry, if_false: Entry) -> Entry:
    return [select(condition, *pair) for pair in zip(if_true, if_false)]


def _better(one: Entry, other: Entry) -> Entry:
    return _either(_beats(one, other), one, other)


def bits_for(count: Value) -> Value:
    """The logarithm of the least power of two that is `count` or more."""
    rest, bits = count - 1, constant(0, count.type)
    for step in (16, 8, 4, 2, 1):
        shift = select((rest >> step) > 0, constant(step, count.type), 0)
        rest, bits = rest >> shift, bits + shift
    return bits + maximum(rest, 0)


class Scratch:
    """An array that only one workgroup sees. It is read and written in the order of the calls."""

    def __init__(self, builder: Builder, target: Target, name: str, type: str, length: int) -> None:
        self._builder, self._target, self._type = builder, target, type
        space = ", #gpu.address_space<workgroup>" * target.is_gpu
        self._memory = Value("shared", (), f"memref<{length}x{mlir_type(type)}{space}>", name)
        self._alignment = 8 if type.endswith("64") else None

    def _now(self, op: str, operand: Value, attr: object) -> Value:
        value = Value(op, (self._memory, operand, self._builder.mark()), self._type, attr)
        self._builder.compute([value])
        return value

    def read(self, at: Operand) -> Value:
        return self._now("load", Value("index", (typed(at, "s32"),), "index"), self._alignment)

    def increment(self) -> Value:
        """Add 1 to the first element atomically, and give what was there."""
        return self._now("atomic_add", constant(1, self._type), self._target.kind)

    def write(self, at: Operand, value: Value) -> None:
        index = Value("index", (typed(at, "s32"),), "index")
        self._builder.effect("store", value, self._memory, index, attr=self._alignment)


class Ranking(abc.ABC):
    """All numbers are s32. `capacity` is the largest k; the buffer holds twice as many entries."""

    def __init__(self, builder: Builder, target: Target, schedule: Schedule, key_type: str, thread: Value) -> None:
        self.builder, self.target, self.thread, self.threads = builder, target, thread, schedule.threads
        self.capacity, self.width = schedule.threads * schedule.unroll, schedule.width
        self._worst = entry_of(identity("max", key_type), constant(-1, "s32"))
        self._words = [
            Scratch(builder, target, f"entries{n}", word.type, 2 * self.capacity + (not target.is_gpu))
            for n, word in enumerate(self._worst)
        ]

    @abc.abstractmethod
    def synchronise(self) -> None: ...

    @abc.abstractmethod
    def _deal(self, keys: Keys, length: Value, groups: Value) -> None:
        """Put the best entry of each group into the buffer."""

    @abc.abstractmethod
    def _collect(self, keys: Keys, begin: Value, end: Value, floor: Entry, count: Value) -> Value:
        """Append the entries that reach the floor to `count` others. The new count includes those without room."""

    def each(self, count: Value, body: Callable[[Value], None]) -> None:
        """Share out the numbers below `count`, and wait for all."""
        self.builder.loop(self.thread, count, self.threads, lambda number, _: body(number))
        self.synchronise()

    def read(self, at: Value) -> Entry:
        return [it.read(at) for it in self._words]

    def write(self, at: Value, entry: Entry) -> None:
        for words, word in zip(self._words, entry, strict=True):
            words.write(at, word)

    def sort(self, count: Value) -> None:
        """Best first. In this bitonic network all comparisons point one way, so entries past the end stay there."""
        bits = bits_for(count)

        def stage(merged_bits: Value, step: Value) -> None:
            distance = 1 << merged_bits - step
            flipped = select(step.eq(1), 2 * distance - 1, distance)

            def compare(pair: Value) -> None:
                low = pair + (pair & -distance)
                high = select((low ^ flipped) < count, low ^ flipped, low)
                first, second = self.read(low), self.read(high)
                swaps = _beats(second, first)
                self.write(low, _either(swaps, second, first))
                self.write(high, _either(swaps, first, second))

            self.each(minimum(1 << bits, count + distance) >> 1, compare)

        def merge(merged_bits: Value, _: Values) -> None:
            self.builder.loop(1, merged_bits + 1, 1, lambda step, _: stage(merged_bits, step))

        self.builder.loop(1, bits + 1, 1, merge)

    def rank(self, keys: Keys, length: Value, k: Value) -> None:
        """Leave the k best entries at the start of the buffer, best first. The sequence has at least k elements.

        One loop sorts when that is due and then collects, so that the code of each appears once.
        """
        groups, zero = maximum(2 << bits_for(k), max(self.threads, self.width)), constant(0, "s32")
        self.builder.when(length > groups, lambda: self._deal(keys, length, groups))

        def step(_: Value, state: Values) -> Values:
            due, begin, held, *floor = state

            def cut() -> Values:
                self.sort(held)
                kth = self.read(k - 1)
                self.synchronise()
                return [select(begin.eq(0), 0, k), *_better(kth, floor)]  # The groups' bests will come again.

            kept, *higher = self.builder.when(due, cut, [held, *floor])

            def collect() -> Values:
                end = minimum(begin + self.capacity, length)
                count = self._collect(keys, begin, end, higher, kept)
                full = count > 2 * self.capacity
                return [full | end.eq(length), select(full, begin, end), select(full, kept, count)]

            return [*self.builder.when(begin < length, collect, [constant(False, "bool"), begin, kept]), *higher]

        # One above the worst keeps out the numbers that have no element.
        start = [length > groups, zero, select(length > groups, groups, 0), *self._worst[:-1], self._worst[-1] + 1]
        # A stretch is collected twice if it fills the buffer, which the first two cannot.
        stretches = (length + (self.capacity - 1)) // self.capacity
        self.builder.loop(0, 1 + stretches + maximum(stretches - 2, 0), 1, step, start)


class GpuRanking(Ranking):
    """Threads append in any order, which the sort undoes."""

    @property
    def _batch(self) -> int:
        """How many keys a thread fetches before it uses the first. A software device would only compile longer."""
        return 2 if self.target.arch == "llvmpipe" else 8

    def synchronise(self) -> None:
        self.builder.barrier()

    def sort(self, count: Value) -> None:
        self.builder.when(count <= self.threads, lambda: self._sort_by_counting(count))
        self.builder.when(count > self.threads, lambda: Ranking.sort(self, count))

    def _sort_by_counting(self, count: Value) -> None:
        """Each thread counts the entries that beat its own: more comparisons than the network, but few barriers."""
        builder, has_entry = self.builder, self.thread < count
        builder.when(self.thread < self._batch, lambda: self.write(count + self.thread, self._worst))
        self.synchronise()
        mine = self.read(self.thread)

        def turn(first: Value, ahead: Values) -> Values:
            return [sum((_beats(self.read(first + place), mine).to("s32") for place in range(self._batch)), ahead[0])]

        (rank,) = builder.loop(0, select(has_entry, count, 0), self._batch, turn, [constant(0, "s32")])
        self.synchronise()
        builder.when(has_entry, lambda: self.write(rank, mine))
        self.synchronise()

    def _entry(self, keys: Keys, number: Value) -> Entry:
        key, exists = keys(number)
        return entry_of(key, number) if exists is None else _either(exists, entry_of(key, number), self._worst)

    def _deal(self, keys: Keys, length: Value, groups: Value) -> None:
        def best_of(group: Value) -> None:
            def turn(base: Value, best: Values) -> Values:
                numbers = [base + groups * place for place in range(self._batch)]
                entries = [self._entry(keys, select(it < length, it, base)) for it in numbers]
                return functools.reduce(_better, entries, best)

            # Groups without an element differ too, as the sort needs.
            nothing = entry_of(key_of(self._worst), ~group)
            self.write(group, self.builder.loop(group, length, groups * self._batch, turn, nothing))

        self.each(groups, best_of)

    def _collect(self, keys: Keys, begin: Value, end: Value, floor: Entry, count: Value) -> Value:
        builder, counter = self.builder, Scratch(self.builder, self.target, "count", "s32", 1)
        batch = min(self._batch, self.capacity // self.threads)

        def append(entry: Entry) -> None:
            place = counter.increment()
            builder.when(place < 2 * self.capacity, lambda: self.write(place, entry))

        def turn(base: Value, _: Values) -> None:
            numbers = [base + self.thread + self.threads * place for place in range(batch)]
            entries = [self._entry(keys, minimum(it, end - 1)) for it in numbers]
            builder.compute([word for entry in entries for word in entry])
            for number, entry in zip(numbers, entries):
                builder.when((number < end) & ~_beats(floor, entry), functools.partial(append, entry))

        builder.when(self.thread.eq(0), lambda: counter.write(0, count))
        self.synchronise()
        # Mesa 22's software driver loses subgroups that pass an atomic more often than the first one does.
        builder.loop(begin, end, self.threads * batch, turn)
        self.synchronise()
        count = counter.read(0)
        self.synchronise()
        return count


def _lane(vector: Value, lane: int) -> Value:
    return vector if vector.lanes == 1 else Value("slice", (vector,), vector.type, (lane, 1))


class CpuRanking(Ranking):
    """A lane stands for a thread, except in the sort."""

    def synchronise(self) -> None:
        pass

    def _numbers(self, first: Value) -> Value:
        return first if self.width == 1 else Value("lane_numbers", (), "s32", self.width, self.width) + first

    def _deal(self, keys: Keys, length: Value, groups: Value) -> None:
        def turn(first: Value, best: Values) -> Values:
            key, exists = keys(first)
            wins = (key > best[0]) | (best[1] < 0)
            return _either(wins if exists is None else wins & exists, [key, self._numbers(first)], best)

        def best_of(group: Value, _: Values) -> None:
            start = [broadcast(it, self.width) for it in (key_of(self._worst), number_of(self._worst))]
            best = self.builder.loop(group, length, groups, turn, start)
            for lane in range(self.width):
                self.write(group + lane, entry_of(*(_lane(it, lane) for it in best)))

        self.builder.loop(0, groups, self.width, best_of)

    def _collect(self, keys: Keys, begin: Value, end: Value, floor: Entry, count: Value) -> Value:
        def turn(first: Value, carried: Values) -> Values:
            key, exists = keys(first)
            is_early = self._numbers(first).reinterpret("u32") <= number_of(floor).reinterpret("u32")
            reaches = (key > key_of(floor)) | (key.eq(key_of(floor)) & is_early)
            reaches = reaches if exists is None else reaches & exists

            def append() -> Values:
                """Every lane is written, and most are overwritten: a branch for each would be mispredicted."""
                place, steps = carried[0], reaches.to("s32")
                for lane in range(self.width):
                    self.write(minimum(place, 2 * self.capacity), entry_of(_lane(key, lane), first + lane))
                    place += _lane(steps, lane)
                return [place]

            return self.builder.when(Value("any", (reaches,), "bool") if self.width > 1 else None, append, carried)

        return self.builder.loop(begin, end, self.width, turn, [count])[0]
