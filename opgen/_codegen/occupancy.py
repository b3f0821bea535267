"""How many workgroups NVIDIA's assembler must leave registers for, where it would take a few too many.

A limit that is too tight spills, so only kernels whose arithmetic is known get one.
"""

from opgen_runtime._arrays import DTYPES
from opgen_runtime._problems import traits_of
from opgen_runtime._schedule import Kernel, Schedule


def _for_lean(schedule: Schedule, inputs: int, is_16_bit: bool) -> int | None:
    if schedule.mode == "stream":
        return 2 if schedule.threads == 512 and is_16_bit and (schedule.interleaved or not schedule.column) else None
    held = schedule.unroll * schedule.width * inputs
    if 24 < held <= 32 and not schedule.solo and schedule.cluster == 1:
        return 1024 // schedule.threads
    if schedule.threads != 256 or not is_16_bit or held <= 32:
        return None
    if inputs == 1:
        return 3 if held <= 48 else None
    return 3 if held <= 64 and schedule.width >= 4 else None


def _is_stencil(kernel: Kernel) -> bool:
    """A map with one output that reads up to 20 vectors from a few arrays, as a depthwise window of 3 by 3 does."""
    formula, schedule = kernel.formula, kernel.schedule
    inputs = [it.binding for it in formula.slots if it.role == "input"]
    is_map = not formula.reduces and [it.role for it in formula.slots].count("output") == 1
    return (
        is_map and 12 < len(inputs) <= 20 and len(set(inputs)) <= 4 and (schedule.threads, schedule.unroll) == (256, 1)
    )


def groups_per_multiprocessor(kernel: Kernel) -> int | None:
    formula, schedule, traits = kernel.formula, kernel.schedule, traits_of(kernel.formula)
    if kernel.tiling or kernel.head_size or kernel.tuples or kernel.crossing:
        return None
    sizes = [DTYPES[slot.dtype].itemsize for slot in formula.slots if slot.role == "input"]
    is_known = not traits.is_double and max(sizes, default=8) <= 4
    if traits.stores_as_it_sums and is_known and len(sizes) <= 3 and schedule.column:
        return 3 if (schedule.threads, schedule.unroll, schedule.width) == (256, 2, 8) else None
    if schedule.mode not in ("resident", "stream") or schedule.threads not in (256, 512) or schedule.width == 1:
        return None
    if _is_stencil(kernel) and is_known:  # Its strides would otherwise take as many registers as its loads.
        return 2
    if formula.tallies:
        is_small = schedule.mode == "resident" and schedule.unroll * schedule.width <= 16
        return 2 if is_small and schedule.threads == 256 else None
    return _for_lean(schedule, len(sizes), max(sizes) == 2) if traits.is_lean and is_known else None
