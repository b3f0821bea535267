"""When short rows or columns travel through a GPU's workgroup memory, so that their accesses stay wide."""

from .._devices import Target
from .._extents import ceil_div
from .._problems import Formula, traits_of
from .geometry import Geometry
from .gpu_spread import ACCESS_BYTES, TILE_BYTES
from .kernel import STAGED_UNROLLS, Schedule, can_be_staged, itemsize, max_row_threads, slabs_in_tile
from .traffic import input_streams, streams_of

_STAGING_BYTES = 32 * 1024
# How many wide loads a thread makes, of all inputs together.
_LOADS = 8
# The most elements of a row for a thread. One comparison for each is so little work that more pay.
_SHARE, _SHARE_OF_EXTREME = 15, 23


def staged_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule | None:
    streams, threads = streams_of(formula, geometry), min(128, target.max_threads)
    longest = _SHARE_OF_EXTREME if traits_of(formula).locates else _SHARE
    room = _STAGING_BYTES // (threads * width * sum(itemsize(formula, n) for n in streams))
    loads = min(room, max(_LOADS // max(1, input_streams(formula, geometry)), ceil_div(_SHARE, width)))
    unroll = max((it for it in STAGED_UNROLLS if it <= min(longest, loads * width)), default=0)
    schedule = Schedule("staged", False, threads, width, unroll, interleaved=geometry.column, loads=loads)
    if not all(can_be_staged(geometry, n, schedule) for n in streams):
        return None
    # Without a second sweep, longer rows are better off ragged.
    team = min(max_row_threads(schedule, target), 16 if formula.revisits else 4 if width == 8 else 8)
    return schedule if geometry.length <= unroll * team else None


def staged_columns(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule | None:
    """Threads that lie side by side across a few columns would each touch another sector."""
    line = geometry.kept[-1].extent * ACCESS_BYTES // width
    is_awkward = line < TILE_BYTES or (line % 8 != 0 and width == 8)
    is_awkward = is_awkward and (
        line % ACCESS_BYTES != 0 or geometry.length > 4
    )  # Else one thread holds a whole vector.
    gains = formula.revisits or (traits_of(formula).locates and line < ACCESS_BYTES and geometry.length > 16)
    if not (gains and is_awkward and streams_of(formula, geometry)):
        return None
    schedule = staged_schedule(formula, geometry, width, target)
    return schedule if schedule and slabs_in_tile(geometry, schedule) else None
