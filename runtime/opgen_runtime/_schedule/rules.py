"""The kernel and the launch that a problem gets by default."""

from .._devices import Target
from .._errors import Unimplemented
from .._problems import Formula, K, traits_of
from .cpu_rules import cpu_schedule, cpu_spread
from .geometry import Geometry
from .gpu_rules import gpu_schedule
from .gpu_spread import gpu_spread
from .kernel import NARROW_REACH, Kernel, Schedule, kernel_for
from .scan_rules import scan_schedule, scan_spread
from .top_k_rules import top_k_kernel, top_k_spread
from .traffic import Spread


def check_reach(formula: Formula, geometry: Geometry, target: Target) -> None:
    """Vulkan binds at most 4 GiB at once, and IREE indexes that with 32 bits."""
    if (
        target.kind == "vulkan"
        and geometry.reach > NARROW_REACH
        and any(it.binding is not None and it.role != "result" for it in formula.slots)
    ):
        raise Unimplemented(f"Vulkan reaches {NARROW_REACH:,} elements of an array, not {geometry.reach:,}")
    # Mesa's software driver silently ends long loops, and some data would make the ranking's that long.
    is_limited = target.arch == "llvmpipe" and traits_of(formula).kind == "top_k"
    if is_limited and geometry.length * geometry.offsets[K] > 2**31:
        raise Unimplemented("on Mesa's software driver, top_k takes rows whose length times k is at most 2^31")


def default_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    if traits_of(formula).kind == "scan":
        return scan_schedule(formula, geometry, target)
    return (gpu_schedule if target.is_gpu else cpu_schedule)(formula, geometry, target)


def default_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    if traits_of(formula).kind == "top_k":
        return top_k_kernel(formula, geometry, target)
    return kernel_for(formula, geometry, default_schedule(formula, geometry, target), target)


def default_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    if traits_of(kernel.formula).kind == "scan":
        return scan_spread(kernel, geometry, target)
    if traits_of(kernel.formula).kind == "top_k":
        return top_k_spread(kernel, geometry, target)
    return gpu_spread(kernel, geometry, target) if target.is_gpu else cpu_spread(kernel, geometry)
