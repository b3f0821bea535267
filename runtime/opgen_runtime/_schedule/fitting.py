"""From a schedule to its kernel: how each operand is addressed."""

from .._devices import Target
from .._problems import Formula, traits_of
from .folded_columns import is_packed, slab_phase
from .geometry import Geometry
from .kernel import (
    NARROW_REACH,
    Access,
    Kernel,
    Lanes,
    Mode,
    Schedule,
    can_be_staged,
    have_equal_strides,
    is_adjacent,
    is_flat,
    is_periodic,
    is_same_in_planes,
    is_uniform,
    operand_blocks,
    phase,
)

# A map with more operands is short of registers for their strides.
_FEW_OPERANDS = 10


def _inverting(kernel: Kernel, target: Target) -> Kernel:
    """That takes a GPU a tenth of a division's instructions. To find a thread's column, it takes too many registers."""
    pays = target.is_gpu and (kernel.swept_rank > 1 or not kernel.schedule.column)
    return kernel._replace(inverts=pays and not kernel.wide and traits_of(kernel.formula).kind == "nest")


def _following(formula: Formula, geometry: Geometry, accesses: tuple[Access, ...]) -> tuple[Access, ...]:
    """The taps of a window lie at fixed distances from each other, so one address serves them all."""
    kinds = [(slot.role, slot.binding, access) for slot, access in zip(formula.slots, accesses)]

    def leader(n: int) -> int | None:
        is_plain = formula.slots[n].role != "output" and not accesses[n].blocks and not accesses[n].bytewise
        alike = (it for it in range(n * is_plain) if kinds[it] == kinds[n] and have_equal_strides(geometry, it, n))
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
    elif schedule.folded:
        vectors = [n for n in stored if roles[n] != "result" and is_packed(geometry, n)]
        phases = [slab_phase(geometry, n, schedule.width) for n in vectors]
        unfit = [n for n, it in zip(vectors, phases) if it != phases[0]]
    elif schedule.ragged:
        unfit = [n for n in stored if phase(geometry, n, schedule) != phase(geometry, stored[0], schedule)]
    else:
        unfit = [n for n in stored if target.is_gpu and not schedule.interleaved and any(phase(geometry, n, schedule))]

    def access(n: int) -> Access:
        uniform = roles[n] == "result" or (geometry.length > 1 and is_uniform(geometry, n))
        if n in vectors and n not in unfit:
            lanes: Lanes = "vector"
        elif schedule.folded:
            lanes = "strided"
        elif schedule.flat:
            is_on_stack = not target.is_gpu and is_periodic(formula, geometry, n)
            lanes = "same" if uniform else "periodic" if is_on_stack else "strided"
        else:
            lanes = "strided" if inner.strides[n] or inner.jumps[n] else "same"
        if target.is_gpu and schedule.width == 1 and schedule.mode != "staged":
            lanes = "strided"  # Knowing the stride buys a scalar GPU kernel nothing.
        repeats = target.is_gpu and schedule.windows and is_same_in_planes(geometry, n)
        return Access(lanes, uniform, geometry.bytewise[n], operand_blocks(geometry, n), repeats=repeats)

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
