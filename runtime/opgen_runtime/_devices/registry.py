"""Finding and opening devices."""

import atexit
import contextlib
import os
import re
import threading
from typing import NamedTuple

from .._arrays import never_free
from .._errors import DeviceError, InvalidArgument, OpgenError, suggestion
from . import hal, streams
from .base import Device
from .cpu import Cpu
from .gpu import Gpu
from .targets import KINDS, Target, cuda_targets, parse_target

_DRIVERS = {"cuda": "cuda", "rocm": "hip", "vulkan": "vulkan"}
_VULKAN_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x10005": "llvmpipe"}
_VULKAN_FEATURES = ("storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderInt8", "shaderFloat16")

_lock = threading.RLock()
_open: dict[str, Device] = {}
_drivers: dict[str, hal.Driver] = {}
_lost_to_fork: set[str] = set()


class Listing(NamedTuple):
    """One line of `opgen devices`. `problem` says why it cannot be used."""

    name: str
    model: str = ""
    driver: str = ""
    target: str = ""
    problem: str = ""


def _driver(kind: str) -> hal.Driver:
    if kind in _lost_to_fork:
        raise DeviceError(f"{kind} was in use before this process was forked; start workers with 'spawn'")
    if kind not in _drivers:
        _drivers[kind] = hal.Driver(_DRIVERS[kind])
    return _drivers[kind]


def _vulkan_target(facts: dict[str, str]) -> Target:
    if facts["vendor_id"] not in _VULKAN_VENDORS:
        raise DeviceError(f"there is no Vulkan target for the vendor {facts['vendor_id']}")
    target = parse_target(f"vulkan:{_VULKAN_VENDORS[facts['vendor_id']]}")
    if missing := [name for name in _VULKAN_FEATURES if f"{name}=yes" not in facts["features"]]:
        raise DeviceError(f"the device lacks {', '.join(missing)}")
    subgroup = dict(fact.split("=") for fact in facts["subgroup"].split())
    smallest, largest = int(subgroup["minSubgroupSize"]), int(subgroup["maxSubgroupSize"])
    if not smallest <= target.lanes <= largest:
        raise DeviceError(f"{target} needs subgroups of {target.lanes}, and it has {smallest} to {largest}")
    return target


def _open_gpu(kind: str, number: int) -> Gpu:
    driver = _driver(kind)
    models = driver.device_names()
    if number >= len(models):
        raise DeviceError(f"this machine has {len(models)} {kind} device{'s' * (len(models) != 1)}")
    name, facts = f"{kind}:{number}", driver.facts(number)
    if kind == "cuda":
        capability = facts["gpu-compute-capability"]
        if not (targets := cuda_targets(int(capability.replace(".", "")))):
            raise DeviceError(f"its compute capability is {capability}, and opgen needs 8.0")
        version, cuda = f"CUDA {facts['driver-max-cuda-version']}", streams.Cuda(number)
        with cuda.current():
            return Gpu(name, models[number], version, targets, driver.open(number), cuda)
    if kind == "rocm":
        target = parse_target(f"rocm:{facts['gpu-arch-name'].partition(':')[0]}")
        return Gpu(name, models[number], "HIP", (target,), driver.open(number), streams.Hip(number))
    version = f"{facts['driver']} {facts['driver_info']}"
    return Gpu(name, facts["name"], version, (_vulkan_target(facts),), driver.open(number))


def canonical_name(name: object) -> str:
    """`cpu`, or a kind of GPU with its number."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", str(name).strip().lower())
    if not match or match[1] not in KINDS:
        hint = suggestion(name, KINDS) if match else "write a kind and maybe a number, as in cuda:1"
        raise InvalidArgument(f"unknown device {name!r}; {hint}")
    kind, number = match[1], int(match[2] or 0)
    if kind == "cpu" and number:
        raise DeviceError(f"{name} is not available: there is one CPU device")
    return kind if kind == "cpu" else f"{kind}:{number}"


def get_device(name: str) -> Device:
    if isinstance(name, str) and (device := _open.get(name)):
        return device
    canonical = canonical_name(name)
    with _lock:
        if canonical == "cpu":
            device = _open.get(canonical) or Cpu()
        else:
            kind, number = canonical.split(":")
            try:
                device = _open.get(canonical) or _open_gpu(kind, int(number))
            except (DeviceError, InvalidArgument) as error:
                raise DeviceError(f"{canonical} is not available: {error}") from None
        _open[canonical] = _open[str(name)] = device
        return device


def list_devices() -> list[Listing]:
    listings = []
    for kind in KINDS:
        count = 1
        with _lock, contextlib.suppress(DeviceError):
            count = 1 if kind == "cpu" else max(1, len(_driver(kind).device_names()))
        for number in range(count):
            try:
                device = get_device(f"{kind}:{number}")
                listings.append(Listing(device.name, device.model, device.driver, str(device.targets[0])))
            except OpgenError as error:
                listings.append(Listing(f"{kind}:{number}", problem=str(error).partition(": ")[2] or str(error)))
    return listings


def _forget_devices() -> None:
    """A forked child has none of IREE's threads: using or even freeing its parent's devices would hang."""
    global _lock
    _lock = threading.RLock()
    _lost_to_fork.update(_drivers)
    never_free((dict(_open), dict(_drivers)))
    _open.clear()
    _drivers.clear()


@atexit.register
def _finish_work() -> None:
    for device in set(_open.values()):
        with contextlib.suppress(DeviceError):
            device.synchronize()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
