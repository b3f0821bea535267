"""Finding and opening devices."""

import atexit
import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._arrays import never_free
from .._errors import DeviceError, InvalidArgument, OpgenError, suggestion
from .._fork import no_fork
from . import hal
from .base import Device, Launcher
from .cpu import Cpu
from .targets import KINDS

DEVICE_NAMES = (*KINDS, "gpu")
_GPU_KINDS = ("cuda", "rocm", "vulkan")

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


def _gpus() -> Any:
    with no_fork:
        from . import gpus
    return gpus


def _driver(kind: str) -> hal.Driver:
    if kind in _lost_to_fork:
        raise DeviceError(f"{kind} was in use before this process was forked; start workers with 'spawn'")
    if kind not in _drivers:
        _drivers[kind] = _gpus().open_driver(kind)
    return _drivers[kind]


def _open_gpu(kind: str, number: int) -> Device:
    return _gpus().open_gpu(kind, number, _driver(kind))


def stream_launcher_for(gpu: Device, stream: Callable[[], int], allocate: Callable[[int], tuple[int, Any]]) -> Launcher:
    return _gpus().StreamLauncher(gpu, stream, allocate)


def kernels_in(module: bytes, dispatches: int) -> list[Any]:
    """The `Export` of each dispatch of a module for any target."""
    with no_fork:
        from .executables import read_exports
    return read_exports(module, dispatches)


def _any_gpu(number: int) -> Device:
    """One of the usable GPUs of the first kind that has any. A software device comes last."""
    for kind in _GPU_KINDS:
        if usable := [get_device(it.name) for it in _listings(kind) if not it.problem]:
            if number >= len(usable):
                raise DeviceError(f"this machine has {len(usable)} usable {kind} device{'s' * (len(usable) != 1)}")
            return sorted(usable, key=lambda it: it.targets[0].arch == "llvmpipe")[number]
    raise DeviceError("no CUDA, ROCm or Vulkan device is usable; `python -m opgen_runtime devices` says why")


def canonical_name(name: object) -> str:
    """`cpu`, or a kind of GPU with its number. `gpu` stays, since only opening devices shows what it means."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", str(name).strip().lower())
    if not match or match[1] not in DEVICE_NAMES:
        hint = suggestion(name, DEVICE_NAMES) if match else "write a kind and maybe a number, as in cuda:1"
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
                device = _open.get(canonical) or (
                    _any_gpu(int(number)) if kind == "gpu" else _open_gpu(kind, int(number))
                )
            except (DeviceError, InvalidArgument) as error:
                raise DeviceError(f"{canonical} is not available: {error}") from None
        _open[canonical] = _open[str(name)] = device
        return device


def _listings(kind: str) -> Iterator[Listing]:
    count = 1
    with _lock, contextlib.suppress(DeviceError):
        count = 1 if kind == "cpu" else max(1, len(_driver(kind).device_names()))
    for number in range(count):
        try:
            device = get_device(f"{kind}:{number}")
            yield Listing(device.name, device.model, device.driver, str(device.targets[0]))
        except OpgenError as error:
            yield Listing(f"{kind}:{number}", problem=str(error).partition(": ")[2] or str(error))


def list_devices() -> list[Listing]:
    return [listing for kind in KINDS for listing in _listings(kind)]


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
