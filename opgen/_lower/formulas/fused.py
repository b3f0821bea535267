"""A part of a fused function: its steps, with the reductions of each pass side by side."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES
from opgen_runtime._faults import FAULTS

from ..arithmetic import Arithmetic, Assertion, Factor, leaves
from ..maths.extremes import has_nan_extremes
from ..maths.strict import after
from ..reducers import ExpSum, Extreme, LocatedExtreme, Moments, Plain, Reducer, State, Together
from ..values import Value, call, constant, select
from . import steps as lowered


class _Part(NamedTuple):
    """One reducer of a pass. `values` gives, from its state, the values of the steps that it works out."""

    reducer: Reducer
    terms: Sequence[Value]
    values: Callable[[State], dict[int, Value]]


class _Steps:
    """Works out each step when it is first needed, since a reduction's value exists only after its pass."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic, self._steps = arithmetic, arithmetic.options.steps
        self.values: dict[int, Value] = {}
        self._checks: list[Assertion] = []

    def new_checks(self) -> list[Assertion]:
        """Among the steps that were worked out since the last call."""
        checks, self._checks = self._checks, []
        return checks

    def _leaf(self, op: str, dtype: str, name: str, *distance: int) -> Value:
        arithmetic = self._arithmetic
        if op == "constant":
            return lowered.number(dtype, name)
        if op == "scalar":
            return arithmetic.scalar(name)
        if op == "position":
            return sum((self.values[it] for it in distance), arithmetic.element(name).to(dtype))
        return arithmetic.lookup(name, self.values[distance[0]]) if distance else arithmetic.element(name)

    def __getitem__(self, number: int) -> Value:
        needed = {number}
        for earlier in range(number, -1, -1):
            if earlier in needed and earlier not in self.values:
                needed.update(it for it in self._steps[earlier][2:] if isinstance(it, int))
        for each in sorted(needed - self.values.keys()):
            step = self._steps[each]
            if step[0] in FAULTS:
                self.values[each] = self.values[step[2]]
                self._checks.append(Assertion(FAULTS[step[0]].number, ~self.values[step[3]]))
                continue
            is_leaf = isinstance(step[2], str)
            self.values[each] = self._leaf(*step) if is_leaf else lowered.operation(self._steps, step, self)  # type: ignore[arg-type]
        return self.values[number]


def _located_extremes(arithmetic: Arithmetic, steps: _Steps, numbers: Sequence[int]) -> dict[int, int]:
    """For each argmax or argmin of a pass, the max or min that it can work out on its way at no cost."""
    written = arithmetic.options.steps
    extremes = {(f"arg{written[it][0]}", written[it][2]): it for it in numbers}
    pairs = ((it, extremes.get((written[it][0], written[it][2]))) for it in numbers)
    return {
        it: extreme
        for it, extreme in pairs
        if extreme is not None and has_nan_extremes(arithmetic.target, steps[written[it][2]])
    }


def _locating(arithmetic: Arithmetic, steps: _Steps, number: int, extreme: int | None) -> _Part:
    op, _, term, at = arithmetic.options.steps[number]
    # Widening has made f16's subnormals normal.
    subnormals = arithmetic.options.steps[term][:2] != ("input", "f16")

    def values(state: State) -> dict[int, Value]:
        return {number: state[1].to("s64")} | ({} if extreme is None else {extreme: state[0]})

    reducer = Extreme(op == "argmax", subnormals) if extreme is None else LocatedExtreme(op == "argmax")
    return _Part(reducer, [steps[term], steps[at].to(arithmetic.index_type)], values)


def _alone(arithmetic: Arithmetic, steps: _Steps, number: int, is_followed: bool) -> _Part:
    op, _, argument = arithmetic.options.steps[number]
    term = steps[argument]
    # Where a maximum only keeps exp in range, the order of subnormals does not matter.
    if op in ("max", "min") and (has_nan_extremes(arithmetic.target, term) or (is_followed and arithmetic.target)):
        return _Part(Plain("greatest" if op == "max" else "least"), [term], lambda state: {number: state[0]})
    reducer, key = lowered.plain_reduction(op, term)
    return _Part(reducer, [key], lambda state: {number: lowered.reduced_value(state[0], term.type)})


def _online(term: Value, number: int, followers: dict[int, str]) -> _Part:
    """A reduction together with the sums that need it."""
    if "centred_squares" in followers.values():
        terms = [term, constant(1, term.type)]
        return _Part(Moments(), terms, lambda state: {number: state[1], **dict.fromkeys(followers, state[2])})

    def values(state: State) -> dict[int, Value]:
        # Subtracting an infinite maximum from itself makes the sum NaN.
        total = select(abs(state[0]) < math.inf, state[1], math.nan)
        return {number: state[0]} | {it: total if kind == "exp_sum" else state[2] for it, kind in followers.items()}

    return _Part(ExpSum("exp_sum_below" in followers.values(), "greatest"), [term], values)


