"""Which of a bundle's kernels can stand in for the one that the compiler would make, and how well."""

from .._devices import Target
from .._schedule import MAX_TURNS, Geometry, Kernel, Tiling, default_spread, row_slots, why_invalid


def why_unusable(kernel: Kernel, geometry: Geometry, target: Target) -> str | None:
    """As `why_invalid`, for a kernel that the rules did not pick and whose loops may therefore be too long."""
    if reason := why_invalid(kernel, geometry, target):
        return reason
    if target.is_gpu and not kernel.chunked and not kernel.tiling and not kernel.head_size:
        slots, for_one_thread = row_slots(geometry, kernel.schedule), MAX_TURNS * kernel.schedule.unroll
        # A team grows with its row. With open extents, the first test lets the second be decided for long rows alone.
        if slots > for_one_thread and slots > for_one_thread * default_spread(kernel, geometry, target).team:
            return "the rows are too long for one workgroup"
    return None


def _ratio(a: int, b: int) -> float:
    return min(a, b) / max(a, b)


def _tiles_likeness(have: Tiling, want: Tiling) -> float:
    score = _ratio(have.tile.rows, want.tile.rows) ** 0.5 * _ratio(have.tile.columns, want.tile.columns) ** 0.25
    score *= 0.95 ** max(0, sum(map(sum, have.ranks)) - sum(map(sum, want.ranks)))
    for ours, theirs in zip(have.vectors, want.vectors):
        score *= _ratio(ours.width, theirs.width) ** 0.2 * 0.8 ** max(0, len(theirs.adjacent) - len(ours.adjacent))
    return score * (1 if have.swapped == want.swapped else 0.8) * (1 if have.fragment == want.fragment else 0.6)


def likeness(kernel: Kernel, wanted: Kernel) -> float:
    """A rough share of the wanted kernel's speed. Whatever a kernel leaves general costs some."""
    if kernel._replace(inverts=wanted.inverts) == wanted:
        return 1.0
    have, want = kernel.schedule, wanted.schedule
    if kernel.tiling and wanted.tiling:
        splitting = 1 if have.mode == want.mode else 0.3 if want.mode == "split" else 0.5
        return 0.9 * _tiles_likeness(kernel.tiling, wanted.tiling) * splitting * 0.9 ** (kernel.wide > wanted.wide)
    if kernel.tiling or wanted.tiling:
        return 0.03
    gathers = sum(a.lanes == "strided" != b.lanes for a, b in zip(kernel.accesses, wanted.accesses))
    rereads = sum(b.uniform > a.uniform for a, b in zip(kernel.accesses, wanted.accesses))
    loops = max(0, kernel.kept_rank - wanted.kept_rank) + max(0, kernel.swept_rank - wanted.swept_rank)
    score = 0.9 * _ratio(have.width, want.width) ** 0.3 * _ratio(have.unroll, want.unroll) ** 0.1
    score *= _ratio(have.threads, want.threads) ** 0.1 * 0.7**gathers * 0.9**rereads * 0.95**loops
    score *= 0.9 ** ((have.ragged > want.ragged) + (have.flat != want.flat) + (kernel.wide > wanted.wide))
    score *= 0.7 ** (have.interleaved > want.interleaved) * 0.4 ** (have.crosswise != want.crosswise)
    score *= _ratio(have.cluster, want.cluster) ** (0.6 if have.cluster > want.cluster else 0.15)
    score *= _ratio(kernel.head_size or 1, wanted.head_size or 1) * 0.2 ** (kernel.fragment != wanted.fragment)
    score *= 0.4 ** (kernel.tuples != wanted.tuples) * 0.9 ** (have.merges != want.merges)
    score *= 0.7 ** (have.folded != want.folded) * 0.8 ** (kernel.is_gpu_band != wanted.is_gpu_band)
    if have.solo != want.solo:
        score *= 0.2 if have.solo else 0.9
    if kernel.crossing and wanted.crossing:
        ours, theirs = kernel.crossing, wanted.crossing
        score *= _ratio(ours.width, theirs.width) ** 0.3 * (1 if ours.order == theirs.order else 0.7)
        score *= 0.9 ** (ours[2:] != theirs[2:]) * (1 if ours.order[0] == theirs.order[0] else 0.3)
    elif kernel.crossing or wanted.crossing:
        score *= 0.3
    if have.mode != want.mode and "tiled" not in (have.mode, want.mode):
        score *= 0.05 if want.mode == "split" else 0.6 if have.mode == "split" else 0.8
    return score * (1 if (have.column or have.interleaved) == (want.column or want.interleaved) else 0.2)
