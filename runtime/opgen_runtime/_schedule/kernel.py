"""What is fixed when a kernel is compiled, and how a geometry's operands lie against its vectors."""

import itertools
from typing import Literal, NamedTuple

from .._arrays import DTYPES
from .._devices import Target
from .._extents import branchless, ceil_div, largest, smallest
from .._problems import Formula
from .fragments import FRAGMENTS
from .geometry import Geometry, Loop
from .tiling import Tiling

# Leaves room for a 32-bit index to overshoot by a workgroup's stride.
NARROW_REACH = 2**31 - 2**20
MAX_WIDTH = 16  # Of a GPU kernel's vectors.
INTERLEAVING = 32
CLUSTERS = (1, 2, 4, 8)
# Odd where it can be, so that the threads of a row read different banks of workgroup memory.
STAGED_UNROLLS = (2, 3, 5, 7, 11, 15, 23)
# A CPU repeats a periodic operand for up to this many elements. Its stack has room for only a few such operands.
PERIODIC_SPAN = 512
MAX_PERIODIC = 6
# Of the slowest loop of a crosswise map, which has up to that many idle workgroups.
MOST_REPEATS = 256

# resident: a row is loaded once and stays in registers; a CPU keeps short columns on its stack instead.
# staged: as resident, but short rows travel through workgroup memory so that accesses stay wide.
# stream: a loop over the row, and a second one if outputs need the reduction.
# split: as stream, but workgroups share a row and a second dispatch combines their partial results.
# tiled: a map in which some operands cross a tile, as its kernel's `crossing` says.
Mode = Literal["resident", "staged", "stream", "split", "tiled"]


class Schedule(NamedTuple):
    """The choices that change a kernel's speed and never what it means.

    Each of `threads` handles `unroll` vectors of `width` elements at a time. Vectors lie across rows if
    `column` is set, and else within one. A `ragged` GPU kernel takes rows of any length and alignment
    and handles their ends element by element. In a `solo` one, each row has a single thread. A `flat`
    one is a map whose vectors run on from line to line; a GPU's is ragged, and reads other operands lane by lane.
    In a `lockstep` one a workgroup makes each store together, so that the cache joins the partly written
    sectors of neighbouring subgroups before it fetches the rest of them. The lanes of an `interleaved`
    kernel's vectors are `INTERLEAVING` elements apart, and need no alignment; if it is staged, its rows are the
    columns of slabs. A team has threads in each of the `cluster` workgroups that run together. A staged kernel with
    `loads` moves up to that many vectors for each thread, and without them one row for each team. Across columns,
    the neighbouring threads of a `crosswise` kernel lie along the second kept loop, as its results do; in a map, its
    neighbouring workgroups lie along the slowest loop. A CPU walks columns that are `windows` line by line, and finds
    them in its cache without a prefetch. A map over `windows` is walked in bands: a CPU's a column of vectors at a
    time, and a GPU's with each thread at one place of several planes. A split kernel that `merges` combines its
    columns' partial results in a dispatch between its two sweeps. The vectors of `folded` columns run on from line to
    line. A `bounded` sum ends each column where its terms become zeros.
    """

    mode: Mode
    column: bool
    threads: int
    width: int
    unroll: int
    ragged: bool = False
    solo: bool = False
    flat: bool = False
    lockstep: bool = False
    interleaved: bool = False
    cluster: int = 1
    loads: int = 0
    crosswise: bool = False
    windows: bool = False
    merges: bool = False
    folded: bool = False
    bounded: bool = False


Lanes = Literal["vector", "same", "strided", "periodic", "crossed"]


class Access(NamedTuple):
    """How a kernel addresses one operand.

    The elements of a vector are adjacent (`vector`), one and the same (`same`) or anywhere (`strided`).
    In a CPU's flat kernel an operand may be the same in every line (`periodic`).
    A `crossed` one has its vectors along another loop.
    A `uniform` operand does not change within a row. `blocks` lists (loop, block size), where swept
    loops are numbered ..., -2, -1 and kept ones ..., 2, 1. An operand that `follows` an earlier one has its strides.
    One that `repeats` does not move along the slowest loop of a GPU's map in bands.
    """

    lanes: Lanes
    uniform: bool = False
    bytewise: bool = False
    blocks: tuple[tuple[int, int], ...] = ()
    follows: int | None = None
    repeats: bool = False


class Crossing(NamedTuple):
    """How the crossed operands of a kernel lie. `order` has the tile's loops, from their fastest on.

    Each thread moves the schedule's `loads` vectors of `width` elements. On a GPU such a vector may run through the
    first `span` loops of that order, and one of the other operands through the `direct_span` fastest loops.
    A reduction needs no tile. Its `order` is the fastest swept loop, and the kept one that it takes for the fastest.
    """

    order: tuple[int, ...]
    width: int
    span: int = 1
    direct_span: int = 1


