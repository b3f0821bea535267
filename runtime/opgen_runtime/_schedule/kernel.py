"""What is fixed when a kernel is compiled, and which geometries it then serves."""

import itertools
from typing import Literal, NamedTuple

from .._arrays import DTYPES
from .._devices import Target
from .._extents import branchless, ceil_div, largest, smallest
from .._problems import Formula, traits_of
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
# A map with more operands is short of registers for their strides.
_FEW_OPERANDS = 10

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
    them in its cache without a prefetch. It walks a map over `windows` in bands, a column of vectors at a time.
    A split kernel that `merges` combines its columns' partial results in a dispatch between its two sweeps.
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


Lanes = Literal["vector", "same", "strided", "periodic", "crossed"]


class Access(NamedTuple):
    """How a kernel addresses one operand.

    The elements of a vector are adjacent (`vector`), one and the same (`same`) or anywhere (`strided`).
    In a CPU's flat kernel an operand may be the same in every line (`periodic`).
    A `crossed` one has its vectors along another loop.
    A `uniform` operand does not change within a row. `blocks` lists (loop, block size), where swept
    loops are numbered ..., -2, -1 and kept ones ..., 2, 1. An operand that `follows` an earlier one has its strides.
    """

    lanes: Lanes
    uniform: bool = False
    bytewise: bool = False
    blocks: tuple[tuple[int, int], ...] = ()
    follows: int | None = None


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


def _have_equal_strides(geometry: Geometry, first: int, second: int) -> bool:
    return all(loop.strides[first] == loop.strides[second] for loop in geometry.kept + geometry.swept)


def _why_invalid_operand(kernel: Kernel, geometry: Geometry, operand: int) -> str | None:
    access, column = kernel.accesses[operand], kernel.schedule.column
    inner = geometry.inner(column)
    if access.blocks != operand_blocks(geometry, operand):
        return "has other blocks"
    if access.bytewise != geometry.bytewise[operand]:
        return "has strides that are no multiple of its element size" if geometry.bytewise[operand] else "is plain"
    if access.follows is not None and not _have_equal_strides(geometry, operand, access.follows):
        return f"has other strides than {kernel.formula.slots[access.follows].name}"
    if access.uniform and not is_uniform(geometry, operand):
        return "changes within a row"
    if access.lanes == "same" and (inner.strides[operand] or inner.jumps[operand]):
        return "is not broadcast along the fastest axis"
    is_staged = kernel.schedule.mode == "staged" and kernel.formula.slots[operand].role != "position"
    if access.lanes == "vector" and not is_staged and not is_adjacent(geometry, operand, column):
        return "is not contiguous along the fastest axis"
    if access.lanes == "vector" and kernel.schedule.flat and not is_flat(geometry, operand):
        return "is not contiguous"
    if access.lanes == "periodic" and not is_periodic(kernel.formula, geometry, operand):
        return "is not one short line that repeats"
    return None


def _why_invalid_vectors(kernel: Kernel, geometry: Geometry) -> str | None:
    """GPUs need wide accesses aligned."""
    schedule, width = kernel.schedule, kernel.schedule.width
    vectors = [
        n
        for n, (slot, access) in enumerate(zip(kernel.formula.slots, kernel.accesses))
        if access.lanes == "vector" and slot.role != "position"
    ]
    if schedule.mode == "staged":
        if not all(can_be_staged(geometry, n, schedule) for n in vectors):
            return "the rows are not packed and aligned"
        return "the slabs are too large" if schedule.interleaved and not slabs_in_tile(geometry, schedule) else None
    if schedule.interleaved:
        return None if line_length(geometry, schedule) >= INTERLEAVING * width else "the lines are too short"
    extent, phases = line_length(geometry, schedule), {phase(geometry, n, schedule) for n in vectors}
    if schedule.ragged:
        return None if extent >= 2 * width and len(phases) == 1 else "the rows are too short or unequally aligned"
    return f"the rows are not aligned to {width} elements" if extent % width or any(map(any, phases)) else None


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


def why_loops_invalid(kernel: Kernel, geometry: Geometry, target: Target) -> str | None:
    """Why its loops and accesses would be wrong for this geometry, whatever kind of kernel it is."""
    schedule = kernel.schedule
    if len(geometry.kept) > kernel.kept_rank or len(geometry.swept) > kernel.swept_rank:
        return "the call has more axes that cannot be merged"
    if schedule.cluster > 1 and not target.has_clusters:
        return "the device has no room for a cluster of workgroups"
    if schedule.mode == "split" and not kernel.formula.can_split:
        return "this formula's rows cannot be split"
    holds_tally = schedule.mode == "stream" or (schedule.mode == "resident" and target.is_gpu)
    if kernel.formula.tallies and (schedule.column or schedule.ragged or not holds_tally):
        return "a tally needs each thread to keep its columns from row to row"
    if kernel.is_crosswise_map and geometry.swept[0].extent > MOST_REPEATS:
        return "the slowest loop is too long for neighbouring workgroups to share"
    if geometry.reach > NARROW_REACH and not kernel.wide:
        return "the call needs 64-bit indices"
    for operand, slot in enumerate(kernel.formula.slots):
        if reason := _why_invalid_operand(kernel, geometry, operand):
            return f"{slot.name} {reason}"
    if schedule.mode in ("resident", "staged"):
        if len(geometry.swept) > 1 and (schedule.ragged or not target.is_gpu):
            return "a row is several lines"
        if target.is_gpu:
            most = max_row_threads(schedule, target) * schedule.cluster * schedule.unroll
            fits = row_slots(geometry, schedule) <= most
        else:
            fits = geometry.length <= schedule.unroll * (1 if schedule.column else schedule.width)
        if not fits:
            return "the rows are too long"
    if target.is_gpu:
        return _why_invalid_vectors(kernel, geometry)
    lanes = [access.lanes for access in kernel.accesses]
    if schedule.flat and ("strided" in lanes or not 0 < lanes.count("periodic") <= MAX_PERIODIC):
        return "a flat kernel takes packed operands and a few periodic ones"
    return None


