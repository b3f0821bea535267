"""Timing a case by the wall clock, beside a copy of as many bytes on the same device."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays import View, dense
from .._devices import Device, Memory, get_device
from .._errors import BadValue, KernelNotFound
from .._launch import Caller
from .._ops import Case, reorder
from .._problems import Plan
from .._tensors import Tensor

SECTOR_BYTES = 32
# Timing data repeats with this period, a prime, so that it is quick to make.
_PERIOD = 65_521


class Timing(NamedTuple):
    """Seconds a call, and seconds for a plain copy that moves `nbytes` in all."""

    seconds: float
    copy_seconds: float
    nbytes: int

    def line(self) -> str:
        speed, share = self.nbytes / self.seconds / 1e9, self.copy_seconds / self.seconds
        return f"{self.seconds * 1e6:10.1f} us {speed:8.1f} GB/s {share:5.2f} of copy speed"


def touched_bytes(view: View) -> int:
    """The least that moves to read or write a view: with gaps, whole sectors."""
    plain = view.unblocked()
    run, runs = view.dtype.itemsize, 1
    for stride, extent in sorted((abs(step), extent) for step, extent in zip(plain.strides, plain.shape) if step):
        if runs == 1 and stride - run < SECTOR_BYTES:
            run += (extent - 1) * stride
        else:
            runs *= extent
    return run if runs == 1 else runs * math.ceil(run / SECTOR_BYTES) * SECTOR_BYTES


def floor_bytes(case: Case, plan: Plan) -> int:
    """Each input and each output once."""
    views = list(plan.outputs)
    case._replace(arguments={**case.arguments, "out": None}).with_arrays(lambda name, view: views.append(view))
    return sum(touched_bytes(view) for view in views if view.size)


def repeated(period: bytes, nbytes: int, device: Device) -> Memory:
    """Memory filled by copies on the device, each as long as all before it."""
    memory, done = device.allocate(nbytes), min(nbytes, len(period))
    if done:
        device.copy(device.upload(np.frombuffer(period, np.uint8)), 0, memory, 0, done)
    while done < nbytes:
        device.copy(memory, 0, memory, done, min(done, nbytes - done))
        done *= 2
    return memory


def timing_arguments(case: Case, device: Device) -> dict[str, Any]:
    """The case's arguments as tensors of ordinary random numbers. Indices and labels are in range."""
    random, checks = np.random.default_rng(0), case.planned()[0].checks

    def make(name: str, view: View) -> Tensor:
        if checks and view.dtype.kind in "iu":
            period = case.definition.data(name, dense((_PERIOD,), view.dtype), case.arguments, random)
        else:
            period = random.standard_normal(_PERIOD)
            period = period if view.dtype.kind in "fV" else (period * 20).astype(np.int64)
        return Tensor(view, repeated(period.astype(view.dtype).tobytes(), view.bounds()[1], device), device.name)

    return case.with_arrays(make)


def seconds_per_call(call: Callable[[], object], device: Device, budget: float = 0.2) -> float:
    """The median over a few batches of calls made back to back."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            try:  # noqa: SIM105
                call()
            except BadValue:  # Made-up data may be out of range, and the kernels have run to their end all the same.
                pass
        device.synchronize()
        return (time.perf_counter() - start) / count

    batch(2)
    count = max(1, min(1000, int(budget / 5 / batch(3))))
    return float(np.median([batch(count) for _ in range(5)]))


def copy_seconds_for(caller: Caller | None, nbytes: int, device: Device) -> float:
    source, target = device.upload(np.ones(nbytes, np.uint8)), device.allocate(nbytes)
    seconds = seconds_per_call(lambda: device.copy(source, 0, target, 0, nbytes), device)
    if (
        caller and device.targets[0].kind == "vulkan"
    ):  # There IREE's own copy can be several times slower than a kernel.
        x, out = (Tensor(dense((nbytes // 4,), np.dtype(np.uint32)), it, device.name) for it in (source, target))
        with contextlib.suppress(KernelNotFound):
            seconds = min(seconds, seconds_per_call(lambda: reorder(caller, x, out=out), device))
    return seconds


def time_case(caller: Caller, case: Case, device_name: str) -> Timing:
    device, plan = get_device(device_name), case.planned()[0]
    arguments = timing_arguments(case, device) | {"device": device.name}
    if arguments.get("out") is None:  # The copy allocates nothing either.
        outs = tuple(Tensor(view, device.allocate(view.nbytes), device.name) for view in plan.outputs)
        arguments["out"] = outs if len(outs) > 1 else outs[0]
    call, nbytes = case.bound(caller, arguments), floor_bytes(case, plan)
    copy = copy_seconds_for(caller, max(4, nbytes // 2), device)
    return Timing(seconds_per_call(call, device), copy, nbytes)
