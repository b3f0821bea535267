"""A problem's axes, ordered by memory and merged into as few loops as possible."""

import itertools
import math
from typing import NamedTuple

from .._arrays import View
from .._extents import example, is_plural, is_symbolic, largest, magnitude
from .._problems import ATTENDED, KEYS, MASK, MIXTURES, QUERIES, Problem, traits_of

_WINDOW_TERMS = 128
# A CPU gathers rows of so few terms one to a lane, and stored kernels of that kind need the kept loops in their order.
_GATHERED_TERMS = 24
Jumps = tuple[tuple[int, int], ...]


class Loop(NamedTuple):
    """One merged axis. Operand `n` is at `i * strides[n] + sum(i // block * jump for jumps[n])`."""

    extent: int
    strides: tuple[int, ...]
    jumps: tuple[Jumps, ...]


class Geometry(NamedTuple):
    """`kept` loops number the rows; `swept` loops run within one. A map is a single row.

    Both go from the slowest to the fastest and are never empty. `column` says that the fastest loop of
    all is a kept one. Strides and offsets count elements, but bytes for the `bytewise` operands, whose
    elements are not a whole number of elements apart. `reach` is the largest address of any operand.
    `lookups` has, for each operand that the kernel indexes itself, the stride of that index.
    """

    kept: tuple[Loop, ...]
    swept: tuple[Loop, ...]
    column: bool
    offsets: tuple[int, ...]
    bytewise: tuple[bool, ...]
    reach: int
    lookups: tuple[tuple[int, int], ...] = ()
    band: int = 1

    @property
    def rows(self) -> int:
        return math.prod(loop.extent for loop in self.kept)

    @property
    def length(self) -> int:
        return math.prod(loop.extent for loop in self.swept)

    def inner(self, column: bool) -> Loop:
        """The loop along which a kernel of that orientation lays its vectors."""
        return (self.kept if column else self.swept)[-1]

    def unit_loop(self) -> Loop:
        return _unit_loop(len(self.offsets))


def _unit_loop(operands: int) -> Loop:
    return Loop(1, (0,) * operands, ((),) * operands)