class Member(NamedTuple):
    """An operand that shares the tuples of `base`. In turn n of the unrolled loop, it is element `first + n * step`."""

    operand: int
    base: int
    first: int
    step: int


class Tuples(NamedTuple):
    """Each step along a line passes `size` neighbouring elements of the members' arrays.

    `loop` numbers a swept loop of that extent, which the kernel unrolls and does not count among its own; or is 0.
    `moving` has the other operands that change along it.
    """

    size: int
    loop: int
    members: tuple[Member, ...]
    moving: tuple[int, ...]

    @classmethod
    def read(cls, stored: tuple) -> "Tuples":
        size, loop, members, moving = stored
        return cls(size, loop, tuple(Member(*it) for it in members), moving)


class Kernel(NamedTuple):
    """One module. Extents, strides and offsets stay run-time values; `wide` gives them 64 bits.

    One that `inverts` divides by extents with a multiplication and a shift, for which it takes more parameters.
    One with a `tiling` is a matrix product with a tile loop, and takes only the mode and the threads from its schedule.
    One with a `head_size` is attention for heads up to that size, on tensor cores if it names their `fragment`.
    One that `starts_early` is a step of a long program, and waits by itself for the step before it to be complete.
    """

    formula: Formula
    schedule: Schedule
    kept_rank: int
    swept_rank: int
    accesses: tuple[Access, ...]
    wide: bool
    inverts: bool = False
    tiling: Tiling | None = None
    head_size: int = 0
    fragment: str = ""
    crossing: Crossing | None = None
    tuples: Tuples | None = None
    starts_early: bool = False

    @property
    def chunked(self) -> bool:
        """Whether several workgroups may share a row."""
        return self.schedule.mode == "split" or not self.formula.reduces

    @property
    def is_crosswise_map(self) -> bool:
        return self.schedule.crosswise and not self.formula.reduces

    @property
    def is_gpu_band(self) -> bool:
        return self.schedule.windows and self.schedule.threads > 1

    @property
    def uses_matrices(self) -> bool:
        """Whether it needs matrix instructions that some of its target's devices lack."""
        name = self.tiling.fragment if self.tiling else self.fragment
        return bool(name) and FRAGMENTS[name].is_optional

    def runs_on(self, target: Target) -> bool:
        return (target.has_clusters or self.schedule.cluster == 1) and (target.matrices_fit or not self.uses_matrices)

    def loop_numbers(self) -> list[int]:
        """The kept loops, then the swept ones, each from the slowest to the fastest."""
        return [*range(self.kept_rank, 0, -1), *range(-self.swept_rank, 0)]


def numbered_loops(geometry: Geometry) -> dict[int, Loop]:
    kept = {len(geometry.kept) - place: loop for place, loop in enumerate(geometry.kept)}
    return kept | {place - len(geometry.swept): loop for place, loop in enumerate(geometry.swept)}


def itemsize(formula: Formula, operand: int) -> int:
    return DTYPES[formula.slots[operand].dtype].itemsize


def operand_blocks(geometry: Geometry, operand: int) -> tuple[tuple[int, int], ...]:
    loops = numbered_loops(geometry)
    return tuple((number, block) for number, loop in loops.items() for block, _ in loop.jumps[operand])


def is_plain(geometry: Geometry) -> bool:
    """Whether no operand has blocks, or strides that count bytes."""
    loops = geometry.kept + geometry.swept
    return not any(geometry.bytewise) and not any(jumps for loop in loops for jumps in loop.jumps)


def is_uniform(geometry: Geometry, operand: int) -> bool:
    return not any(loop.strides[operand] or loop.jumps[operand] for loop in geometry.swept)


def is_same_in_planes(geometry: Geometry, operand: int) -> bool:
    slowest = geometry.swept[0]
    return not (slowest.strides[operand] or slowest.jumps[operand])


def is_adjacent(geometry: Geometry, operand: int, column: bool) -> bool:
    inner = geometry.inner(column)
    plain = not inner.jumps[operand] and not geometry.bytewise[operand]
    # A looked-up vector must be as well aligned wherever the index points.
    plain = plain and not any(slot == operand and stride % MAX_WIDTH for slot, stride in geometry.lookups)
    return plain and (inner.strides[operand] == 1 or inner.extent == 1)


