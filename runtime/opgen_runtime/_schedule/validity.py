"""Which geometries a kernel's loops and accesses are right for."""

from .._devices import Target
from .bounded_sums import is_bounded_sum
from .folded_columns import can_fold, is_packed, slab_phase
from .geometry import Geometry
from .kernel import (
    INTERLEAVING,
    MAX_PERIODIC,
    MOST_REPEATS,
    NARROW_REACH,
    Kernel,
    can_be_staged,
    have_equal_strides,
    is_adjacent,
    is_flat,
    is_periodic,
    is_same_in_planes,
    is_uniform,
    line_length,
    max_row_threads,
    operand_blocks,
    phase,
    row_slots,
    slabs_in_tile,
)


def _why_invalid_operand(kernel: Kernel, geometry: Geometry, operand: int) -> str | None:
    access, column = kernel.accesses[operand], kernel.schedule.column
    inner = geometry.inner(column)
    if access.blocks != operand_blocks(geometry, operand):
        return "has other blocks"
    if access.bytewise != geometry.bytewise[operand]:
        return "has strides that are no multiple of its element size" if geometry.bytewise[operand] else "is plain"
    if access.follows is not None and not have_equal_strides(geometry, operand, access.follows):
        return f"has other strides than {kernel.formula.slots[access.follows].name}"
    if access.uniform and not is_uniform(geometry, operand):
        return "changes within a row"
    if access.repeats and len(geometry.swept) == kernel.swept_rank and not is_same_in_planes(geometry, operand):
        return "changes along the slowest axis"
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
    if schedule.folded:
        are_packed = can_fold(kernel.formula, geometry) and all(is_packed(geometry, n) for n in vectors)
        are_alike = are_packed and len({slab_phase(geometry, n, width) for n in vectors}) == 1
        return None if are_alike else "the columns are too short, or not packed and equally aligned"
    if schedule.interleaved:
        return None if line_length(geometry, schedule) >= INTERLEAVING * width else "the lines are too short"
    extent, phases = line_length(geometry, schedule), {phase(geometry, n, schedule) for n in vectors}
    if schedule.ragged:
        return None if extent >= 2 * width and len(phases) == 1 else "the rows are too short or unequally aligned"
    return f"the rows are not aligned to {width} elements" if extent % width or any(map(any, phases)) else None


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
    if schedule.bounded and not is_bounded_sum(kernel.formula, geometry):
        return "the terms do not end at a count of each column's own"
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
