"""The default schedule and spread on a CPU."""

from .._devices import Target
from .._extents import ceil_div, isqrt, largest, round_up, smallest
from .._problems import Formula, traits_of
from .fitting import kernel_for
from .geometry import Geometry
from .kernel import Kernel, Schedule, is_adjacent, itemsize
from .traffic import Spread, input_streams, kept_items, streams_of
from .validity import why_loops_invalid

# What one workgroup gets: enough to hide its start, and little enough to stay in cache.
GROUP_ELEMENTS = 2**15
LONG_ROW = 2**18
RESIDENT_UNROLLS = (1, 2, 4, 8, 12)
# Columns up to this length are kept on the stack from sweep to sweep.
SHORT_COLUMN = 64
# What is prefetched beside a longer stretch of a column leaves the cache before its turn comes.
COLUMN_STRETCH = 512
# The masked end of a longer line costs little.
FLAT_LINE = 128
_WINDOW_SIDE = 14
# Of a map that is walked in bands.
_LONGEST_LINE, _FEWEST_LINES = 4096, 8


def _has_followers(formula: Formula) -> bool:
    """Keeping a follower up to date takes many registers and much work a turn, so turns are narrow and long."""
    return (traits := traits_of(formula)).has_followers and not traits.is_lean


def _is_window(formula: Formula, geometry: Geometry) -> bool:
    """Whether a column is a few short lines, as in pooling or a depthwise convolution."""
    is_small = len(geometry.swept) == 2 and all(it.extent <= _WINDOW_SIDE for it in geometry.swept)
    return is_small and len(geometry.kept) > 1 and not formula.revisits and not traits_of(formula).has_followers


def _window_schedule(geometry: Geometry, width: int) -> Schedule:
    """A turn is a line. Vectors are as wide as they can be without leaving an eighth more lanes idle."""
    columns, line = geometry.kept[-1].extent, geometry.swept[-1].extent
    wide = next(it for it in (4 * width, 2 * width, width) if 8 * round_up(columns, it) <= 9 * round_up(columns, width))
    return Schedule("stream", True, 1, wide, next((it for it in (2, 3, 5, 7) if line == it), 4), windows=True)


def has_taps(formula: Formula, geometry: Geometry, target: Target) -> bool:
    """Whether a map would read lane by lane, but at the same places in each line: at computed ones, or every other."""
    *outer, line = geometry.swept
    inputs = [n for n, it in enumerate(formula.slots) if it.role == "input"]
    # AVX2 has masked loads only of 32 bits and more, and other chips have none.
    has_masks = target.lanes >= 16 or (target.arch == "x86-64-v3" and all(itemsize(formula, n) >= 4 for n in inputs))
    if formula.reduces or formula.scatters or not outer or not has_masks:
        return False
    counters = [n for n, it in enumerate(formula.slots) if it.role == "position" and line.strides[n] != 0]
    is_computed = geometry.lookups and counters and all(it.strides[n] == 0 for it in outer for n in counters)
    if not is_computed and not any(line.strides[n] == 2 for n in inputs):
        return False
    return line.extent <= _LONGEST_LINE and geometry.length >= _FEWEST_LINES * line.extent


def _map_schedule(formula: Formula, geometry: Geometry, width: int, wide: int, target: Target) -> Schedule:
    streams, line = streams_of(formula, geometry), geometry.swept[-1].extent
    if has_taps(formula, geometry, target):
        return Schedule("stream", False, 1, width if line > 8 else 8, 1, windows=True)
    if len(geometry.swept) == 2 and line < FLAT_LINE and line % (2 * width):
        flat = Schedule("stream", False, 1, width, 2, flat=True)
        if not why_loops_invalid(kernel_for(formula, geometry, flat, target), geometry, target):
            return flat
    # Narrow types are short of instructions, and several registers a step share the packing.
    narrow = streams and all(itemsize(formula, n) < 4 and is_adjacent(geometry, n, False) for n in streams)
    return Schedule("stream", False, 1, wide if narrow and (line >= 1024 or line % wide == 0) else width, 2)


def cpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    width, wide, length = max(8, target.lanes), min(32, 4 * target.lanes), geometry.length
    if not formula.reduces:
        return _map_schedule(formula, geometry, width, wide, target)
    if formula.tallies:
        return Schedule("stream", False, 1, width, 2)
    is_short = formula.revisits and len(geometry.swept) == 1 and length <= SHORT_COLUMN
    if geometry.column and _is_window(formula, geometry):
        return _window_schedule(geometry, width)
    if geometry.column:
        columns, is_long = geometry.kept[-1].extent, length > GROUP_ELEMENTS and not formula.revisits
        width *= 4 if is_long and columns >= 4 * width and not _has_followers(formula) else 2 if columns > width else 1
        width = wide if formula.revisits and columns >= 4 * wide else width
        if is_short:
            return Schedule("resident", True, 1, width, SHORT_COLUMN)
        schedule = Schedule("stream", True, 1, width, 8 if _has_followers(formula) else 4 if formula.revisits else 2)
        few = kept_items(geometry, schedule) < 16 and length * width > 4 * GROUP_ELEMENTS
        outgrows_cache = length >= 2 * COLUMN_STRETCH and columns * length >= 2**21
        return schedule._replace(mode="split") if (few or outgrows_cache) and formula.can_split else schedule
    one_line, inputs = len(geometry.swept) == 1, input_streams(formula, geometry)
    # Combining a vector's lanes takes longer than gathering a tiny row. AVX-512's cheap masks lower the limit.
    most_gathers = (10 if width >= 16 else 12) if formula.revisits else 24
    if one_line and 0 < length * inputs <= most_gathers and geometry.kept[-1].extent >= 4 * width:
        return Schedule("resident", True, 1, width, SHORT_COLUMN) if is_short else Schedule("stream", True, 1, width, 2)
    # A resident row tests each vector's mask, which a loop of whole turns of AVX-512 is quicker without.
    has_whole_turns = width >= 16 and length % (4 * width) == 0
    if formula.revisits and one_line and length <= RESIDENT_UNROLLS[-1] * width and not has_whole_turns:
        return Schedule("resident", False, 1, width, next(it for it in RESIDENT_UNROLLS if length <= it * width))
    few = geometry.rows < 16 and length > LONG_ROW
    # Rows that take turns in memory, as channels do, are walked together a stretch at a time.
    interleaved = len(geometry.swept) > 1 and not formula.revisits and length > 2 * GROUP_ELEMENTS
    # With AVX-512, a lone stream arrives from memory sooner in long turns.
    likes_long_turns = formula.revisits or _has_followers(formula) or (inputs == 1 and width >= 16)
    unroll = 8 if likes_long_turns and length >= 32 * width else 4
    if unroll == 8 and one_line and inputs == 1 and (length >= 256 * width or length % (4 * wide) == 0):
        # LLVM interleaves the registers of a wide vector, which hides the latency of long chains such as exp's.
        width, unroll = wide, 4
    return Schedule("split" if (few or interleaved) and formula.can_split else "stream", False, 1, width, unroll)


def cpu_spread(kernel: Kernel, geometry: Geometry) -> Spread:
    schedule = kernel.schedule
    row = geometry.length * (schedule.width if schedule.column else geometry.band)
    # Threads that write a fresh output side by side would wait for each other's huge pages.
    share = smallest(largest(geometry.rows * geometry.length // 32, GROUP_ELEMENTS), 2**20)
    if not kernel.chunked:
        return Spread(largest(1, share // row))
    if schedule.column:
        # Neighbouring columns share cache lines, so one workgroup takes them all for a short stretch.
        team = smallest(64, kept_items(geometry, schedule))
        stretch = largest(COLUMN_STRETCH, (GROUP_ELEMENTS if team > 1 else share) // (team * schedule.width))
        # Before it writes outputs, each workgroup reads the partial results of all.
        most = isqrt(geometry.length) // 4 if kernel.formula.revisits else 4096
        return Spread(team, largest(1, smallest(most, ceil_div(geometry.length, stretch))))
    if kernel.formula.reduces and len(geometry.swept) > 1 and geometry.rows > 1:
        return Spread(geometry.rows, largest(1, smallest(geometry.length // 1024, 128)))
    splits = ceil_div(row, smallest(share, LONG_ROW // 2) if kernel.formula.revisits else share)
    return Spread(largest(1, share // row), smallest(splits, 256) if kernel.formula.reduces else splits)