def _reduce(arithmetic: Arithmetic, steps: _Steps, parts: Sequence[_Part]) -> None:
    together = Together([(part.reducer, part.terms) for part in parts])
    state = arithmetic.reduce(together, *(term for part in parts for term in part.terms), checks=steps.new_checks())
    for part, fields in zip(parts, together.fields):
        steps.values |= part.values(state[fields])


def _factor(written: Sequence[tuple], steps: _Steps, number: int) -> Factor:
    op, dtype, first, *_ = written[number]
    if (op, dtype) == ("astype", "f32") and written[first][1] in ("f16", "bf16"):  # It is held in f32 already.
        return _factor(written, steps, first)
    rounds = op == "astype" and steps[first].type == "f32"
    return Factor(steps[number], steps.new_checks(), {dtype: steps[first]} if rounds else {})


def _product(arithmetic: Arithmetic, steps: _Steps, number: int) -> None:
    """A tile loop takes the factors, and other loops the sum of their products."""
    op, _, *args = arithmetic.options.steps[number]
    arithmetic.factors = [_factor(arithmetic.options.steps, steps, it) for it in args]
    (a, b), checks = (steps[it] for it in args), [check for it in arithmetic.factors for check in it.checks]
    term = call("scale", a, b, 1) if op == "scaled_dot" else a * b
    (steps.values[number],) = arithmetic.reduce(Plain(), term, checks=checks)


def _run_pass(arithmetic: Arithmetic, steps: _Steps, numbers: Sequence[int]) -> None:
    followers = {it: (kind, leader) for it, kind, leader in arithmetic.options.followers if it in numbers}
    leaders = {leader for _, leader in followers.values()}
    extremes, parts = _located_extremes(arithmetic, steps, [it for it in numbers if it not in leaders]), []
    for number in (it for it in numbers if it not in followers and it not in extremes.values()):
        own = {it: kind for it, (kind, leader) in followers.items() if leader == number}
        op, _, term, *_ = arithmetic.options.steps[number]
        if op in ("argmax", "argmin"):
            parts.append(_locating(arithmetic, steps, number, extremes.get(number)))
        elif own and arithmetic.online:
            parts.append(_online(steps[term], number, own))
        else:
            parts.append(_alone(arithmetic, steps, number, bool(own)))
    _reduce(arithmetic, steps, parts)
    if followers and not arithmetic.online:
        terms = [steps[arithmetic.options.steps[number][2]] for number in followers]
        steps.values |= zip(followers, arithmetic.reduce(Plain(), *terms))  # As one reducer, they share exchanges.


def _in_order(arithmetic: Arithmetic, name: str, value: Value, others: Sequence[Value]) -> Value:
    """An output may be an input too, so it waits for whatever else may read the element that it overwrites."""
    slots, size, own = arithmetic.formula.slots, DTYPES[arithmetic.dtype(name)].itemsize, leaves([value])
    read = {leaf.attr for leaf in own if leaf.op == "element"}
    loads = {
        leaf.attr: leaf
        for leaf in leaves(others)
        if leaf.op == "element" and leaf.attr not in read and slots[leaf.attr].role == "input"
    }
    waits = [leaf for slot, leaf in loads.items() if DTYPES[slots[slot].dtype].itemsize == size]
    done = arithmetic.state if arithmetic.formula.revisits else arithmetic.state[: arithmetic.last_pass_start]
    return after([*waits, *(it for it in done if it not in own)], [value])[0]


def run(arithmetic: Arithmetic) -> None:
    results, passes = arithmetic.options.results, arithmetic.options.passes
    steps = _Steps(arithmetic)
    if arithmetic.formula.scatters:
        for place, number in enumerate(results):
            _, _, value, distance, inside = arithmetic.options.steps[number]
            stored = lowered.stored(arithmetic, place, value, steps)  # type: ignore[arg-type]
            arithmetic.scatter(f"y{place}", stored, steps[distance], steps[inside], steps.new_checks())
        return
    for numbers in passes:
        if arithmetic.formula.multiplies:
            _product(arithmetic, steps, *numbers)
        else:
            _run_pass(arithmetic, steps, numbers)
    stores, checks = {}, {}
    for place, number in enumerate(results):
        stores[f"y{place}"] = lowered.stored(arithmetic, place, number, steps)  # type: ignore[arg-type]
        checks[f"y{place}"] = steps.new_checks()
    outputs = [slot.name for slot in arithmetic.formula.slots if slot.role == "output"]
    others = [stores[slot.name] for slot in arithmetic.formula.slots if slot.role in ("output", "tally")]
    others += arithmetic.passes[-1].terms if passes and not arithmetic.formula.revisits else ()
    is_alone = len(stores) == 1
    for name, value in stores.items():
        ordered = value if is_alone or name not in outputs else _in_order(arithmetic, name, value, others)
        arithmetic.store(name, ordered, checks=checks[name])
