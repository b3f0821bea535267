"""Running one case and judging it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .._cases import Case, SameAs
from .._devices import get_device
from .._dtypes import is_float
from .._engine import Caller
from .._errors import CompileError, DeviceError, KernelNotFound, Unimplemented
from .._ops.definition import Expected
from .._views import View
from .compare import Verdict, compare, rounded
from .guarded import Guarded

Status = Literal["passed", "failed", "unsupported", "compiled"]
Data = Callable[[str, View, Mapping[str, Any], np.random.Generator], np.ndarray]


class Outcome(NamedTuple):
    """`compiled` means that the kernels were built and not run. `error` is the worst against its `limit`."""

    status: Status
    error: float = 0.0
    limit: float = 0.0
    message: str = ""


def _poison(expected: Expected, view: View) -> np.ndarray:
    """Values that are wrong everywhere, so that an element left unwritten fails."""
    value = np.reshape(expected.value, view.shape)
    if is_float(view.dtype):
        return np.where(np.isnan(value if expected.error is None else rounded(value, view.dtype)), 0, np.nan).astype(
            view.dtype
        )
    if expected.error is None:
        return ~value
    return rounded(value, view.dtype) ^ view.dtype.type(0x40)


def _judge(outputs: Sequence[Guarded], expected: Sequence[Expected], inputs: Sequence[Guarded]) -> Outcome:
    verdict, faults = Verdict(), []
    for output, wanted in zip(outputs, expected, strict=True):
        values, fault = output.read_output()
        verdict = verdict.worse(compare(values, wanted))
        faults += [fault] * bool(fault)
    if verdict.wrong:
        faults.append(f"{verdict.wrong} wrong, the worst {verdict.where}")
    if not all(array.is_unchanged() for array in inputs if array not in outputs):
        faults.append("an input was changed")
    return Outcome("failed" if faults else "passed", verdict.error, verdict.limit, "; ".join(map(str, faults)))


def _run(caller: Caller, case: Case, device_name: str, seed: int, data: Data) -> Outcome:
    device, random = get_device(device_name), np.random.default_rng(seed)
    views = case.planned()[0].outputs
    inputs: list[Guarded] = []
    named: dict[str, Guarded] = {}

    def make_input(name: str, view: View) -> Any:
        inputs.append(Guarded(view, data(name, view, case.arguments, random), device))
        named[name] = inputs[-1]
        return inputs[-1].tensor

    reading = case._replace(arguments={name: it for name, it in case.arguments.items() if name != "out"})
    with np.errstate(all="ignore"):
        arguments = reading.with_arrays(make_input)
        stored = iter(inputs)
        on_host = reading.with_arrays(lambda name, view: next(stored).values_before())
        expected = case.definition.reference(**on_host, dtypes=[view.dtype for view in views])
        asked = case.arguments.get("out")
        outs = asked if type(asked) in (list, tuple) else [asked] * len(views)
        outputs = [
            named[out.argument] if isinstance(out, SameAs) else Guarded(view, _poison(wanted, view), device, True)
            for out, view, wanted in zip(outs, views, expected)  # type: ignore[arg-type]
        ]
    tensors = tuple(output.tensor for output in outputs)
    case.bound(caller, arguments | {"out": tensors if len(tensors) > 1 else tensors[0], "device": device.name})()
    return _judge(outputs, expected, inputs)


def reporting_outcome(run: Callable[[], Outcome]) -> Outcome:
    """Turn what a device or the compiler raises into an outcome."""
    try:
        return run()
    except Unimplemented as error:
        return Outcome("unsupported", message=str(error))
    except (CompileError, DeviceError, KernelNotFound) as error:
        return Outcome("failed", message=str(error))


def check_case(caller: Caller, case: Case, device: str, seed: int = 0, data: Data | None = None) -> Outcome:
    """Run a valid case on hard data, with poisoned and guarded outputs, against its reference."""
    return reporting_outcome(lambda: _run(caller, case, device, seed, data or case.definition.data))
