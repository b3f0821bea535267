"""The parts of a formula that is a matrix product: its two factors, and the maps that follow it."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from .._faults import FAULTS
from .problems import WRITTEN, Formula

_HALVES = frozenset(("f16", "bf16"))
_EXACT_IN_HALVES = ("bool", "s8", "u8", "f8_e4m3", "f8_e5m2")


class Factors(NamedTuple):
    """`slots` has the operands of each factor, and `later` those that are read or written once for each sum.

    `dtype` holds both factors exactly, and `sum_type` the sums. In a `scaled` product, as in a gradient's, a zero of
    the first factor gives zero whatever it meets.
    """

    slots: tuple[tuple[int, ...], tuple[int, ...]]
    later: tuple[int, ...]
    dtype: str
    sum_type: str
    is_scaled: bool


def _slots_under(formula: Formula, roots: Iterable[int], stop: int | None = None) -> tuple[int, ...]:
    steps, needed = formula.options.steps, set(roots)
    for number in reversed(range(len(steps))):
        if number in needed and number != stop:
            needed.update(it for it in steps[number][2:] if isinstance(it, int))
    names = {steps[number][2] for number in needed}
    return tuple(place for place, slot in enumerate(formula.slots) if slot.name in names)


def _halves_that_hold(formula: Formula) -> list[frozenset[str]]:
    """For each step, the 16-bit types that hold its values. An intermediate has the bits of f32 until it is rounded."""
    stored, found = {slot.name: slot.dtype for slot in formula.slots}, list[frozenset[str]]()

    def holding(dtype: str) -> frozenset[str]:
        return _HALVES if dtype in _EXACT_IN_HALVES else _HALVES & {dtype}

    for op, dtype, *args in formula.options.steps:
        if op in ("input", "lookup"):
            found.append(holding(stored[args[0]]))
        elif op == "scalar":
            found.append(holding(dtype))
        elif op == "constant":
            found.append(_HALVES if str(abs(float(args[0]))) in ("0.0", "1.0", "inf", "nan") else frozenset())
        elif op in ("astype", "view"):
            found.append(holding(dtype) or (found[args[0]] if (op, dtype) == ("astype", "f32") else frozenset()))
        elif op in ("where", "maximum", "minimum"):
            found.append(found[args[-2]] & found[args[-1]])
        else:
            found.append(found[args[0]] if op in ("positive", "negative", "absolute", *FAULTS) else frozenset())
    return found


@functools.lru_cache(256)
def factors_of(formula: Formula) -> Factors:
    ((product,),) = formula.passes
    op, dtype, first, second = formula.options.steps[product]
    sum_type, halves = "f64" if dtype == "f64" else "f32", _halves_that_hold(formula)
    is_scaled = op == "scaled_dot"
    exact = halves[first] & halves[second] if sum_type == "f32" and not is_scaled else ()
    written = (place for place, slot in enumerate(formula.slots) if slot.role in WRITTEN)
    return Factors(
        (_slots_under(formula, [first]), _slots_under(formula, [second])),
        (*_slots_under(formula, formula.options.results, product), *written),
        max(exact, default=sum_type),
        sum_type,
        is_scaled,
    )


def array_factor(formula: Formula, second: bool) -> int | None:
    """The slot of the first or the second factor, if that is just an array of the sums' type."""
    ((product,),), factors = formula.passes, factors_of(formula)
    op, *_ = formula.options.steps[formula.options.steps[product][2 + second]]
    slot = factors.slots[second][0] if op == "input" else None
    return slot if slot is not None and formula.slots[slot].dtype == factors.sum_type else None
