"""Opening a GPU. A process that uses only the CPU imports none of this."""

import contextlib
import os

from .._errors import DeviceError, InvalidArgument
from . import hal, streams
from .gpu import Gpu
from .queue_gpu import QueueGpu
from .stream_gpu import StreamGpu
from .stream_launcher import StreamLauncher as StreamLauncher
from .targets import cuda_targets, for_cuda_driver, parse_target
from .vendor_libraries import cuda_library, hip_library
from .vulkan import VulkanGpu

_LAUNCHERS: dict[str, type[StreamGpu | QueueGpu]] = {"driver": StreamGpu, "iree": QueueGpu}


def open_driver(kind: str) -> hal.Driver:
    if kind == "cuda":
        cuda_library()
    elif kind == "rocm":
        hal.set_hip_library(hip_library()._name)
    with streams.keeping_hip_device() if kind == "rocm" else contextlib.nullcontext():
        return hal.Driver("hip" if kind == "rocm" else kind)


def _gpu_class() -> type[StreamGpu | QueueGpu]:
    setting = os.environ.get("OPGEN_LAUNCHER") or "driver"
    if setting not in _LAUNCHERS:
        raise InvalidArgument(f"OPGEN_LAUNCHER is {setting!r}, but must be {' or '.join(_LAUNCHERS)}")
    return _LAUNCHERS[setting]


def open_gpu(kind: str, number: int, driver: hal.Driver) -> Gpu:
    models = driver.device_names()
    if number >= len(models):
        raise DeviceError(f"this machine has {len(models)} {kind} device{'s' * (len(models) != 1)}")
    name = f"{kind}:{number}"
    if kind == "vulkan":
        return VulkanGpu(name, driver, number)
    gpu = _gpu_class()
    vendor = streams.Cuda(number) if kind == "cuda" else streams.Hip(number)
    with vendor.beside_captures():
        facts = driver.facts(number)
        if kind == "rocm":
            target = parse_target(f"rocm:{facts['gpu-arch-name'].partition(':')[0]}")
            return gpu(name, models[number], "HIP", (target,), driver.open(number), vendor)
        capability = facts["gpu-compute-capability"]
        if not (targets := cuda_targets(int(capability.replace(".", "")))):
            raise DeviceError(f"its compute capability is {capability}, and opgen needs 8.0")
        if isinstance(vendor, streams.Cuda) and targets[0].has_clusters and not vendor.fits_clusters():
            targets = tuple(it._replace(clusters_fit=False) for it in targets)
        version = facts.get("driver-max-cuda-version")
        about, targets = f"CUDA {version or 'of unknown version'}", for_cuda_driver(targets, version)
        return gpu(name, models[number], about, targets, driver.open(number), vendor)
