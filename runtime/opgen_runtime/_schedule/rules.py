"""The kernel and the launch that a problem gets by default. One table has the rules for each kind of kernel."""

from collections.abc import Callable
from typing import NamedTuple

from .._devices import Target
from .._errors import Unimplemented
from .._problems import Formula, KernelKind, traits_of
from . import attention_rules, top_k_rules
from .accumulating import accumulating_schedule, as_needed, for_each_thread, why_not_accumulated
from .bounded_sums import bounded_spread
from .cpu_rules import cpu_schedule, cpu_spread
from .crossed_columns import crossed_columns_kernel, crossed_columns_spread, why_columns_not_crossed
from .crossing import crossed_kernel, tile_spread, why_not_crossed
from .fitting import kernel_for, strided_kernel
from .folded_columns import folded_spread
from .geometry import Geometry
from .gpu_rules import gpu_schedule
from .gpu_spread import gpu_spread
from .kernel import NARROW_REACH, Kernel, Schedule
from .product_rules import general_tiled_kernel, is_worth_tiles, tiled_kernels, tiled_spread, why_tiles_invalid
from .scan_rules import scan_schedule, scan_spread
from .traffic import Spread, streams_of
from .tuples import in_tuples, tuples_kernel, why_not_in_tuples
from .validity import why_loops_invalid


class _Rules(NamedTuple):
    """The first two choose, and the others add what is special about the kind to what holds for all.

    `adapted` changes the kernel that suits a schedule, and `generalised` the one for any strides.
    """

    schedule: Callable[[Formula, Geometry, Target], Schedule]
    spread: Callable[[Kernel, Geometry, Target], Spread]
    adapted: Callable[[Kernel, Geometry], Kernel] = lambda kernel, geometry: kernel
    generalised: Callable[[Kernel], Kernel] = lambda kernel: kernel
    why_invalid: Callable[[Kernel, Geometry, Target], str | None] = lambda kernel, geometry, target: None
    check_reach: Callable[[Geometry, Target], None] = lambda geometry, target: None


def _nest_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    if formula.accumulates:
        return accumulating_schedule(formula, geometry, target)
    return (gpu_schedule if target.is_gpu else cpu_schedule)(formula, geometry, target)


def _nest_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    if kernel.formula.accumulates and not target.is_gpu:
        return for_each_thread(cpu_spread(kernel, geometry))
    return gpu_spread(kernel, geometry, target) if target.is_gpu else cpu_spread(kernel, geometry)


_RULES: dict[KernelKind, _Rules] = {
    "nest": _Rules(_nest_schedule, _nest_spread, why_invalid=lambda kernel, *call: why_not_accumulated(kernel)),
    "scan": _Rules(scan_schedule, scan_spread),
    "top_k": _Rules(
        top_k_rules.top_k_schedule,
        top_k_rules.top_k_spread,
        top_k_rules.with_any_outputs,
        top_k_rules.for_any_k,
        top_k_rules.why_unranked,
        top_k_rules.check_turns,
    ),
    "attention": _Rules(
        lambda *call: attention_rules.attention_kernel(*call).schedule,
        attention_rules.attention_spread,
        check_reach=attention_rules.check_keys,
    ),
}


def _rules(formula: Formula) -> _Rules:
    return _RULES[traits_of(formula).kind]


def check_reach(formula: Formula, geometry: Geometry, target: Target) -> None:
    """Vulkan binds at most 4 GiB at once, and IREE indexes that with 32 bits."""
    if (
        target.kind == "vulkan"
        and any(it.binding is not None and it.role != "result" for it in formula.slots)
        and geometry.reach > NARROW_REACH
    ):
        raise Unimplemented(f"Vulkan reaches {NARROW_REACH:,} elements of an array, not {geometry.reach:,}")
    _rules(formula).check_reach(geometry, target)


def why_invalid(kernel: Kernel, geometry: Geometry, target: Target) -> str | None:
    """Why the kernel would be wrong for this geometry, or None if it is right."""
    if kernel.tiling:
        return why_tiles_invalid(kernel, kernel.tiling, geometry, target)
    if kernel.tuples:
        return why_not_in_tuples(kernel, kernel.tuples, geometry, target)
    if kernel.crossing:
        why_not = why_columns_not_crossed if kernel.formula.reduces else why_not_crossed
        return why_not(kernel, kernel.crossing, geometry, target)
    if kernel.head_size:
        return attention_rules.why_not_attended(kernel, geometry, target)
    geometry = as_needed(kernel.formula, geometry, target)
    return why_loops_invalid(kernel, geometry, target) or _rules(kernel.formula).why_invalid(kernel, geometry, target)


def default_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    return _rules(formula).schedule(formula, geometry, target)


def _rearranging_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel | None:
    """One that moves elements between lanes. Tuples cost least, unless they leave another large operand strided."""
    tuples = tuples_kernel(formula, geometry, target)
    if tuples and all(tuples.accesses[n].lanes != "strided" for n in streams_of(formula, geometry)):
        return tuples
    return (crossed_columns_kernel if formula.reduces else crossed_kernel)(formula, geometry, target) or tuples


def default_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    if traits_of(formula).kind == "attention":
        return attention_rules.attention_kernel(formula, geometry, target)
    if is_worth_tiles(formula, geometry, target):
        return next(tiled_kernels(formula, geometry, target))
    if rearranging := _rearranging_kernel(formula, geometry, target):
        return rearranging
    geometry = as_needed(formula, geometry, target)
    kernel = kernel_for(formula, geometry, default_schedule(formula, geometry, target), target)
    return _rules(formula).adapted(kernel, geometry)


def rival_kernels(formula: Formula, geometry: Geometry, target: Target) -> list[Kernel]:
    """Those that are worth timing where no schedule can be varied by itself, the default first."""
    if traits_of(formula).kind == "attention":
        return [*attention_rules.attention_kernels(formula, geometry, target)]
    tiled = tiled_kernels(formula, geometry, target) if formula.multiplies and target.is_gpu else ()
    fitting = (it for it in tiled if not why_invalid(it, geometry, target))
    return [*dict.fromkeys([default_kernel(formula, geometry, target), *fitting])]


def general_kernel(formula: Formula, geometry: Geometry, target: Target, rank: int) -> Kernel:
    """A kernel for any extents, strides and offsets of up to `rank` axes, with the geometry's blocks."""
    if traits_of(formula).kind == "attention":
        return attention_rules.general_attention_kernel(formula, geometry, target)
    tiled = general_tiled_kernel(formula, geometry, target, rank)
    return tiled or _rules(formula).generalised(strided_kernel(formula, geometry, target, rank))


def default_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    if kernel.tiling:
        return tiled_spread(kernel, kernel.tiling, geometry, target)
    if kernel.crossing and kernel.formula.reduces:
        return crossed_columns_spread(kernel, kernel.crossing, geometry, target)
    if kernel.crossing:
        return tile_spread(kernel, kernel.crossing, geometry)
    if kernel.schedule.bounded:
        return bounded_spread(kernel, geometry)
    if kernel.schedule.folded:
        return folded_spread(kernel, geometry)
    return _rules(kernel.formula).spread(kernel, in_tuples(geometry, kernel.tuples), target)
