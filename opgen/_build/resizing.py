"""A fused problem at other extents.

A fused function's text holds its shapes, so it cannot be traced again at others. Its problems can be resized instead:
what lay densely stays dense, and what was a half of each row stays a half.
"""

import itertools
import math
from collections.abc import Collection, Iterator

from opgen_runtime._arrays import Shape, View
from opgen_runtime._partition import band_for, is_worth_a_tally
from opgen_runtime._problems import Problem, Slot
from opgen_runtime._schedule import geometry_of

from .ladder import LENGTHS, LONG

_SMALL, _MEDIUM, _LARGE, _LARGEST = 2**11, 2**22, 2**26, 2**28
# Distances are shortened by multiples of this, which keeps every alignment and lets witnesses be small.
_PERIOD = 64


def _replaced(items: Shape, axis: int, item: int) -> Shape:
    return (*items[:axis], item, *items[axis + 1 :])


def _shortened(distance: int) -> int:
    return distance if distance < 2 * _PERIOD else _PERIOD + distance % _PERIOD


def _resized_view(view: View, shape: Shape) -> View:
    strides, span, new_span = [0] * len(shape), view.dtype.itemsize, view.dtype.itemsize
    spans = []
    for stride, axis in sorted((abs(it), axis) for axis, it in enumerate(view.strides) if it):
        times, gap = divmod(stride, span)
        new = new_span * _shortened(times) + _shortened(gap) if times else stride
        strides[axis] = new if view.strides[axis] > 0 else -new
        span, new_span = stride * view.shape[axis], new * shape[axis]
        spans.append((span, new_span))
    start, rest = 0, view.bounds()[0]
    for span, new_span in reversed(spans):
        times, rest = divmod(rest, span)
        start += times * new_span
    resized = View(shape, view.dtype, tuple(strides)).rebased()
    return resized._replace(offset=resized.offset + (start + rest) % _PERIOD)


def _rows_and_length(problem: Problem, shape: Shape) -> tuple[int, int]:
    length = math.prod(shape[axis] for axis in problem.reduced)
    return math.prod(shape) // length, length


def resized(problem: Problem, shape: Shape) -> Problem:
    lookups = (it._replace(extent=min(it.extent, 2), stride=_shortened(abs(it.stride))) for it in problem.lookups)
    views = (_resized_view(view, shape) for view in problem.views)
    band = band_for(*_rows_and_length(problem, shape), [problem.views[0].dtype]) if problem.formula.tallies else 1
    return problem._replace(shape=shape, views=tuple(views), lookups=tuple(lookups), band=band)


def _span(view: View) -> int:
    return max(view.dtype.itemsize, *(abs(stride) * extent for extent, stride in zip(view.shape, view.strides)))


def unfolded(problem: Problem, has_unit_axis: bool) -> Problem:
    """A single row, or rows of one element, have no strides to go by. That axis is taken for the slowest."""
    slots, last = problem.formula.slots, len(problem.shape) - 1
    if has_unit_axis and problem.formula.reduces and problem.shape[0] == 1:
        axis, moving = 0, [slot.role != "tally" for slot in slots]
    elif problem.shape[last] == 1 and [slot.role for slot in slots] == ["input", "result"]:
        axis, moving = last, [True, False]
    else:
        return problem
    shape = _replaced(problem.shape, axis, 2)
    views = [
        view._replace(shape=shape, strides=_replaced(view.strides, axis, _span(view) * moves))
        for view, moves in zip(problem.views, moving)
    ]
    return problem._replace(shape=shape, views=tuple(views))


def _batched(problem: Problem) -> Problem:
    """With one more slowest axis, as when a batch of one grows. What some rows share, all batches share."""

    def widened(view: View) -> View:
        is_shared = 0 in view.strides[:-1] or not any(view.strides)
        return view._replace(shape=(3, *view.shape), strides=(0 if is_shared else _span(view), *view.strides))

    outputs = [slot.role in ("output", "result") for slot in problem.formula.slots]
    views = [widened(view) for view in problem.views]
    if any(is_output and not view.strides[0] for is_output, view in zip(outputs, views)):
        return problem
    reduced = (0,) * (not problem.formula.reduces) + tuple(axis + 1 for axis in problem.reduced)
    return problem._replace(shape=(3, *problem.shape), reduced=reduced, views=tuple(views))


