"""Maps whose operands differ in their fastest axis: which of them cross a tile, and what shape that tile has.

A tile is a box of the swept loops. The *crossed* operands move between memory and the tile in an order of their own,
and the arithmetic runs through it in the order of the loops, as the *direct* operands lie.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from .._devices import Target
from .._extents import ceil_div, largest, magnitude, round_up, smallest
from .._problems import Formula, traits_of
from .fitting import kernel_for
from .geometry import Geometry, Loop
from .gpu_spread import ACCESS_BYTES, TILE_BYTES
from .kernel import (
    NARROW_REACH,
    Access,
    Crossing,
    Kernel,
    Lanes,
    Schedule,
    is_plain,
    is_uniform,
    itemsize,
    numbered_loops,
)
from .traffic import Spread, streams_of
from .validity import why_loops_invalid

# Of all crossed operands together. With padding, that fits a CPU's stack and the least workgroup memory of a GPU.
_TILE_BYTES = 24 * 1024
# What a GPU thread moves of each crossed operand, all of it in flight at once; and the most elements in that.
_THREAD_BYTES, _THREAD_ELEMENTS = 64, 32
# Each loop of a tile costs a GPU a division for each vector.
_MOST_LOOPS, _LONGEST_SPAN = 5, 3
# The crossed operands' lines are cut at multiples of this. Some other pitches, such as 62, would undo a tile's padding.
_PITCH_STEP = 8
_LINE_BYTES, _LONG_RUN = 128, 64
# A smaller map is in a CPU's first cache, and on a GPU takes as long as its launch.
_FEWEST_ELEMENTS = (2**11, 2**15)
_CPU_GROUP_ELEMENTS, _CACHED_LINES = 2**15, 2**13


def _loop(geometry: Geometry, number: int) -> Loop:
    return numbered_loops(geometry).get(number) or geometry.unit_loop()


def direct_order(crossing: Crossing) -> list[int]:
    """The tile's loops, from the fastest on."""
    return sorted(crossing.order, reverse=True)


def tile_capacity(schedule: Schedule, crossing: Crossing) -> int:
    return schedule.threads * schedule.loads * crossing.width


def _sides(schedule: Schedule, crossing: Crossing) -> list[tuple[Sequence[int], int]]:
    """For the crossed operands and the direct ones: the loops through which a vector may run, and its width."""
    return [
        (crossing.order[: crossing.span], crossing.width),
        (direct_order(crossing)[: crossing.direct_span], schedule.width),
    ]


