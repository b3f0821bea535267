"""The ways in which a row becomes one state. Every schedule runs every reducer."""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, Protocol

from opgen_runtime._devices import Target

from .maths.exponential import exp_parts, subnormal_places
from .values import Value, bit_width, call, constant, is_nan, maximum, minimum, pack, select, unpack

State = Sequence[Value]
# `min` and `max` may lose a NaN; `least` and `greatest` keep it.
Kind = Literal["add", "mul", "min", "max", "least", "greatest"]
# Which of some states count; None means yes.
Masks = Sequence[Value | None]


class Over(Protocol):
    def __call__(self, kind: Kind, *fields: Sequence[Value]) -> list[Value]:
        """Combine each field over some states. How far that reaches (a thread, a team) is the schedule's affair."""


def identity(kind: Kind, type: str) -> Value:
    if kind in ("add", "mul"):
        return constant(kind == "mul", type)
    if type[0] == "f":
        return constant(math.inf if kind in ("min", "least") else -math.inf, type)
    lowest = -(2 ** (bit_width(type) - 1)) if type[0] == "s" else 0
    return constant(lowest - (kind == "min"), type)  # One below the lowest wraps to the highest.


def _is_product(term: Value) -> bool:
    return term.op == "call" and term.attr in ("product", "scale")


def accumulated(total: Value, term: Value, counts: Value | None = None) -> Value:
    """The sum, if the term counts. A product is not rounded on its way into one."""
    if term.op == "pack":
        return pack([accumulated(*pair, counts) for pair in zip(unpack(total), unpack(term), strict=True)])
    if _is_product(term) and term.attr == "scale":
        return call("add_scaled", total, *term.args, 1 if counts is None else counts.to(total.type))
    added = call("opaque", call("fma", *term.args, total)) if _is_product(term) else total + term
    return added if counts is None else select(counts, added, total)


