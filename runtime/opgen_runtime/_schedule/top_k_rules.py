"""The default kernel and spread of top-k. Its modes mean this:

solo: a thread, or on a CPU a lane, inserts a row's elements into `unroll` sorted registers.
stream: a workgroup ranks a row in its own memory, for a k of up to `threads * unroll`.
split: a first dispatch finds the best of each block of a row. The k best elements lie in the k best blocks, so
    the second ranks the blocks and then the elements of those. Its work hardly depends on the data.
"""

from .._devices import Target
from .._errors import Unimplemented
from .._extents import ceil_div, largest, power_of_two, smallest
from .._problems import LONGEST_RANKED, MAX_K, ROW, Formula, K
from .cpu_rules import GROUP_ELEMENTS
from .geometry import Geometry
from .gpu_spread import ACCESS_BYTES
from .kernel import Access, Kernel, Schedule, is_adjacent, itemsize, max_row_threads, phase
from .traffic import Spread

SOLO_K = 8
SUBGROUP_K = 256
SHORTEST_SPLIT = 4096
LONGEST_BLOCK = 2**16
# How many vectors a GPU thread loads at once for a block's best.
BLOCK_LOADS = 4


def _block_length(formula: Formula, geometry: Geometry) -> int:
    """Balances the two rankings. A block's key takes at most a sixteenth of the block's memory."""
    balanced = power_of_two((geometry.length / geometry.offsets[K] / 2) ** 0.5)
    return smallest(largest(balanced, 16, 64 // itemsize(formula, ROW)), LONGEST_BLOCK)


def _is_column(geometry: Geometry) -> bool:
    """Whether neighbouring rows of the input are closer than neighbouring elements."""
    rows, row = geometry.kept[-1], geometry.swept[-1]
    return rows.extent > 1 and 0 < abs(rows.strides[ROW]) < abs(row.strides[ROW])


def _with_vectors(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule:
    """On a GPU, as wide as the input allows."""
    wide = schedule._replace(width=min(8, ACCESS_BYTES // itemsize(formula, ROW)))
    if len(geometry.swept) > 1 or not is_adjacent(geometry, ROW, False):
        return schedule
    if geometry.length % wide.width or any(phase(geometry, ROW, wide)):
        return schedule if schedule.solo else wide._replace(ragged=True)
    return wide


def _is_split(formula: Formula, geometry: Geometry) -> bool:
    read_again = geometry.offsets[K] * _block_length(formula, geometry)
    return geometry.length >= smallest(largest(SHORTEST_SPLIT, 2 * read_again), LONGEST_RANKED)


def _gpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    rows, length, column, k = geometry.rows, geometry.length, _is_column(geometry), geometry.offsets[K]
    if k <= SOLO_K and (length <= 32 or (rows >= 16 * length and length <= (4096 if column else 512))):
        solo = Schedule("stream", False, min(128, target.max_threads), 1, SOLO_K, solo=True)
        return _with_vectors(formula, geometry, solo)
    # Both dispatches reserve the ranking's memory, which the first misses in its cache. A small k gets less.
    threads, capacity = (128, 512) if k <= 64 else (256, MAX_K)
    split = _is_split(formula, geometry)
    if not split and (length <= 64 or (k <= SUBGROUP_K and length <= 2 * rows)):
        threads, capacity = max(32, target.lanes), SUBGROUP_K
    threads = min(threads, target.max_threads)
    schedule = Schedule("split" if split else "stream", split and column, threads, 1, capacity // threads)
    return _with_vectors(formula, geometry, schedule) if split and not column else schedule


def _cpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    width, column = max(8, target.lanes), _is_column(geometry)
    is_short = geometry.length <= (4096 if column else 256)
    if geometry.offsets[K] <= SOLO_K and is_short and geometry.kept[-1].extent >= width:
        return Schedule("stream", True, 1, width, SOLO_K, solo=True)
    split = _is_split(formula, geometry)
    width = 1 if len(geometry.swept) > 1 or (split and column) else width
    return Schedule("split" if split else "stream", split and column, 1, width, MAX_K)


def top_k_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    return (_gpu_schedule if target.is_gpu else _cpu_schedule)(formula, geometry, target)


def with_any_outputs(kernel: Kernel, geometry: Geometry) -> Kernel:
    """Only the input's layout makes a kernel special: the outputs are small."""
    schedule = kernel.schedule
    accesses = [Access("strided", False, it.bytewise, it.blocks) for it in kernel.accesses]
    if schedule.width > 1 and is_adjacent(geometry, ROW, schedule.column):
        accesses[ROW] = accesses[ROW]._replace(lanes="vector")
    return kernel._replace(accesses=tuple(accesses))


def for_any_k(kernel: Kernel) -> Kernel:
    width = kernel.schedule.width if kernel.swept_rank == 1 else 1
    return kernel._replace(schedule=kernel.schedule._replace(width=width, unroll=MAX_K // kernel.schedule.threads))


def why_unranked(kernel: Kernel, geometry: Geometry, target: Target) -> str | None:
    schedule = kernel.schedule
    if geometry.offsets[K] > (most := max_row_threads(schedule, target) * schedule.unroll):
        return f"k is more than {most}"
    return "the rows are too long" if schedule.mode != "split" and geometry.length > LONGEST_RANKED else None


def check_turns(geometry: Geometry, target: Target) -> None:
    """Mesa's software driver silently ends long loops, and some data would make the ranking's that long."""
    if target.arch == "llvmpipe" and geometry.length * geometry.offsets[K] > 2**31:
        raise Unimplemented("on Mesa's software driver, top_k takes rows whose length times k is at most 2^31")


def top_k_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    """In split mode `splits` counts a row's blocks, and `team` is the threads to a block, or on a CPU the blocks
    to a workgroup.
    """
    schedule = kernel.schedule
    if schedule.mode != "split" and target.is_gpu:
        return Spread(1 if schedule.solo else schedule.threads)
    if schedule.mode != "split":
        return Spread(largest(1, GROUP_ELEMENTS // (geometry.length * (schedule.width if schedule.solo else 1))))
    block = _block_length(kernel.formula, geometry)
    splits = ceil_div(geometry.length, block)
    if not target.is_gpu:
        return Spread(largest(1, 2 * GROUP_ELEMENTS // block), splits)
    vectors = block // schedule.width
    team = smallest(target.lanes, largest(vectors // BLOCK_LOADS, smallest(vectors, 2)))
    return Spread(1 if schedule.column else team, splits)


def block_launch(kernel: Kernel, rows: int, slots: int, spread: Spread, target: Target) -> tuple[int, ...]:
    """The slots of a block, the blocks of a row, the workgroups of each dispatch, and the bytes of a block's key."""
    chunk = power_of_two(ceil_div(slots, spread.splits))
    splits = ceil_div(slots, chunk)
    blocks_each = kernel.schedule.threads // spread.team if target.is_gpu else spread.team
    rows_each = 1 if target.is_gpu else ceil_div(blocks_each, splits)
    key_bytes = max(4, itemsize(kernel.formula, ROW))
    return chunk, splits, ceil_div(rows * splits, blocks_each), ceil_div(rows, rows_each), key_bytes
