"""Running one MIOpenDriver command, with its data, its metric and its messages."""

import functools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgen_runtime._arrays import View, dtype_name
from opgen_runtime._devices import Device
from opgen_runtime._errors import DeviceError
from opgen_runtime._graph import Expected
from opgen_runtime._launch import Caller
from opgen_runtime._ops import Case
from opgen_runtime._verify import Outcome, check_case

from . import calls
from .miopen_flags import Command
from .trial import lacks_memory

_TITLES = {"softmax": "Softmax", "softmarginloss": "SoftMarginLoss", "reduceextreme": "ReduceExtreme"}
_LIMITS = {
    "softmax": {"f32": 1e-3, "f16": 5e-2, "bf16": 5e-2},
    "softmarginloss": {"f32": 10 * 2**-23, "f16": 10 * 2**-10, "bf16": 10 * 2**-7},
    "reduceextreme": {"f32": 1.5e-6, "f16": 8.2e-3, "bf16": 6.56e-2},
}


def _data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    if name == "dy":
        return np.ones(view.shape, view.dtype)
    numbers = random.uniform(-1, 1, view.shape) if name == "x" else random.choice([-1.0, 1.0], view.shape)
    return numbers.astype(view.dtype)


def _softmax_data(
    case: Case, name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator
) -> np.ndarray:
    if name == "y":
        return case.definition.data(name, view, arguments, random)
    return (random.random(view.shape) - 0.5 * (name == "dy")).astype(view.dtype)


def rms_range(got: np.ndarray, wanted: np.ndarray) -> float:
    """MIOpen's metric: the root mean square of the differences, over the largest magnitude."""
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    largest = max(abs(got).max(), abs(wanted).max(), np.finfo(np.float64).tiny)
    return float(np.sqrt(np.mean(np.square(got - wanted))) / largest)


class _Metric:
    """The worst error of any part of the values, and of the indices."""

    def __init__(self) -> None:
        self.errors: dict[str, float] = {}
        self._lock = threading.Lock()

    def __call__(self, output: int, got: np.ndarray, expected: Expected) -> None:
        kind, error = "indices" if got.dtype.kind == "i" else "values", rms_range(got, expected.value)
        with self._lock:
            self.errors[kind] = float(np.maximum(error, self.errors.get(kind, 0)))


def _verify(caller: Caller, operator: str, label: str, cases: Sequence[Case], device: Device) -> bool:
    metric, limit = _Metric(), _LIMITS[operator][dtype_name(cases[0].first.dtype)]
    outcome = Outcome("passed")
    for case in cases:
        data = functools.partial(_softmax_data, case) if operator == "softmax" else _data
        outcome = outcome.worse(check_case(caller, case, device.name, data=data, judge=metric, periodic=True))
    error = metric.errors.get("values", metric.errors.get("indices", 0))
    if not error < limit:
        print(f"{label} FAILED: {error:g} > {limit:g}")
    if outcome.status != "passed":
        print(f"{label} FAILED: {outcome.message}")
    if not error < limit or outcome.status != "passed":
        return False
    if operator == "softmax":
        print(f"{label} Verifies on CPU and GPU (err={error:f})")
    elif operator == "softmarginloss":
        print(f"{label} Verifies OK on CPU reference ({error:g} < {limit:g})")
    else:
        print(f"{label} Verifies on CPU ({error:g} < {limit:g})\n{label} Indice Verifies on CPU and GPU")
    return True


def _timings(caller: Caller, command: Command, label: str, cases: Sequence[Case], device: Device) -> Iterator[str]:
    """The first of the runs warms up. The others are queued back to back, or waited for one by one."""
    steps, runs = [calls.bound_call(caller, it, device, lambda dtype: 1) for it in cases], max(1, command.runs - 1)

    def call() -> None:
        for step in steps:
            step()

    call()
    device.synchronize()
    start = time.perf_counter()
    for _ in range(runs):
        call()
    device.synchronize()
    queued = 1000 * (time.perf_counter() - start) / runs
    if command.time and command.wall:
        yield f"Wall-clock Time {label} Elapsed: {calls.time_calls(call, device, runs).mean:g} ms"
    if command.time:
        yield f"GPU Kernel Time {label} Elapsed: {queued:g} ms"


def run_command(caller: Caller, command: Command, device: Device) -> bool:
    """Whether every check passed."""
    passed = True
    for direction, cases in command.cases.items():
        label = f"{direction} {_TITLES[command.operator]}"
        if any(lacks_memory(case, case.planned()[0], device.is_gpu, command.verify) for case in cases):
            raise DeviceError(f"{label} needs more memory than this machine has")
        if command.time or not command.verify:
            for line in _timings(caller, command, label, cases, device):
                print(line)
        if command.verify:
            passed &= _verify(caller, command.operator, label, cases, device)
    return passed