def combine(kind: Kind, values: Sequence[Value]) -> Value:
    """As a balanced tree, which keeps a sum's error small; but a few products are added in a row."""
    if len(values) == 1:
        return values[0]
    if kind == "add" and len(values) <= 4 and all(map(_is_product, values)):
        return functools.reduce(accumulated, values)
    if kind in ("least", "greatest"):
        return call(kind, *values)
    left, right = combine(kind, values[: len(values) // 2]), combine(kind, values[len(values) // 2 :])
    if kind in ("add", "mul"):
        return left + right if kind == "add" else left * right
    return minimum(left, right) if kind == "min" else maximum(left, right)


class Reducer(abc.ABC):
    """An element lifts to a state of a few fields, and states fold into one in any grouping.

    A loop keeps running values instead: `start`, a `step` for each turn's states, then `finish`.
    """

    # Whether stepping through a few states is cheaper than folding them.
    prefers_steps = False
    # Whether steps must meet a row's elements from first to last.
    needs_order = False
    # Whether an element may count twice.
    is_idempotent = False
    # A first term that leaves any state as it is, where that spares several masks.
    padding: float | None = None

    def field_kinds(self, model: State) -> list[Kind] | None:
        """How each field is combined, if that is all that folding does."""
        return None

    @abc.abstractmethod
    def lift(self, terms: Sequence[Value]) -> State: ...

    @abc.abstractmethod
    def fold(self, states: Sequence[State], over: Over) -> State: ...

    @abc.abstractmethod
    def start(self, model: State, target: Target) -> State:
        """`model` is a state, for its types."""

    @abc.abstractmethod
    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        """`over` applies the masks itself."""

    @abc.abstractmethod
    def finish(self, running: State) -> State: ...


def _add_compensated(total: Value, lost: Value, addend: Value) -> list[Value]:
    """Add, and keep what the rounding loses, so that the error does not grow with the number of turns."""
    new_total = call("opaque", total + addend)
    taken = call("opaque", new_total - total)
    missing = call("opaque", total - call("opaque", new_total - taken)) + call("opaque", addend - taken)
    return [new_total, lost + missing]


def _settle(total: Value, lost: Value) -> Value:
    # Once a total is infinite, what it lost is NaN.
    return select(is_nan(lost), total, total + lost)


class Plain(Reducer):
    """Each term under one kind of combination. Terms are 32 or 64 bits wide."""

    def __init__(self, kind: Kind = "add") -> None:
        self.kind, self.is_idempotent = kind, kind not in ("add", "mul")

    def field_kinds(self, model: State) -> list[Kind] | None:
        return [self.kind] * len(model)

    def _compensates(self, state: State) -> bool:
        return self.kind == "add" and state[0].is_float

    def lift(self, terms: Sequence[Value]) -> State:
        return terms

    def fold(self, states: Sequence[State], over: Over) -> State:
        return over(self.kind, *zip(*states))

    def start(self, model: State, target: Target) -> State:
        return [identity(self.kind, it.type) for it in model for _ in range(1 + self._compensates(model))]

    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        partials = self.fold(states, over)
        if not self._compensates(running):
            return [combine(self.kind, pair) for pair in zip(running, partials)]
        return [it for trio in zip(running[::2], running[1::2], partials) for it in _add_compensated(*trio)]

    def finish(self, running: State) -> State:
        return [*map(_settle, running[::2], running[1::2])] if self._compensates(running) else running


def exp_origin(top: Value) -> Value:
    """What to subtract before exp. Subtracting a maximum of -inf would turn masked entries into NaN."""
    return select(top.eq(-math.inf), 0, top)


class ExpSum(Reducer):
    """The state is the maximum and the sum of `exp(x - exp_origin(maximum))`.

    With `below`, a third field leaves the maxima out of that sum: log1p of it is accurate where the
    logarithm of a sum near 1 is not.
    """

    padding = -math.inf

    def __init__(self, below: bool = False, kind: Kind = "max") -> None:
        self.below, self.kind = below, kind

    def lift(self, terms: Sequence[Value]) -> State:
        (x,) = terms
        return [x, constant(1, x.type), constant(0, x.type)][: 2 + self.below]

    def _sums(self, top: Value, states: Sequence[State], over: Over, exp: str = "exp_nonpositive") -> list[Value]:
        shifts = [state[0] - exp_origin(top) for state in states]
        totals = [state[1] * call(exp, shift) for state, shift in zip(states, shifts)]
        if not self.below:
            return over("add", totals)
        belows = [select(shift < 0, total, state[2]) for state, shift, total in zip(states, shifts, totals)]
        return over("add", totals, belows)

    def fold(self, states: Sequence[State], over: Over) -> State:
        (top,) = over(self.kind, [state[0] for state in states])
        return [top, *self._sums(top, states, over)]

    def start(self, model: State, target: Target) -> State:
        return [identity("max", model[0].type), *[constant(0, model[0].type)] * (2 + 2 * self.below)]

    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        old_top, total, lost, *below = running
        top = combine(self.kind, [*over(self.kind, [state[0] for state in states]), old_top])
        shift = old_top - exp_origin(top)
        # On slowly rising data, multiplying by a rounded exp(shift) would repeat one error every turn.
        places = subnormal_places(top) * self.below  # Only the sum below the maximum can be subnormal.
        power, excess = exp_parts(shift, places)
        olds = [(total, lost)]
        if self.below:
            olds.append((select(shift < 0, total, below[0]), select(shift < 0, lost, below[1])))
        following, partials = [top], self._sums(top, states, over, "exp_nonpositive" if self.below else "exp_term")
        for pair, partial in zip(olds, partials):
            scaled, scaled_lost = (call("opaque", it * power) * 2.0**-places if places else it * power for it in pair)
            addend = call("fma", scaled, excess, partial)
            following += _add_compensated(scaled, call("fma", scaled_lost, excess, scaled_lost), addend)
        return following

    def finish(self, running: State) -> State:
        return [running[0], *(total + lost for total, lost in zip(running[1::2], running[2::2]))]


class Moments(Reducer):
    """The state is the count, the sum, and the sum of squared distances from the mean.

    The terms are the value and a one, which a schedule repeats for each lane.
    """

    def lift(self, terms: Sequence[Value]) -> State:
        x, one = terms
        return [one, x, constant(0, x.type)]

    @staticmethod
    def _mean(count: Value, total: Value) -> Value:
        is_one = unpack(count)[0].op == "constant"
        return total if is_one else call("opaque", total * call("reciprocal", maximum(count, 1)))

    def fold(self, states: Sequence[State], over: Over) -> State:
        count, total = over("add", *([state[field] for state in states] for field in (0, 1)))
        gaps = [call("opaque", self._mean(*state[:2]) - self._mean(count, total)) for state in states]
        return [count, total, *over("add", [call("fma", it[0] * gap, gap, it[2]) for it, gap in zip(states, gaps)])]

    def start(self, model: State, target: Target) -> State:
        return [constant(0, model[0].type)] * 5

    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        count, total, lost, squares, squares_lost = running
        if count.op == "pack":  # A GPU thread's columns are equally long, so one count serves all.
            count = count.args[0]
        more, added, their_squares = self.fold(states, over)
        gap = call("opaque", self._mean(more, added) - self._mean(count, total + lost))
        between = call("fma", count * self._mean(count + more, more) * gap, gap, their_squares)
        return [count + more, *_add_compensated(total, lost, added), *_add_compensated(squares, squares_lost, between)]

    def finish(self, running: State) -> State:
        return [running[0], _settle(*running[1:3]), _settle(*running[3:])]


class Together(Reducer):
    """Several reducers in one pass, each with its own terms. Their states follow each other."""

    def __init__(self, parts: Sequence[tuple[Reducer, Sequence[Value]]]) -> None:
        self.reducers = [reducer for reducer, _ in parts]
        self.needs_order = any(reducer.needs_order for reducer in self.reducers)
        self.is_idempotent = all(reducer.is_idempotent for reducer in self.reducers)
        self.prefers_steps = all(reducer.prefers_steps for reducer in self.reducers)
        self._terms = _spans([len(terms) for _, terms in parts])
        self.fields = _spans([len(reducer.lift(terms)) for reducer, terms in parts])
        self._running: list[slice] = []

    def field_kinds(self, model: State) -> list[Kind] | None:
        parts = [reducer.field_kinds(model[span]) for reducer, span in zip(self.reducers, self.fields)]
        return [kind for part in parts for kind in part or ()] if all(parts) else None

    def lift(self, terms: Sequence[Value]) -> State:
        return [it for reducer, span in zip(self.reducers, self._terms) for it in reducer.lift(terms[span])]

    def fold(self, states: Sequence[State], over: Over) -> State:
        parts = zip(self.reducers, self.fields)
        return [it for reducer, span in parts for it in reducer.fold([state[span] for state in states], over)]

    def start(self, model: State, target: Target) -> State:
        starts = [reducer.start(model[span], target) for reducer, span in zip(self.reducers, self.fields)]
        self._running = _spans([len(start) for start in starts])
        return [it for start in starts for it in start]

    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        return [
            it
            for reducer, span, own in zip(self.reducers, self.fields, self._running)
            for it in reducer.step(running[own], [state[span] for state in states], masks, over)
        ]

    def finish(self, running: State) -> State:
        return [it for reducer, own in zip(self.reducers, self._running) for it in reducer.finish(running[own])]


def _spans(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


class Extreme(Reducer):
    """The state is the largest or smallest value and its position. The first of a tie or a NaN wins.

    Floats are compared as integers where the hardware would flush their subnormals; `subnormals` says
    that the values may have any.
    """

    prefers_steps = needs_order = is_idempotent = True

    def __init__(self, largest: bool, subnormals: bool = True) -> None:
        self.kind: Kind = "max" if largest else "min"
        self.subnormals = subnormals
        self._may_reverse_tests = True

    def _beats(self, challenger: Value, holder: Value) -> Value:
        return challenger > holder if self.kind == "max" else challenger < holder

    def _beats_or_is_nan(self, challenger: Value, holder: Value) -> Value:
        if self._may_reverse_tests:
            return self._beats(challenger, holder) | is_nan(challenger)
        return ~(challenger <= holder if self.kind == "max" else holder <= challenger)

    def _key(self, value: Value) -> Value:
        """An integer in the value's order, equal for both zeros, and unbeatable for NaN."""
        if not value.is_float:
            return value
        bits, highest = value.reinterpret(f"s{value.bits}"), 2 ** (value.bits - 1) - 1
        magnitude = bits & highest
        key = select(bits < 0, -magnitude, magnitude)
        return select(is_nan(value), highest if self.kind == "max" else -highest, key)

    def lift(self, terms: Sequence[Value]) -> State:
        value, position = terms
        return [value.to("s32") if value.bits < 32 else value, position]

    def fold(self, states: Sequence[State], over: Over) -> State:
        keys, model = [self._key(value) for value, _ in states], states[0][0]
        (best,) = over(self.kind, keys)
        # The sign rides in the position's lowest bit, since the key has lost that of a zero.
        signs = [(value.reinterpret(best.type) < 0).to(position.type) for value, position in states]
        tags = [select(key.eq(best), state[1] * 2 + sign, -1) for key, state, sign in zip(keys, states, signs)]
        (tag,) = over("min", tags)
        if not model.is_float:
            return [best, tag >> 1]
        return [(abs(best) | tag.to(best.type) << model.bits - 1).reinterpret(model.type), tag >> 1]

    def start(self, model: State, target: Target) -> State:
        self._may_reverse_tests = target.kind == "vulkan"  # Its drivers may take "not below" for "above".
        # If nothing beats the starting value then the whole row equals it, and position 0 is right.
        worst = identity(self.kind, model[0].type)
        keyed = worst.is_float and self.subnormals and target.kind not in ("cuda", "rocm")
        return [worst, constant(0, model[1].type), *[self._key(worst)] * keyed]

    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        for state, mask in zip(states, masks):
            lanes = zip(*map(unpack, state)) if running[0].lanes == 1 else [tuple(state)]
            for value, position in lanes:
                challenger = [value, position, self._key(value)][: len(running)]
                if len(running) == 3:
                    wins = self._beats(challenger[2], running[2])
                elif value.is_float:
                    wins = self._beats_or_is_nan(value, running[0]) & ~is_nan(running[0])
                else:
                    wins = self._beats(value, running[0])
                wins = wins if mask is None else wins & mask
                running = [select(wins, new, old) for new, old in zip(challenger, running)]
        return running

    def finish(self, running: State) -> State:
        return running[:2]


class LocatedExtreme(Extreme):
    """The value is the row's `maximum` or `minimum`, which among zeros need not be the one at the position.

    It is for where one instruction gives that, and gives the same bits for every NaN.
    """

    def __init__(self, largest: bool) -> None:
        super().__init__(largest, subnormals=False)
        self._keeping_nan: Kind = "greatest" if largest else "least"

    def fold(self, states: Sequence[State], over: Over) -> State:
        (best,) = over(self._keeping_nan, [value for value, _ in states])
        places = [select(self._is_same(value, best), position, -1) for value, position in states]
        return [best, *over("min", places)]

    @staticmethod
    def _is_same(a: Value, b: Value) -> Value:
        """Adding 0 makes both zeros one, and all NaNs."""
        return (a + 0.0).reinterpret("u32").eq((b + 0.0).reinterpret("u32"))

    def step(self, running: State, states: Sequence[State], masks: Masks, over: Over) -> State:
        best, place = running
        for state, mask in zip(states, masks):
            for value, position in zip(*map(unpack, state)) if best.lanes == 1 else [state]:
                held, best = (
                    best,
                    combine(self._keeping_nan, [best, value if mask is None else select(mask, value, best)]),
                )
                place = select(self._is_same(best, held), place, position)
        return [best, place]