def is_flat(geometry: Geometry, operand: int) -> bool:
    """Whether the lines of a row follow each other without a gap."""
    return is_adjacent(geometry, operand, False) and all(
        outer.strides[operand] == inner.strides[operand] * inner.extent and not outer.jumps[operand]
        for outer, inner in itertools.pairwise(geometry.swept)
    )


def is_periodic(formula: Formula, geometry: Geometry, operand: int) -> bool:
    """Whether it is a plain input with one short line, which all lines of the row share."""
    *outer, line = geometry.swept
    is_simple = not (
        geometry.bytewise[operand] or operand_blocks(geometry, operand) or operand in dict(geometry.lookups)
    )
    is_shared = line.extent <= PERIODIC_SPAN and not any(loop.strides[operand] for loop in outer)
    return formula.slots[operand].role == "input" and is_simple and is_shared


def is_dense(geometry: Geometry, operand: int) -> bool:
    """Whether rows follow each other without a gap."""
    (rows, *more), (row, *others) = geometry.kept, geometry.swept
    follows = rows.extent == 1 or (rows.strides[operand] == row.extent and not rows.jumps[operand])
    fixed = operand not in dict(geometry.lookups)
    return not more and not others and follows and fixed and is_adjacent(geometry, operand, False)


def is_in_slabs(geometry: Geometry, operand: int) -> bool:
    """Whether rows are the columns of matrices that are dense, and follow each other without a gap."""
    if len(geometry.kept) != 2 or len(geometry.swept) != 1 or operand in dict(geometry.lookups):
        return False
    (slabs, columns), (row,) = geometry.kept, geometry.swept
    strides = (slabs.strides[operand], row.strides[operand], columns.strides[operand])
    is_simple = not geometry.bytewise[operand] and not operand_blocks(geometry, operand)
    return is_simple and strides == (row.extent * columns.extent, columns.extent, 1)


def can_be_staged(geometry: Geometry, operand: int, schedule: Schedule) -> bool:
    is_packed = (is_in_slabs if schedule.interleaved else is_dense)(geometry, operand)
    return is_packed and geometry.offsets[operand] % schedule.width == 0


@branchless
def slabs_in_tile(geometry: Geometry, schedule: Schedule, most: int | None = None) -> int:
    """So many that the next tile is aligned too. `most` is a wish, which the fewest of those may exceed."""
    slab = geometry.length * geometry.kept[-1].extent
    step = next(1 << power for power in itertools.count() if (slab << power) % schedule.width == 0)
    fitting = schedule.threads * schedule.loads * schedule.width // slab
    return smallest(fitting, largest(step, most or fitting)) // step * step


def phase(geometry: Geometry, operand: int, schedule: Schedule) -> tuple[int, ...]:
    """How the start of each line of an operand lies against vector boundaries; all zero if on them."""
    inner = 1 if schedule.column else -1
    outer = [loop for number, loop in numbered_loops(geometry).items() if number != inner and not schedule.flat]
    steps = [geometry.offsets[operand], *(loop.strides[operand] for loop in outer)]
    if any(jump % schedule.width for loop in outer for _, jump in loop.jumps[operand]):
        return (-1 - operand,)
    return tuple(step % schedule.width for step in steps)


def line_length(geometry: Geometry, schedule: Schedule) -> int:
    """How far vectors may run without a break."""
    return geometry.length if schedule.flat else geometry.inner(schedule.column).extent


def column_items(columns: int, schedule: Schedule) -> int:
    """How many vectors cover a line of columns."""
    apart = INTERLEAVING if schedule.interleaved else 1
    return ceil_div(columns, apart * schedule.width) * apart


def row_slots(geometry: Geometry, schedule: Schedule) -> int:
    """How many pieces a GPU kernel cuts a row into, not counting ragged ends."""
    if schedule.column or schedule.mode == "staged":
        return geometry.length
    line = line_length(geometry, schedule)
    return geometry.length // line * (column_items(line, schedule) if schedule.interleaved else line // schedule.width)


def have_equal_strides(geometry: Geometry, first: int, second: int) -> bool:
    return all(loop.strides[first] == loop.strides[second] for loop in geometry.kept + geometry.swept)


def min_row_threads(schedule: Schedule) -> int:
    """How many threads of a workgroup must share a row."""
    if schedule.cluster > 1:
        return schedule.width if schedule.column else schedule.threads
    return 2 * schedule.width if schedule.ragged and schedule.mode == "resident" else 1


def max_row_threads(schedule: Schedule, target: Target) -> int:
    """How many threads of a workgroup may share a row."""
    if schedule.solo:
        return 1
    return min(target.lanes, schedule.threads // schedule.width) if schedule.mode == "staged" else schedule.threads
