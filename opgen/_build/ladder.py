"""The sample calls that stand for all those of an entry with `?` or `*`.

The ladder knows nothing of the rules: it crosses every threshold that a schedule is likely to have.
"""

import inspect
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opgen_runtime._arrays import Shape, shape_text
from opgen_runtime._bundle import Entry
from opgen_runtime._ops import find_operator, read_axis

from .patterns import ANY, Pattern, broadcasts, instance, other_shapes, parse_pattern

# The general kernel of a `*` shape takes any strides up to this rank.
ANY_RANK = 5

# Aligned and odd, at and between the powers of two.
LENGTHS = sorted(
    {n for power in range(1, 19) for base in (2**power, 3 << power >> 2) for n in (base, base - 1)} - {0, 1}
)
LONG = (2**20 - 1, 2**20, 2**25 - 1, 2**25)
_COLUMN_LENGTHS = (2, 3, 6, 10, 16, 21, 32, 64, 127, 256, 1000, 4096, 2**17)
_INNER = (3, 8, 49, 196, 1024, 3136, 4098, 12545)
_SMALL, _MEDIUM, _LARGE = 2**11, 2**22, 2**26
_AWKWARD = (1, 1, 2, 3, 5, 7, 16, 19, 32)
_BENCHMARK_ELEMENTS = 2**24


class Sample(NamedTuple):
    """`weight` is how much its speed matters. At 0 it only has to run."""

    entry: Entry
    weight: float


def _filled(pattern: Pattern, extents: dict[int, int], total: int) -> Shape:
    """The first extent that is still free brings the size up to about `total`."""
    shape = [extents.get(axis, 1) if it is None else it for axis, it in enumerate(pattern)]
    if free := [axis for axis, it in enumerate(pattern) if it is None and axis not in extents]:
        shape[free[0]] = max(3, total // max(1, math.prod(shape))) | (total == _SMALL)
    return tuple(shape)


def _around(pattern: Pattern, focus: int) -> Iterator[Shape]:
    """Short and long extents along one axis, with few and many elements before and after it."""
    after = [axis for axis, it in enumerate(pattern) if it is None and axis > focus]
    ones = dict.fromkeys(after, 1)
    for length, total in itertools.product((*LENGTHS, *LONG), (_SMALL, _MEDIUM, _LARGE)):
        yield _filled(pattern, ones | {focus: length}, total)
    for length in _COLUMN_LENGTHS if after else ():
        for inner, total in itertools.product(_INNER, (_SMALL, _LARGE)):
            yield _filled(pattern, ones | {focus: length, after[-1]: inner}, total)
        for total, odd in itertools.product((_MEDIUM, _LARGE), (0, 1)):
            inner = max(8, total // length // 8 * 8) + odd
            yield _filled(pattern, dict.fromkeys(range(len(pattern)), 1) | {focus: length, after[-1]: inner}, total)


def _awkward(pattern: Pattern, count: int) -> Iterator[Shape]:
    """Small shapes: all ones, each extent empty in turn, and mixtures."""
    free = [axis for axis, it in enumerate(pattern) if it is None]
    chance = random.Random(len(pattern))
    choices = _AWKWARD if len(free) <= ANY_RANK else (1, 2, 3)
    tables = [dict.fromkeys(free, 1), dict(zip(free, itertools.cycle((3, 2))))]
    tables += [dict.fromkeys(free, 2) | {axis: 0} for axis in free]
    tables += [{axis: choices[int(chance.random() * len(choices))] for axis in free} for _ in range(count)]
    return (_filled(pattern, table, 0) for table in tables)


def _axis(entry: Entry) -> object:
    """What the operator works along: a number, several, `*`, or None."""
    parameter = inspect.signature(find_operator(entry["op"])).parameters.get("axis")
    axis = entry.get("axis", parameter.default if parameter else None)
    return axis if axis == ANY else read_axis(axis)


def _numbers(entry: Entry) -> list[int]:
    axis = _axis(entry)
    return [it for it in (axis if isinstance(axis, tuple) else [axis]) if isinstance(it, int)]


def _patterns(entry: Entry) -> tuple[Pattern, Sequence[Pattern]]:
    """The pattern that the ladder climbs, and all that the entry covers."""
    if entry["shape"].strip() != ANY:
        return parse_pattern(entry["shape"]), [parse_pattern(entry["shape"])]
    rank = min(ANY_RANK, max([3, *(it + 2 if it >= 0 else 1 - it for it in _numbers(entry))]))
    return (None,) * rank, [(None,) * rank for rank in range(ANY_RANK + 1)]


def _focuses(entry: Entry, rank: int) -> list[int]:
    axis = _axis(entry)
    if axis == ANY:
        return [1] if entry["shape"].strip() == ANY else list(range(rank))
    return [max((it % rank for it in _numbers(entry)), default=min(1, rank - 1))]


def _with_gaps(entry: Entry, shape: Shape) -> Entry:
    """Column-major with gaps, so that no two axes merge."""
    strides = itertools.accumulate(shape[:-1], lambda stride, extent: stride * extent + 1, initial=2)
    return entry | {"strides": shape_text(tuple(strides))}


def typical(entry: Entry, total: int = _BENCHMARK_ELEMENTS) -> Entry:
    """One ordinary call of the entry, with about `total` elements."""
    pattern, _ = _patterns(entry)
    last, focus = len(pattern) - 1, _focuses(entry, len(pattern))[-1]
    focus = last if _axis(entry) == ANY else focus
    length = min(4096, math.isqrt(total)) if focus == last else 16
    extents = {focus: length} | ({last: 64} if focus < last else {}) if pattern.count(None) > 1 else {}
    return instance(entry, _filled(pattern, extents, total), focus, (focus,))


def weight_of(shape: Shape) -> float:
    return min(1.0, math.prod(shape) / _MEDIUM) ** 0.5


def samples(entry: Entry, flat: bool) -> Iterator[Sample]:
    """Some may be invalid. `flat` says that the axes merge into one, so that only the size matters."""
    main, patterns = _patterns(entry)
    any_broadcast = ANY in other_shapes(entry)
    blocked = any(character.isdigit() for key, it in entry.items() if "layout" in key for character in str(it))
    for pattern in patterns:
        rank = len(pattern)
        axes = range(rank) if entry.get("axis") == ANY else [0]
        for number, shape in enumerate(_awkward(pattern, 150 if blocked else 6)):
            masks = broadcasts(rank) if any_broadcast and number == 1 else [(1,)]
            for axis, mask in itertools.product(axes, masks):
                yield Sample(fixed := instance(entry, shape, axis, mask), 0)
                if rank and 0 not in shape and not {"layout", "strides", "byte_strides"} & entry.keys():
                    yield Sample(_with_gaps(fixed, shape), 0)
    for focus in _focuses(entry, len(main)):
        shapes = _around(main, focus)
        if flat:
            free = [axis for axis, it in enumerate(main) if it is None]
            shapes = (_filled(main, dict.fromkeys(free, 1) | {free[-1]: it}, 0) for it in (*LENGTHS, *LONG))
        for number, shape in enumerate(dict.fromkeys(shapes)):
            weight = weight_of(shape)
            yield Sample(instance(entry, shape, focus, (focus,)), weight)
            if any_broadcast and number % 4 == 0:
                yield from (Sample(instance(entry, shape, focus, mask), weight) for mask in ((), range(len(main))))
