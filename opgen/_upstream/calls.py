"""Running a case on uniform random numbers, unchecked: once, twice for equal bits, or against the clock."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._arrays import View, dtype_name
from opgen_runtime._devices import Device
from opgen_runtime._launch import Caller
from opgen_runtime._ops import Case, SameAs
from opgen_runtime._tensors import Tensor

# The inputs repeat with this period, a prime, so that they are quick to make.
_PERIOD = 65_521
_TIMING_BOUNDS = {"bf16": 32, "s8": 32, "f16": 8, "f8_e5m2": 2, "f8_e4m3": 2, "u8": 64}


def timing_bound(dtype: str) -> float:
    return _TIMING_BOUNDS.get(dtype, 1024)


def bound_call(
    caller: Caller, case: Case, device: Device, bound: Callable[[str], float], filler: int = 0
) -> Callable[[], Any]:
    """The call on inputs within plus and minus the bound of their type, and outputs of `filler` bytes."""
    random = np.random.default_rng(0)

    def make_input(name: str, view: View) -> Tensor:
        count, high = view.bounds()[1] // view.dtype.itemsize, bound(dtype_name(view.dtype))
        period = random.uniform(0 if view.dtype.kind == "u" else -high, high, min(count, _PERIOD))
        return Tensor(view, device.upload(np.resize(period.astype(view.dtype), count).view(np.uint8)), device.name)

    asked, views = case.arguments.get("out"), case.planned()[0].outputs
    outs = tuple(
        out
        if isinstance(out, SameAs)
        else Tensor(view, device.upload(np.full(view.bounds()[1], filler, np.uint8)), device.name)
        for out, view in zip(asked if type(asked) is tuple else [asked] * len(views), views)
    )
    inputs = case._replace(arguments=case.arguments | {"out": None}).with_arrays(make_input)
    return case.bound(caller, inputs | {"out": outs if len(outs) > 1 else outs[0], "device": device.name})


def differing_bytes(caller: Caller, case: Case, device: Device) -> int:
    """Between two runs. Their outputs start unlike, so an element that is never written differs too."""

    def run(filler: int) -> list[np.ndarray]:
        results = bound_call(caller, case, device, lambda dtype: 16, filler)()
        return [it.storage().view(np.uint8) for it in (results if type(results) is tuple else [results])]

    return sum(int(np.count_nonzero(first != second)) for first, second in zip(run(0), run(0xFF)))


class Times(NamedTuple):
    """Milliseconds from a call to the end of its work."""

    least: float
    mean: float
    most: float


def time_calls(call: Callable[[], Any], device: Device, runs: int, milliseconds: float = 0) -> Times:
    """One warm-up, then calls until both the number and the time are reached."""
    call()
    device.synchronize()
    count, least, total, most = 0, math.inf, 0.0, 0.0
    while count < runs or total < milliseconds:
        start = time.perf_counter()
        call()
        device.synchronize()
        taken = 1000 * (time.perf_counter() - start)
        count, least, total, most = count + 1, min(least, taken), total + taken, max(most, taken)
    return Times(least, total / count, most)