def _axis_loop(problem: Problem, axis: int, units: list[int]) -> Loop:
    strides, jumps = [], []
    for view, unit in zip(problem.views, units):
        digits = [(size, stride // unit) for size, stride in reversed(view.digits(axis))]
        block, steps = 1, []
        for (size, stride), (_, next_stride) in itertools.pairwise(digits):
            block *= size
            if (is_symbolic(problem.shape[axis]) or block < problem.shape[axis]) and next_stride != size * stride:
                steps.append((block, next_stride - size * stride))
        strides.append(digits[0][1])
        jumps.append(tuple(steps))
    return Loop(problem.shape[axis], tuple(strides), tuple(jumps))


def _unblock(loop: Loop) -> list[Loop]:
    """Replace a blocked loop by plain ones where its blocks divide it, so that it can be vectorised."""
    cuts = sorted({1, loop.extent, *(block for jumps in loop.jumps for block, _ in jumps)}, key=magnitude)
    if any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        return [loop]
    loops = []
    for step, end in itertools.pairwise(cuts):
        strides = tuple(
            step * stride + sum(step // block * jump for block, jump in jumps)
            for stride, jumps in zip(loop.strides, loop.jumps)
        )
        loops.append(Loop(end // step, strides, ((),) * len(strides)))
    return loops[::-1]


def _merge(loops: list[Loop]) -> list[Loop]:
    merged: list[Loop] = []
    for loop in loops:
        outer = merged[-1] if merged else None
        if (
            outer
            and not any(outer.jumps + loop.jumps)
            and all(big == small * loop.extent for big, small in zip(outer.strides, loop.strides))
        ):
            merged[-1] = loop._replace(extent=outer.extent * loop.extent)
        else:
            merged.append(loop)
    return merged


def _is_bytewise(view: View) -> bool:
    steps = [stride for extent, stride in zip(view.shape, view.strides) if is_plural(extent)]
    return any(step % view.dtype.itemsize for step in (view.offset, *steps))


def _counts(problem: Problem) -> list[int]:
    """What a kernel counts up to. A product, or a sum of rows at indices, may have far more terms than any array.

    Nothing numbers them all.
    """
    if not (problem.formula.multiplies or (problem.formula.reduces and problem.lookups)):
        return [math.prod(problem.shape)]
    extents = [*enumerate(problem.shape)]
    return [math.prod(it for axis, it in extents if (axis in problem.reduced) == swept) for swept in (False, True)]


def _has_windows(loops: list[tuple[bool, Loop]], operands: list[int]) -> bool:
    """Whether rows overlap: a step to the next row stays within one, and the other way round."""

    def stays_within(step: Loop, loop: Loop, operand: int) -> bool:
        distance, extent, stride = (
            abs(example(it)) for it in (step.strides[operand], loop.extent, loop.strides[operand])
        )
        return 0 < distance <= (extent - 1) * stride

    pairs = [(kept, swept) for (first, kept), (second, swept) in itertools.product(loops, loops) if second > first]
    return any(stays_within(a, b, n) and stays_within(b, a, n) for a, b in pairs for n in operands)


def _is_depthwise(loops: list[tuple[bool, Loop]], problem: Problem) -> bool:
    """Whether it has few terms, and one factor's array moves along every loop."""
    terms = math.prod(example(loop.extent) for swept, loop in loops if swept)
    inputs = (n for n, it in enumerate(problem.formula.slots) if it.role == "input")
    return terms <= _WINDOW_TERMS and any(all(loop.strides[n] != 0 for _, loop in loops) for n in inputs)


def _along_looked_up_rows(loops: list[tuple[bool, Loop]], problem: Problem, leader: int) -> list[tuple[bool, Loop]]:
    """Where rows at indices are summed, the rows carry the traffic, though the indices move along more loops."""
    terms = math.prod(example(loop.extent) for swept, loop in loops if swept)
    if not (loops and loops[-1][0]) or problem.formula.multiplies or terms <= _GATHERED_TERMS:
        return loops
    rows = [slot for slot, _, _ in problem.lookups if slot != leader and loops[-1][1].strides[slot] == 0]

    def is_along(swept: bool, loop: Loop) -> bool:
        return not swept and loop.strides[leader] == 0 and any(loop.strides[n] == 1 for n in rows)

    return sorted(loops, key=lambda it: is_along(*it))


def _attention_geometry(problem: Problem) -> Geometry:
    """Only the batch and the heads of the keys merge. q and k have a loop for their elements, and v and y another."""
    views, none = problem.views, ((),) * len(problem.views)

    def loop(axis: int, extent: int, operands: tuple[int, ...] = (QUERIES, KEYS, ATTENDED, MIXTURES, MASK)) -> Loop:
        moves = [n in operands and is_plural(extent) for n in range(len(views))]
        return Loop(extent, tuple(it.strides[axis] // it.dtype.itemsize * on for it, on in zip(views, moves)), none)

    *outer, queries, heads, keys, _ = (loop(*it) for it in enumerate(problem.shape))
    depths = (loop(-1, views[pair[0]].shape[-1], pair) for pair in ((QUERIES, KEYS), (ATTENDED, MIXTURES)))
    return Geometry(
        kept=(*_merge([it for it in outer if is_plural(it.extent)]), queries, heads),
        swept=(keys, *depths),
        column=False,
        offsets=tuple(it.offset // it.dtype.itemsize for it in views),
        bytewise=(False,) * len(views),
        reach=largest(keys.extent, *(it.bounds()[1] // it.dtype.itemsize for it in views)),
    )


def geometry_of(problem: Problem) -> Geometry:
    if traits_of(problem.formula).kind == "attention":
        return _attention_geometry(problem)
    slots, views = problem.formula.slots, problem.views
    bytewise = tuple(map(_is_bytewise, views))
    units = [1 if packed else view.dtype.itemsize for view, packed in zip(views, bytewise)]
    loops = [
        (axis in problem.reduced, loop)
        for axis, extent in enumerate(problem.shape)
        if is_plural(extent)
        for loop in _unblock(_axis_loop(problem, axis, units))
    ]
    # Scattered writes cost more than scattered reads, so an output decides the order.
    candidates = [n for role in ("output", "input", "position") for n, it in enumerate(slots) if it.role == role]
    is_windowed = _has_windows(loops, candidates) and (not problem.formula.multiplies or _is_depthwise(loops, problem))
    if is_windowed and slots[candidates[0]].role != "output":
        # A window's lines are short, and its neighbours' elements lie side by side.
        candidates = [n for n, it in enumerate(slots) if it.role == "result"] or candidates
    leader = max(candidates, key=lambda n: sum(loop.strides[n] != 0 for _, loop in loops))
    by_memory = sorted(loops, key=lambda it: -magnitude(it[1].strides[leader]) or -math.inf)
    by_memory = _along_looked_up_rows(by_memory, problem, leader)
    # A reduction that reports a position must meet the positions in order.
    in_order = problem.formula.reduces and any(slot.role == "position" for slot in slots)
    unit = [_unit_loop(len(views))]
    ends = [view.bounds()[1] for view in views]
    for slot, extent, stride in problem.lookups:
        ends[slot] += (extent - 1) * stride * (example(stride) > 0)
    return Geometry(
        kept=tuple(_merge([loop for swept, loop in by_memory if not swept]) or unit),
        swept=tuple(_merge([loop for swept, loop in (loops if in_order else by_memory) if swept]) or unit),
        column=bool(by_memory) and not by_memory[-1][0] and not problem.formula.tallies,
        offsets=tuple(view.offset // unit for view, unit in zip(views, units)),
        bytewise=bytewise,
        reach=largest(*_counts(problem), *(end // unit for end, unit in zip(ends, units))),
        lookups=tuple((slot, stride // units[slot]) for slot, _, stride in problem.lookups),
        band=problem.band,
    )