def deepened(problem: Problem, kept: int, swept: int) -> Problem:
    """A small one with so many axes of each kind, and with gaps so that none of them merge."""
    shape = (*itertools.islice(itertools.cycle((2, 3)), kept + swept - 1), 19)
    steps = [*itertools.accumulate(shape[:0:-1], lambda stride, extent: stride * extent + 1, initial=1)][::-1]

    def spread(slot: Slot, view: View, is_bytewise: bool) -> View:
        varies = slot.role == "output" or not problem.formula.reduces or any(view.strides[it] for it in problem.reduced)
        strides = [it * view.dtype.itemsize * (axis < kept or varies) for axis, it in enumerate(steps)]
        return View(shape, view.dtype, tuple(strides), (), int(is_bytewise))

    views = map(spread, problem.formula.slots, problem.views, geometry_of(problem).bytewise)
    return resized(problem, problem.shape)._replace(
        shape=shape, reduced=tuple(range(kept, kept + swept)), views=tuple(views)
    )


def _halved(extent: int) -> int:
    """About half, with the same alignment for as long as that is possible."""
    return max(1, extent // 2) if extent < 2 * _PERIOD else extent // (2 * _PERIOD) * _PERIOD + extent % _PERIOD


def _about(shape: Shape, total: int, axes: Collection[int]) -> Shape:
    """The slowest of these axes grows, or they shrink in turn, until the size is about `total`."""
    extents = list(shape)
    for axis in axes:
        wanted = total * extents[axis] // math.prod(extents)
        if wanted >= extents[axis]:
            extents[axis] = wanted | (total == _SMALL)
            break
        while extents[axis] > max(wanted, 3):
            extents[axis] = _halved(extents[axis])
    return tuple(extents)


def _along(problem: Problem, free: Collection[int], axis: int, length: int, total: int) -> Shape:
    return _about(_replaced(problem.shape, axis, length), total, [it for it in free if it != axis])


def _ladder_shapes(problem: Problem, free: Collection[int]) -> Iterator[Shape]:
    """Short and long extents along each free axis, with few and many elements along the others."""
    for axis in free:
        for length in (*LENGTHS, *LONG):
            yield from (_along(problem, free, axis, length, total) for total in (_SMALL, _MEDIUM, _LARGE))


def _long_shapes(problem: Problem, free: Collection[int]) -> Iterator[Shape]:
    """Few long rows, for which the compiler gives each reduction of a chain its own kernel."""
    for axis in free:
        for length in LONG[:2]:
            yield _along(problem, free, axis, length, _MEDIUM)


def small_ones(problem: Problem) -> list[Problem]:
    """For witnesses: each axis in turn is short or fairly long, aligned or odd."""
    axes = [axis for axis, extent in enumerate(problem.shape) if extent > 1]
    tried = [_along(problem, axes, axis, length, _SMALL) for axis in axes for length in (7, 96, 1021, 4352)]
    return [resized(problem, shape) for shape in dict.fromkeys([_about(problem.shape, _SMALL, axes), *tried])]


def shrinking(problem: Problem) -> Iterator[Problem]:
    """Ever smaller ones."""
    shape = problem.shape
    while max(shape) > 1:
        yield resized(problem, shape)
        shape = tuple(_halved(it) if axis == shape.index(max(shape)) else it for axis, it in enumerate(shape))


def samples(problem: Problem, free: Collection[int], is_likely: bool, is_single: bool) -> list[Problem]:
    """The sizes at which its speed matters. `is_likely` is false for a part of a chain, which only long rows get.

    `is_single` says that the call had a batch of one, whose axis the problem therefore lacks.
    """
    own = [_about(problem.shape, total, free) for total in (_MEDIUM, _LARGE)] * is_likely
    tried = dict.fromkeys([*own, *(_ladder_shapes if is_likely else _long_shapes)(problem, free)])
    found = [resized(problem, shape) for shape in tried if math.prod(shape) <= _LARGEST]
    found += [_batched(resized(problem, shape)) for shape in own * is_single]
    return [it for it in found if not it.formula.tallies or is_worth_a_tally(*_rows_and_length(it, it.shape))]
