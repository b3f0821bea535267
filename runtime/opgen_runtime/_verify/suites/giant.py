"""Each family on more than 2^32 elements. The data is periodic, and is made and folded on the device."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._arrays import View, dense, host_bytes
from ..._devices import Device, get_device
from ..._errors import DeviceError, Unimplemented
from ..._ops import Case, Operators, parse_shape
from ..._resources import host_memory
from ..._schedule import check_reach, geometry_of
from ..._tensors import Tensor
from ..check import Outcome, poison
from ..compare import Verdict, compare, reshaped
from ..periodic import Period, is_summed, period_case, period_reference
from ..runner import Check

ELEMENTS = 2**32
# A prime, so that an index that wraps at a power of two meets other data.
PERIOD = 31
COPY_BYTES = 2**30
HOST_SHARE = 0.5

# Each shape lacks its first extent, along which the data repeats.
ENTRIES: list[dict[str, Any]] = [
    {"op": "softmax", "shape": "4096", "dtype": "bf16"},
    {"op": "log_softmax", "shape": "21x201", "dtype": "f16", "axis": 1},
    {"op": "softmax_backward", "shape": "4099", "dtype": "bf16"},
    {"op": "prelu", "shape": "24x171", "dtype": "s8"},
    {"op": "prelu_backward", "shape": "24x171", "dtype": "bf16", "weights": {"dtype": "f32"}},
    {"op": "soft_margin_loss", "shape": "4099", "dtype": "f16", "reduction": "none"},
    {"op": "soft_margin_loss", "shape": "4099", "dtype": "bf16", "reduction": "mean"},
    {"op": "soft_margin_loss_backward", "shape": "4099", "dtype": "bf16", "reduction": "sum", "dy": 1.5},
    {"op": "argmax", "shape": "4099", "dtype": "s8"},
    {"op": "min", "shape": "57x73", "dtype": "s8", "axis": 1, "index_dtype": "s32"},
    {"op": "transform", "shape": "4099", "dtype": "s8", "function": "x0 * x1 + 5"},
]


@contextlib.contextmanager
def _room(device: Device, case: Case) -> Iterator[None]:
    """A block that allocates the arrays of a case, which is unsupported if the device cannot hold them."""
    plan = case.planned()[0]
    for problem in plan.problems:
        check_reach(problem.formula, geometry_of(problem), device.targets[0])
    nbytes = sum(view.nbytes for view in (*case.views, *plan.outputs))
    if not device.is_gpu and nbytes > HOST_SHARE * host_memory():
        raise Unimplemented(f"it needs {nbytes / 1e9:.1f} GB, more than half of this machine's memory")
    try:
        yield
    except (DeviceError, MemoryError) as error:
        raise Unimplemented(f"it needs {nbytes / 1e9:.1f} GB on the device: {error}") from None


def _empty(view: View, device: Device) -> Tensor:
    return Tensor(view, device.allocate(view.nbytes), device.name)


def _write(tensor: Tensor, at: int, values: np.ndarray) -> None:
    device, data = get_device(tensor.device), host_bytes(np.ascontiguousarray(values))
    device.copy(device.upload(data), 0, tensor._memory, at, data.size)


def _repeat(tensor: Tensor, values: np.ndarray) -> None:
    """Fill a row-major tensor with copies of the values, doubling what is there."""
    _write(tensor, 0, values)
    done, total = values.nbytes, tensor._view.nbytes
    while done < total:
        count = min(done, total - done, COPY_BYTES // values.nbytes * values.nbytes)
        get_device(tensor.device).copy(tensor._memory, 0, tensor._memory, done, count)
        done += count


def _by_period(view: View) -> View:
    return dense((view.shape[0] // PERIOD, view.size // view.shape[0] * PERIOD), view.dtype)


def _witnesses(operators: Operators, output: Tensor) -> Iterator[np.ndarray]:
    """Periods that are right only if all are: the least and the greatest value of each element."""
    periods = Tensor(_by_period(output._view), output._memory, output.device)
    yield operators.min(periods, 0)[0].numpy()
    yield operators.max(periods, 0)[0].numpy()
    # These do not rest on a kernel. The first two lie across element 2^31 and element 2^32.
    count, size = periods.shape
    yield from (periods[min(at, count - 1)].numpy() for at in (2**31 // size, 2**32 // size, count))


def _run(case: Case, operators: Operators, device_name: str, seed: int) -> Outcome:
    device, random, plan = get_device(device_name), np.random.default_rng(seed), case.planned()[0]
    shape = plan.problems[0].shape
    period = Period(shape, (0,), tuple(range(len(shape))), PERIOD)
    with _room(device, case):
        inputs = [_empty(view, device) for view in case.views]
        outputs = tuple(_empty(view, device) for view in plan.outputs)
    small, unfilled, unbound = period_case(case, period), iter(inputs), iter(inputs)
    arguments = case.with_arrays(lambda name, view: next(unbound))

    def make_input(name: str, view: View) -> np.ndarray:
        values = case.definition.data(name, view, small.arguments, random)
        _repeat(next(unfilled), values)
        return values

    with np.errstate(all="ignore"):
        expected = period_reference(case, plan, period, small.with_arrays(make_input))
        for output, wanted in zip(outputs, expected):
            _repeat(output, poison(wanted, output.dtype))
    case.bound(operators, arguments | {"out": outputs if len(outputs) > 1 else outputs[0]})()
    verdict = Verdict()
    for output, wanted in zip(outputs, expected):
        whole = output is outputs[-1] and is_summed(case, plan.problems[0])
        for values in [output.numpy()] if whole else _witnesses(operators, output):
            verdict = verdict.worse(compare(values, reshaped(wanted, values.shape)))
    return Outcome.of(verdict)


def periodic_check(entry: Mapping[str, Any], elements: int = ELEMENTS) -> Check:
    row = parse_shape(entry["shape"])
    rows = (elements // (PERIOD * math.prod(row)) + 2) * PERIOD
    case = Case.from_entry({**entry, "shape": (rows, *row)})
    plan = case.planned()[0]
    repeating = plan.outputs[:-1] if is_summed(case, plan.problems[0]) else plan.outputs
    folds = (Case(op, {"x": _by_period(view), "axis": 0}) for view in repeating for op in ("min", "max"))
    return Check(case.flags(), (case, *folds), functools.partial(_run, case), host_memory())


def last_index_check(length: int) -> Check:
    """Zeros with a 1 at the end."""
    case = Case.from_entry({"op": "argmax", "shape": [length], "dtype": "s8"})

    def run(operators: Operators, device_name: str, seed: int) -> Outcome:
        device = get_device(device_name)
        with _room(device, case):
            x = _empty(case.first, device)
        _repeat(x, np.zeros(min(length, 2**20), np.int8))
        _write(x, length - 1, np.ones(1, np.int8))
        index = int(operators.argmax(x).numpy())
        return Outcome.of(Verdict(), None if index == length - 1 else f"got {index}, expected {length - 1}")

    return Check(case.flags(), (case,), run, host_memory())


def checks(kind: str) -> Iterator[Check]:
    yield from map(last_index_check, (2**31 + 9, 2**32 + 9))
    yield from map(periodic_check, ENTRIES)