def _inverting(kernel: Kernel, target: Target) -> Kernel:
    """That takes a GPU a tenth of a division's instructions. To find a thread's column, it takes too many registers."""
    pays = target.is_gpu and (kernel.swept_rank > 1 or not kernel.schedule.column)
    return kernel._replace(inverts=pays and not kernel.wide and traits_of(kernel.formula).kind == "nest")


def _following(formula: Formula, geometry: Geometry, accesses: tuple[Access, ...]) -> tuple[Access, ...]:
    """The taps of a window lie at fixed distances from each other, so one address serves them all."""
    kinds = [(slot.role, slot.binding, access) for slot, access in zip(formula.slots, accesses)]

    def leader(n: int) -> int | None:
        is_plain = formula.slots[n].role != "output" and not accesses[n].blocks and not accesses[n].bytewise
        alike = (it for it in range(n * is_plain) if kinds[it] == kinds[n] and _have_equal_strides(geometry, it, n))
        return next(alike, None)

    return tuple(it._replace(follows=leader(n)) for n, it in enumerate(accesses))


def kernel_for(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Kernel:
    """The kernel that makes the most of this geometry under the schedule."""
    operands = range(len(formula.slots))
    inner = geometry.inner(schedule.column)
    roles = [slot.role for slot in formula.slots]
    vectors = [n for n in operands if is_adjacent(geometry, n, schedule.column)]
    if not schedule.column:
        vectors = [n for n in vectors if roles[n] != "result" and (not schedule.flat or is_flat(geometry, n))]
    stored = sorted((n for n in vectors if roles[n] != "position"), key=lambda n: roles[n] != "output")
    if schedule.mode == "staged":
        packed = [n for n in operands if roles[n] in ("input", "output") and can_be_staged(geometry, n, schedule)]
        vectors, unfit = [*packed, *(n for n in vectors if roles[n] == "position")], []
    elif schedule.ragged:
        unfit = [n for n in stored if phase(geometry, n, schedule) != phase(geometry, stored[0], schedule)]
    else:
        unfit = [n for n in stored if target.is_gpu and not schedule.interleaved and any(phase(geometry, n, schedule))]

    def access(n: int) -> Access:
        uniform = roles[n] == "result" or (geometry.length > 1 and is_uniform(geometry, n))
        if n in vectors and n not in unfit:
            lanes: Lanes = "vector"
        elif schedule.flat:
            repeats = not target.is_gpu and is_periodic(formula, geometry, n)
            lanes = "same" if uniform else "periodic" if repeats else "strided"
        else:
            lanes = "strided" if inner.strides[n] or inner.jumps[n] else "same"
        if target.is_gpu and schedule.width == 1 and schedule.mode != "staged":
            lanes = "strided"  # Knowing the stride buys a scalar GPU kernel nothing.
        return Access(lanes, uniform, geometry.bytewise[n], operand_blocks(geometry, n))

    # One more loop is nearly free across columns, and spares a second set of kernels.
    kept_rank = max(len(geometry.kept), 2 if schedule.column else 1)
    wide = geometry.reach > NARROW_REACH
    accesses = tuple(map(access, operands))
    if not formula.reduces and schedule.mode == "stream" and not schedule.flat and len(operands) > _FEW_OPERANDS:
        accesses = _following(formula, geometry, accesses) if len(geometry.swept) > 1 else accesses
    return _inverting(Kernel(formula, schedule, kept_rank, len(geometry.swept), accesses, wide), target)


def strided_kernel(formula: Formula, geometry: Geometry, target: Target, rank: int) -> Kernel:
    """One that assumes nothing but the geometry's blocks, and has loops for `rank` axes."""
    mode: Mode = "split" if formula.can_split else "stream"
    threads, width = (min(256, target.max_threads), 1) if target.is_gpu else (1, target.lanes)
    accesses = tuple(
        Access("strided", slot.role == "result", geometry.bytewise[n], operand_blocks(geometry, n))
        for n, slot in enumerate(formula.slots)
    )
    kept_rank = max(rank if formula.reduces else 1, len(geometry.kept))
    swept_rank = max(1 if formula.revisits else rank, len(geometry.swept))
    schedule = Schedule(mode, False, threads, width, 2 if target.is_gpu else 1)
    return _inverting(Kernel(formula, schedule, kept_rank, swept_rank, accesses, target.kind != "vulkan"), target)