def _steps(geometry: Geometry, schedule: Schedule, crossing: Crossing) -> dict[int, int]:
    """What the tile's extents must be multiples of, so that no vector leaves it."""
    steps = dict.fromkeys(crossing.order, 1)
    for (*inner, last), width in _sides(schedule, crossing):
        count = math.prod(_loop(geometry, it).extent for it in inner)
        # Their greatest common divisor, without a branch.
        common = 1 + sum(power // 2 * (1 - smallest(1, count % power)) for power in (2, 4, 8, 16) if power <= width)
        steps[last] = largest(steps[last], width // common)
    whole = (it for (*inner, _), _ in _sides(schedule, crossing) for it in inner)
    return steps | {it: _loop(geometry, it).extent for it in whole}


def _side_of(capacity: int) -> int:
    return 1 << (capacity.bit_length() - 1) // 2


def tile_extents(geometry: Geometry, schedule: Schedule, crossing: Crossing) -> dict[int, int]:
    """By loop. The tiles along a loop are about equal, but the last may be shorter. A CPU's may overhang the array."""
    steps, capacity = _steps(geometry, schedule, crossing), tile_capacity(schedule, crossing)
    tile = dict(steps)
    # The crossed operands get a square's side of elements in a run, and the direct ones all the room that is left.
    for order, run in ((crossing.order, _side_of(capacity)), (direct_order(crossing), capacity)):
        for loop in order:
            extent, room = _loop(geometry, loop).extent, capacity
            for other in order:
                room //= 1 if other == loop else largest(1, tile[other])
            step = largest(1, steps[loop])
            most = largest(step, room // step * step)
            size = ceil_div(extent, largest(1, ceil_div(extent, most), (extent + run // 2) // run))
            if order is crossing.order and loop == order[0]:
                size = smallest(extent, most, round_up(size, _PITCH_STEP))
            tile[loop] = largest(tile[loop], round_up(size, step))
            run = largest(1, (run + tile[loop] // 2) // tile[loop])
    return tile


def tile_grid(geometry: Geometry, tile: dict[int, int]) -> Geometry:
    """With a step of each loop for each tile."""
    loops = ((it, tile.get(number, 1)) for number, it in enumerate(geometry.swept, -len(geometry.swept)))
    return geometry._replace(swept=tuple(it._replace(extent=ceil_div(it.extent, size)) for it, size in loops))


def tile_spread(kernel: Kernel, crossing: Crossing, geometry: Geometry) -> Spread:
    """`team` is the tiles of a workgroup. A CPU's threads keep apart, as they do in any map."""
    if kernel.schedule.threads > 1:
        return Spread(1)
    share = smallest(largest(geometry.length // 32, _CPU_GROUP_ELEMENTS), 2**20)
    return Spread(largest(1, share // math.prod(tile_extents(geometry, kernel.schedule, crossing).values())))


def has_vectors(geometry: Geometry, operand: int, span: Sequence[int], width: int) -> bool:
    """Whether its elements follow each other through these loops, in aligned vectors."""
    count = 1
    for loop in (_loop(geometry, it) for it in span):
        if loop.strides[operand] != count and loop.extent != 1:
            return False
        count *= loop.extent
    others = [it.strides[operand] for number, it in numbered_loops(geometry).items() if number not in span]
    others += [stride for slot, stride in geometry.lookups if slot == operand]
    return not any(it % width for it in (count, geometry.offsets[operand], *others))


def _suits(lanes: Lanes, geometry: Geometry, operand: int, schedule: Schedule, crossing: Crossing) -> bool:
    """Whether a GPU can read an operand in that way."""
    crossed, (span, width) = _sides(schedule, crossing)
    if lanes == "crossed":
        return crossing.width == 1 or has_vectors(geometry, operand, *crossed)
    if lanes == "same":
        return not any(_loop(geometry, it).strides[operand] for it in span)
    return lanes == "strided" or has_vectors(geometry, operand, span, width)


def why_not_crossed(kernel: Kernel, crossing: Crossing, geometry: Geometry, target: Target) -> str | None:
    schedule, names = kernel.schedule, [it.name for it in kernel.formula.slots]
    if not target.is_gpu:
        for operand, access in enumerate(kernel.accesses):
            if access.lanes == "crossed" and not has_vectors(geometry, operand, crossing.order[:1], 1):
                return f"{names[operand]} is not contiguous across the tile"
        return why_loops_invalid(kernel, geometry, target)
    if len(geometry.swept) > kernel.swept_rank or not is_plain(geometry):
        return "the call has more axes that cannot be merged, or blocks"
    if geometry.reach > NARROW_REACH and not kernel.wide:
        return "the call needs 64-bit indices"
    for span, width in _sides(schedule, crossing):
        if math.prod(_loop(geometry, it).extent for it in span) % width:
            return f"the lines are no multiple of {width} elements"
    for operand, access in enumerate(kernel.accesses):
        if access.uniform and not is_uniform(geometry, operand):
            return f"{names[operand]} changes within a row"
        if not _suits(access.lanes, geometry, operand, schedule, crossing):
            return f"{names[operand]} does not lie as the tile's vectors do"
    if math.prod(_steps(geometry, schedule, crossing).values()) > tile_capacity(schedule, crossing):
        return "the lines that vectors run through are too long for a tile"
    return None


def _own_order(geometry: Geometry, operand: int) -> list[int]:
    """The swept loops by the operand's strides. Those along which it does not move come last."""
    numbers = range(-1, -len(geometry.swept) - 1, -1)
    return sorted(numbers, key=lambda it: magnitude(geometry.swept[it].strides[operand]) or math.inf)


def _fastest_apart(formula: Formula, geometry: Geometry, operand: int, target: Target) -> int | None:
    """The first loop in the operand's own order that is not where the direct operands have it, if a tile would pay."""
    if formula.slots[operand].role == "position" or operand in dict(geometry.lookups):
        return None
    order = _own_order(geometry, operand)
    # A GPU also gains where the elements have small gaps between them, as the parts of complex numbers do.
    count = smallest(largest(1, abs(geometry.swept[order[0]].strides[operand])), 4 if target.is_gpu else 1)
    for place, number in enumerate(order, 1):
        loop, rival = geometry.swept[number], geometry.swept[-place]
        stride, nbytes = abs(loop.strides[operand]), count * itemsize(formula, operand)
        if stride != count or not rival.strides[operand] or (not target.is_gpu and loop.strides[operand] < 0):
            return None
        if number != -place:
            is_short = nbytes < (_LINE_BYTES if nbytes % ACCESS_BYTES else TILE_BYTES)
            overlaps = abs(rival.strides[operand]) < count * loop.extent
            return number if not overlaps and (place == 1 or (target.is_gpu and is_short)) else None
        count *= loop.extent
    return None


def _crossed_operands(formula: Formula, geometry: Geometry, target: Target) -> list[int]:
    """Those that lie as the first of them does. Operands that carry the traffic come first."""
    operands = dict.fromkeys([*streams_of(formula, geometry), *range(len(formula.slots))])
    found = {n: loop for n in operands if (loop := _fastest_apart(formula, geometry, n, target))}
    alike = [n for n, loop in found.items() if loop == next(iter(found.values()))]
    return [n for place, n in enumerate(alike, 1) if sum(itemsize(formula, it) for it in alike[:place]) <= 24]


def _cpu_kernel(formula: Formula, geometry: Geometry, crossed: list[int], target: Target) -> Kernel | None:
    """Squares are transposed in registers, between memory and a tile on the stack."""
    across, sizes = _own_order(geometry, crossed[0])[0], [itemsize(formula, n) for n in crossed]
    shorter = smallest(geometry.swept[across].extent, geometry.swept[-1].extent)
    # Short lines leave a square mostly empty. That pays only if cache lines would otherwise go before their next use.
    between = math.prod(it.extent for it in geometry.swept[across + 1 :])
    if shorter <= 4 and (geometry.swept[across].extent < 16 or between < _CACHED_LINES):
        return None
    side = min(16, max(8, 4 * target.lanes // max(sizes))) if shorter > 8 else 8
    loads = (1 << (_TILE_BYTES // sum(sizes)).bit_length() - 1) // side
    schedule = Schedule(
        "tiled", False, 1, max(side, target.lanes) if geometry.swept[-1].extent > 8 else 8, 2, loads=loads
    )
    plain = kernel_for(formula, geometry, schedule, target)
    accesses = tuple(Access("crossed") if n in crossed else it for n, it in enumerate(plain.accesses))
    return plain._replace(accesses=accesses, crossing=Crossing((across, -1), side))


def _run(geometry: Geometry, tile: dict[int, int], order: Sequence[int]) -> int:
    """How many elements of a tile follow each other in that order."""
    count = 1
    for loop in order:
        count *= tile[loop]
        if tile[loop] < _loop(geometry, loop).extent:
            break
    return count


def _vectors(geometry: Geometry, operands: Sequence[int], order: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """The widths that these operands allow, from the widest on, each with the fewest loops that it must span."""
    for width in (ACCESS_BYTES // size, 4 // size):
        spans = range(1, min(len(order), _LONGEST_SPAN) + 1) if width > 1 else ()
        fitting = (it for it in spans if all(has_vectors(geometry, n, order[:it], width) for n in operands))
        yield from ((width, it) for it in itertools.islice(fitting, 1))
    yield 1, 1


def _gpu_tiles(formula: Formula, geometry: Geometry, crossed: list[int], target: Target) -> Iterator[Kernel]:
    """With every loop in the tile, and from the widest vectors on. The last has none, and takes any strides."""
    slots, order, threads = formula.slots, _own_order(geometry, crossed[0]), min(256, target.max_threads)
    sizes = [itemsize(formula, n) for n in crossed]
    room = 1 << (_TILE_BYTES // sum(sizes) // threads).bit_length() - 1
    each = min(room, _THREAD_ELEMENTS, _THREAD_BYTES // max(sizes))
    direct = [n for n in streams_of(formula, geometry) if n not in crossed]
    direct_size = max([itemsize(formula, n) for n in direct] + [ceil_div(ACCESS_BYTES, each)])
    at_once = min(each, 16 if traits_of(formula).is_cheap else 8)
    for (direct_width, direct_span), (width, span) in itertools.product(
        _vectors(geometry, direct[:1], sorted(order, reverse=True), direct_size),
        _vectors(geometry, crossed, order, max(*sizes, ceil_div(ACCESS_BYTES, each))),
    ):
        schedule = Schedule("tiled", False, threads, direct_width, max(1, at_once // direct_width), loads=each // width)
        crossing, accesses = Crossing(tuple(order), width, span, direct_span), []
        for n in range(len(slots)):
            kinds: tuple[Lanes, ...] = ("crossed",) if n in crossed else ("same", "vector") * (direct_width > 1)
            lanes: Lanes = next((it for it in kinds if _suits(it, geometry, n, schedule, crossing)), "strided")
            accesses.append(Access(lanes, is_uniform(geometry, n)))
        wide = geometry.reach > NARROW_REACH
        yield Kernel(formula, schedule, 1, len(order), tuple(accesses), wide, not wide, crossing=crossing)


def _gpu_kernel(formula: Formula, geometry: Geometry, crossed: list[int], target: Target) -> Kernel | None:
    """The widest vectors that leave both orders long runs, and only the loops that the tile then needs."""
    *others, scalar = _gpu_tiles(formula, geometry, crossed, target)

    def tile_and_runs(kernel: Kernel) -> tuple[dict[int, int], list[int]]:
        assert kernel.crossing
        tile = tile_extents(geometry, kernel.schedule, kernel.crossing)
        return tile, [_run(geometry, tile, it) for it in (kernel.crossing.order, direct_order(kernel.crossing))]

    enough = [smallest(it, _LONG_RUN) // 2 for it in tile_and_runs(scalar)[1]]
    for kernel in (*others, scalar):
        crossing = kernel.crossing
        assert crossing
        if not why_not_crossed(kernel, crossing, geometry, target):
            tile, runs = tile_and_runs(kernel)
            spanned = {it for span, _ in _sides(kernel.schedule, crossing) for it in span}
            order = tuple(it for it in crossing.order if it in spanned or tile[it] > 1)
            if all(run >= least for run, least in zip(runs, enough)) and len(order) <= _MOST_LOOPS:
                return kernel._replace(crossing=crossing._replace(order=order))
    return None


def crossed_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel | None:
    """For a map. None unless it gains from tiles."""
    if formula.scatters or len(geometry.swept) == 1 or not is_plain(geometry):
        return None
    if not (crossed := _crossed_operands(formula, geometry, target)):
        return None
    if geometry.length < _FEWEST_ELEMENTS[target.is_gpu]:
        return None
    return (_gpu_kernel if target.is_gpu else _cpu_kernel)(formula, geometry, crossed, target)
