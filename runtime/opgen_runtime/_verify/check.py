"""Running one case and judging it."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import numpy as np

from .._arrays import View, is_float
from .._devices import get_device
from .._errors import BadValue, CompileError, DeviceError, KernelNotFound, Unimplemented
from .._graph import Expected, keeping_subnormals
from .._launch import Caller, Engine
from .._ops import Case, SameAs
from .._revisions import UNNAMED
from .compare import Verdict, compare, field, part, reshaped, rounded
from .guarded import Guarded
from .periodic import Period, is_summed, period_case, period_of, period_reference
from .pieces import Box

Status = Literal["passed", "failed", "unsupported", "compiled"]
Data = Callable[[str, View, Mapping[str, Any], np.random.Generator], np.ndarray]
# From an output's number, its values and their reference, to a complaint. Periodic outputs come in parts.
Judge = Callable[[int, np.ndarray, Expected], str | None]


class Outcome(NamedTuple):
    """`compiled` means that the kernels were built and not run. `error` is the worst against its `limit`."""

    status: Status
    error: float = 0.0
    limit: float = 0.0
    message: str = ""

    @classmethod
    def of(cls, verdict: Verdict, *complaints: str | None) -> "Outcome":
        faults = [
            *filter(None, complaints),
            *[f"{verdict.wrong} wrong, the worst {verdict.where}"] * bool(verdict.wrong),
        ]
        return cls("failed" if faults else "passed", verdict.error, verdict.limit, "; ".join(dict.fromkeys(faults)))

    def worse(self, other: "Outcome") -> "Outcome":
        """The outcome of a check that has two parts."""
        order = ("passed", "compiled", "unsupported", "failed")
        return max(self, other, key=lambda it: (order.index(it.status), Verdict(0, it.error, it.limit).share))


def poison(expected: Expected, dtype: np.dtype) -> np.ndarray:
    """Values that are wrong everywhere, so that an element left unwritten fails."""
    value = np.asarray(expected.value)
    if dtype.names:
        return np.rec.fromarrays([poison(field(expected, name, dtype), dtype[name]) for name in dtype.names], dtype)
    if is_float(dtype):
        is_nan = np.isnan(value if expected.error is None else rounded(value, dtype))
        return np.where(is_nan, np.zeros((), dtype), np.array(np.nan, dtype))
    return np.asarray(~value if expected.error is None else rounded(value, dtype) ^ dtype.type(0x40))


def _compare_periods(
    got: np.ndarray, expected: Expected, period: Period, judge: Callable[[np.ndarray, Expected], Any]
) -> Verdict:
    """Judge the first period, and then each element whose bits differ from those of its twin there."""
    got = period.aligned(got, expected.value)
    first = period.first(got)
    verdict = compare(first, expected, period.unfold)
    judge(first, expected)

    def differences(box: Box, bits: np.ndarray, repeated: np.ndarray) -> Verdict:
        differs = bits != repeated
        if not differs.any():
            return Verdict()
        index = tuple(at + cut.start for at, cut in zip(np.nonzero(differs), box))
        values, wanted = got[box][differs], part(expected, period.fold(index))
        judge(values, wanted)
        return compare(values, wanted, lambda at: tuple(axis[at] for axis in index))

    return functools.reduce(Verdict.worse, period.visit(got, first, differences), verdict)


def _run(
    call: Callable, case: Case, device_name: str, seed: int, data: Data, judge: Judge | None, periodic: bool
) -> Outcome:
    device, random, plan = get_device(device_name), np.random.default_rng(seed), case.planned()[0]
    reading = case._replace(arguments={name: it for name, it in case.arguments.items() if name != "out"})
    period = period_of(reading, plan) if periodic else None
    small = period_case(reading, period) if period else reading
    inputs: list[tuple[str, Guarded]] = []
    views = iter(reading.views)

    def make_input(name: str, view: View) -> np.ndarray:
        whole, values = next(views), data(name, view, small.arguments, random)
        repeats = period is not None and whole.shape != view.shape
        inputs.append((name, Guarded(whole, period.writer(values) if period and repeats else values, device)))
        return values if repeats else inputs[-1][1].values_before()

    with np.errstate(all="ignore"):
        on_host = small.with_arrays(make_input)
        periods = [period] * len(plan.outputs)
        if period:
            expected = period_reference(case, plan, period, on_host)
            periods[-1] = None if is_summed(case, plan.problems[0]) else period
        else:
            expected = list(case.definition.reference(**on_host, dtypes=[view.dtype for view in plan.outputs]))
        asked = case.arguments.get("out")
        outs: Any = asked if type(asked) in (list, tuple) else [asked] * len(plan.outputs)
        outputs = []
        for out, view, wanted, repeat in zip(outs, plan.outputs, expected, periods, strict=True):
            if isinstance(out, SameAs):
                outputs.append(dict(inputs)[out.argument])
            else:
                wrong = poison(wanted, view.dtype)
                outputs.append(
                    Guarded(view, repeat.writer(wrong) if repeat else wrong.reshape(view.shape), device, True)
                )

    stored, tensors = iter(inputs), tuple(output.tensor for output in outputs)
    arguments = reading.with_arrays(lambda name, view: next(stored)[1].tensor)
    call(arguments | {"out": tensors if len(tensors) > 1 else tensors[0], "device": device.name})

    verdict, complaints = Verdict(), []

    def hear(number: int, values: np.ndarray, wanted: Expected) -> None:
        with np.errstate(all="ignore"):
            complaints.append(judge(number, values, wanted) if judge else None)

    for number, (output, wanted, repeat) in enumerate(zip(outputs, expected, periods)):
        values, fault = output.read_output()
        complaints.append(fault)
        if repeat:
            verdict = verdict.worse(_compare_periods(values, wanted, repeat, functools.partial(hear, number)))
        else:
            verdict = verdict.worse(compare(values, wanted))
            hear(number, values, reshaped(wanted, values.shape))
    if not all(array.is_unchanged() for _, array in inputs if array not in outputs):
        complaints.append("an input was changed")
    return Outcome.of(verdict, *complaints)


def reporting_outcome(run: Callable[[], Outcome]) -> Outcome:
    """Turn what a device or the compiler raises into an outcome."""
    try:
        return run()
    except Unimplemented as error:
        return Outcome("unsupported", message=str(error))
    except (BadValue, CompileError, DeviceError, KernelNotFound) as error:
        return Outcome("failed", message=str(error))


def subnormal_rule(caller: Caller, device: str) -> AbstractContextManager:
    """Vulkan's drivers may flush subnormals, as do the plain forms on a CPU and the bundles that name no revision."""
    is_scheduled = not isinstance(caller, Engine) or caller.is_scheduled
    is_vulkan = get_device(device).targets[0].kind == "vulkan"
    return keeping_subnormals(is_scheduled and not is_vulkan and caller._revision != UNNAMED)


def check_case(
    caller: Caller,
    case: Case,
    device: str,
    seed: int = 0,
    data: Data | None = None,
    judge: Judge | None = None,
    periodic: bool | None = None,
    call: Callable[[dict[str, Any]], Any] | None = None,
) -> Outcome:
    """Run a valid case on hard data, with poisoned and guarded outputs, against its reference and `judge`.

    A large case gets `periodic` data. That is the default only without `data`, which may depend on the index.
    `call` takes the arguments, if they are not to go straight to the operator.
    """
    repeats = data is None if periodic is None else periodic
    call = call or (lambda arguments: case.bound(caller, arguments)())

    def run() -> Outcome:
        with subnormal_rule(caller, device):
            return _run(call, case, device, seed, data or case.definition.data, judge, repeats)

    return reporting_outcome(run)
