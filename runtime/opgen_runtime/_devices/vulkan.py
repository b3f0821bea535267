"""A Vulkan device: the targets that its features allow, and the limits that nobody else enforces."""

import struct

from .._errors import DeviceError, Unimplemented
from . import hal
from .gpu import Allocation
from .queue_gpu import QueueGpu
from .recording import Module
from .spirv import preserving_subnormals
from .targets import PORTABLE_VULKAN, Target, parse_target
from .vulkan_limits import Limits, read_limits

_FEATURES = ("storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderInt8", "shaderInt16", "shaderFloat16")
# Only some kernels need these. Each is announced in SPIR-V by an OpCapability with its number.
_CAPABILITIES = {"shaderFloat64": struct.pack("<2I", 0x20011, 10), "shaderInt64": struct.pack("<2I", 0x20011, 11)}
# These vendors have a target of their own, which is tried first.
_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x10005": "llvmpipe"}
_SHUFFLE, _COMPUTE_STAGE = 0x10, 0x20
_WORKGROUP_BYTES = 32 * 1024
# A buffer is bound whole, and its size may have been rounded up to a multiple of this.
_LARGEST_ROUNDING = 2 << 20
_INDEXED_BYTES = 2**32 - 1


def _pairs(line: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in line.split() if "=" in word)


def vulkan_targets(facts: dict[str, str], limits: Limits) -> tuple[Target, ...]:
    """The targets that a device runs, best first. `facts` is IREE's report on it."""
    features = limits.features | {name for name, it in _pairs(facts.get("features", "")).items() if it == "yes"}
    subgroup = _pairs(facts.get("subgroup", ""))
    if missing := [name for name in _FEATURES if name not in features]:
        raise DeviceError(f"the device lacks {', '.join(missing)}")
    if not int(subgroup.get("operations", "0"), 0) & _SHUFFLE:
        raise DeviceError("the device lacks subgroup shuffles")
    if limits.workgroup_bytes < _WORKGROUP_BYTES:
        raise DeviceError(f"its workgroups have {limits.workgroup_bytes} bytes, and opgen needs {_WORKGROUP_BYTES}")
    smallest = largest = int(subgroup["size"])
    if "subgroupSizeControl" in features and int(subgroup.get("requiredSubgroupSizeStages", "0"), 0) & _COMPUTE_STAGE:
        smallest, largest = int(subgroup["minSubgroupSize"]), int(subgroup["maxSubgroupSize"])
    chips = filter(None, (_VENDORS.get(facts.get("vendor_id", "")), *PORTABLE_VULKAN))
    targets = (parse_target(f"vulkan:{chip}") for chip in chips)
    fitting = [it for it in targets if smallest <= it.lanes <= largest and it.max_threads <= limits.workgroup_threads]
    if not fitting:
        raise DeviceError(
            f"no target fits its subgroups of {smallest} to {largest} threads "
            f"and workgroups of up to {limits.workgroup_threads}"
        )
    lacks_matrices = "cooperativeMatrix" not in features
    return tuple(it._replace(matrices_fit=not (it.is_nvidia and lacks_matrices)) for it in fitting)


class VulkanGpu(QueueGpu):
    def __init__(self, name: str, driver: hal.Driver, number: int) -> None:
        facts = driver.facts(number)
        model = facts.get("name") or driver.device_names()[number]
        self._limits = read_limits(model)
        version = " ".join(filter(None, (facts.get("driver"), facts.get("driver_info")))) or "Vulkan"
        super().__init__(name, model, version, vulkan_targets(facts, self._limits), driver.open(number))
        # Lavapipe declares 128 MiB, but reaches all of a larger buffer.
        binding_bytes = _INDEXED_BYTES if self.targets[0].arch == "llvmpipe" else self._limits.binding_bytes
        self._max_bytes = binding_bytes - binding_bytes % _LARGEST_ROUNDING
        if self.targets[0].arch != "llvmpipe":  # That declares 2 GiB, and has all of the host's.
            self.memory_bytes = self._limits.memory_bytes

    def load(self, module: bytes, parallel: bool) -> Module:
        for feature, instruction in _CAPABILITIES.items():
            if feature not in self._limits.features and instruction in module:
                raise Unimplemented(f"the call computes in 64 bits, and {self.name} lacks {feature}")
        return super().load(preserving_subnormals(module, sorted(self._limits.subnormal_widths)), parallel)

    def allocate(self, nbytes: int) -> Allocation:
        if nbytes > self._max_bytes:
            raise Unimplemented(f"{self.name} binds arrays of up to {self._max_bytes:,} bytes, not of {nbytes:,}")
        return super().allocate(nbytes)
