"""Views as address formulas: how an index space, numbered in row-major order, runs through an array."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._arrays import Shape, View
from .._extents import Indices, count_of, is_plural, is_symbolic, span

Digit = tuple[int, int]

# Open extents have no order by size, but may have one as divisors.
_MULTIPLES_FIRST = functools.cmp_to_key(lambda a, b: 1 if a % b else -1)  # type: ignore[operator]


class NoStrides(Exception):
    """The elements cannot be reached by strides alone, so something must be copied first."""


class Walk(NamedTuple):
    """Element n is at `offset` plus each digit of n times its stride. `digits` are (extent, stride), slowest first.

    Equal walks are equal tuples, and a reshape changes nothing. `lookups` has (index, extent, stride) for each
    gather, whose index the kernel computes.
    """

    digits: tuple[Digit, ...]
    offset: int = 0
    lookups: tuple[tuple[Any, int, int], ...] = ()


class Move(NamedTuple):
    """A view of an array of shape `source`. The `detail` of a `pick` is its axis and what stands for its index."""

    op: str
    source: Shape
    shape: Shape
    detail: Any = None


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    kept: list[Digit] = []
    for extent, stride in digits:
        if kept and kept[-1][1] == extent * stride:
            kept[-1] = (kept[-1][0] * extent, stride)
        elif is_plural(extent):
            kept.append((extent, stride))
    return tuple(kept)


def walk_of(view: View) -> Walk:
    return Walk(merged(it for it in zip(view.shape, view.strides) if is_plural(it[0])), view.offset)


def by_axis(walk: Walk, shape: Shape) -> list[list[Digit]]:
    """The digits of each axis."""
    left, axes = list(reversed(walk.digits)), []
    for extent in shape:
        own = []
        while is_plural(extent):
            size, stride = left.pop()
            if extent % size:
                if size % extent:
                    raise NoStrides
                left.append((size // extent, stride))
                size, stride = extent, stride * (size // extent)
            own.append((size, stride))
            extent //= size
        axes.append(own)
    return axes


def strides_over(walk: Walk, shape: Shape) -> Shape:
    axes = by_axis(walk, shape)
    if any(len(digits) > 1 for digits in axes):
        raise NoStrides
    return tuple(digits[0][1] if digits else 0 for digits in axes)


def _sliced(digits: Sequence[Digit], kept: Indices) -> tuple[list[Digit], int]:
    if len(digits) <= 1:
        stride = digits[0][1] if digits else 0
        return [(count_of(kept), stride * kept.step)], kept.start * stride
    if kept.step < 0:
        rising, offset = _sliced(digits, kept[::-1])
        return [(size, -stride) for size, stride in rising], offset + sum((size - 1) * it for size, it in rising)
    (_, stride), inner = digits[0], math.prod(size for size, _ in digits[1:])
    block, start = divmod(kept.start, inner)
    if is_symbolic(block):
        raise NoStrides
    if kept[-1] // inner == block:
        within, offset = _sliced(digits[1:], span(start, kept[-1] % inner + 1, kept.step))
        return within, block * stride + offset
    per_block = inner // kept.step
    if inner % kept.step or is_symbolic(start) or start >= kept.step or count_of(kept) % per_block:
        raise NoStrides
    within, offset = _sliced(digits[1:], span(start, inner, kept.step))
    return [(count_of(kept) // per_block, stride), *within], block * stride + offset


def moved(walk: Walk, move: Move) -> Walk:
    axes, offset, lookups = by_axis(walk, move.source), walk.offset, walk.lookups
    if move.op == "transpose":
        axes = [axes[axis] for axis in move.detail]
    elif move.op == "slice":
        parts = [_sliced(digits, kept) for digits, kept in zip(axes, move.detail)]
        axes, offset = [digits for digits, _ in parts], offset + sum(shift for _, shift in parts)
    elif move.op == "window":
        if len(own := axes[move.detail]) > 1:
            raise NoStrides
        stride = own[0][1] if own else 0
        axes[move.detail] = [(move.shape[move.detail], stride)]
        axes.append([(move.shape[-1], stride)])
    else:
        if move.op == "pick":
            axis, index = move.detail
            if len(axes[axis]) > 1:
                raise NoStrides
            lookups += ((index, move.source[axis], axes[axis][0][1] if axes[axis] else 0),)
            axes[axis] = []
        axes = [[]] * (len(move.shape) - len(axes)) + axes
        axes = [digits or [(extent, 0)] for digits, extent in zip(axes, move.shape)]
    return Walk(merged(it for it in itertools.chain(*axes) if is_plural(it[0])), offset, lookups)


def transposition(shape: Shape, order: Sequence[int]) -> Move:
    return Move("transpose", shape, tuple(shape[axis] for axis in order), tuple(order))


def common_axes(walks: Iterable[Walk], rows: int, length: int) -> tuple[Shape, Shape]:
    """The fewest axes over which each walk has plain strides: those that number the rows, and those within one."""
    weights = {1, length, rows * length}
    for walk in walks:
        weights.update(itertools.accumulate((size for size, _ in reversed(walk.digits)), operator.mul))
    pairs = list(itertools.pairwise(sorted(weights, key=_MULTIPLES_FIRST)))
    if any(outer % inner for outer, inner in pairs):
        raise NoStrides
    return (
        tuple(outer // inner for outer, inner in pairs if not inner % length),
        tuple(outer // inner for outer, inner in pairs if inner % length),
    )
