"""One benchdnn problem, from its creation to its status."""

import math
import time
from typing import NamedTuple

from opgen_runtime._errors import InvalidArgument, OpgenError, Unimplemented
from opgen_runtime._ops import Case
from opgen_runtime._problems import Plan
from opgen_runtime._resources import host_memory
from opgen_runtime._verify import check_case, floor_bytes, period_of

from . import calls
from .batch import Combination
from .cases import case_of, skip_reason
from .creation import Creator
from .data import benchdnn_data
from .perf_template import perf_line
from .rule import Rule

MEMORY_SHARE = 0.7
# What a reference holds at its peak for each element.
_REFERENCE_BYTES = 100
FAST_MILLISECONDS = 10
FEWEST_RUNS = 5


class Result(NamedTuple):
    """`remark` stands in brackets after the status. `detail` is a line before it, and `perf` one after."""

    status: str
    remark: str = ""
    detail: str = ""
    perf: str = ""


def lacks_memory(case: Case, plan: Plan, on_gpu: bool, checked: bool) -> bool:
    """A check keeps a copy of every array. Of a GPU's arrays the host holds only those copies, and the results."""
    reading = case._replace(arguments=case.arguments | {"out": None})
    inputs, outputs = (sum(view.nbytes for view in views) for views in (reading.views, plan.outputs))
    held, room = (1 if on_gpu else 2) * inputs + 2 * outputs, MEMORY_SHARE * host_memory()
    elements = case.first.size
    if checked and held < room < held + elements * _REFERENCE_BYTES and (period := period_of(reading, plan)):
        elements = math.prod(period.small(period.shape))
    return held + checked * elements * _REFERENCE_BYTES > room


class Trial:
    """Making one plans the problem and announces its kernels. Run it once they are compiled."""

    def __init__(self, index: int, problem: Combination, creator: Creator | None) -> None:
        self.index, self.problem = index, problem
        self._settled: Result | None = None
        if index < int(problem.settings["start"]):
            self._settled = Result("SKIPPED", "Skip-start option hit")
        elif creator is None:
            self._settled = Result("LISTED")
        elif reason := skip_reason(problem):
            self._settled = Result("SKIPPED", reason)
        else:
            self._creator = creator
            try:
                self._settled = self._create()
            except InvalidArgument as error:
                self._settled = Result("INVALID_ARGUMENTS", detail=str(error))
            except Unimplemented as error:
                skips = creator.device.targets[0].kind in ("cuda", "rocm")
                self._settled = self._unsupported(str(error)) if skips else Result("UNIMPLEMENTED", detail=str(error))

    def _create(self) -> Result | None:
        settings, self._case = self.problem.settings, case_of(self.problem)
        self._plan = self._case.planned()[0]
        mode, on_gpu = settings["mode"], self._creator.device.is_gpu
        if mode != "I" and lacks_memory(self._case, self._plan, on_gpu, mode == "C"):
            return Result("SKIPPED", "Not enough RAM")
        try:
            self._implementation = self._creator.announce(self._plan)
        except Unimplemented as error:
            return self._unsupported(str(error))
        if any(name and name in self._implementation for name in settings["skip-impl"].split(",")):
            return Result("SKIPPED", "Skip-impl option hit")
        return None

    def _unsupported(self, message: str) -> Result:
        return Result("SKIPPED", "Data type not supported" if "f64" in message else "Case not supported", message)

    def run(self) -> Result:
        if self._settled:
            return self._settled
        modes = {"C": self._check, "B": self._repeat, "R": self._execute, "I": self._initialize}
        try:
            return modes.get(self.problem.settings["mode"], self._time)()
        except Unimplemented as error:
            return self._unsupported(str(error))
        except OpgenError as error:
            return Result("FAILED", detail=str(error))
        except MemoryError:
            return Result("SKIPPED", "Not enough RAM")

    def _check(self) -> Result:
        creator, rule, data = self._creator, Rule(self.problem), benchdnn_data(self._case, self._plan.outputs[0].dtype)
        outcome = check_case(creator.operators, self._case, creator.device.name, data=data, judge=rule, periodic=True)
        if outcome.status == "unsupported":
            return self._unsupported(outcome.message)
        if outcome.status != "passed":
            return Result("FAILED", f"errors:{rule.errors} total:{rule.total}" * bool(rule.errors), outcome.message)
        detail = f"{self._implementation}, error {outcome.error:.2g}, limit {outcome.limit:.2g}"
        return Result("MISTRUSTED" if rule.mistrusted else "PASSED", detail=detail)

    def _repeat(self) -> Result:
        differing = calls.differing_bytes(self._creator.operators, self._case, self._creator.device)
        return Result("FAILED", detail=f"two runs differ in {differing} bytes") if differing else Result("PASSED")

    def _execute(self) -> Result:
        calls.bound_call(self._creator.operators, self._case, self._creator.device, calls.timing_bound)()
        self._creator.device.synchronize()
        return Result("EXECUTED")

    def _initialize(self) -> Result:
        self._creator.operators.ready(self._plan, self._creator.device, self._creator.device)
        return Result("INITIALIZED")

    def _time(self) -> Result:
        problem, settings, device = self.problem, self.problem.settings, self._creator.device
        start = time.perf_counter()
        self._initialize()
        creation = 1000 * (time.perf_counter() - start)
        call, fixed = (
            calls.bound_call(self._creator.operators, self._case, device, calls.timing_bound),
            int(settings["fix-times-per-prb"]),
        )
        budget = FAST_MILLISECONDS if settings["mode"] == "F" else float(settings["max-ms-per-prb"])
        times = calls.time_calls(call, device, fixed or FEWEST_RUNS, 0 if fixed else budget)
        texts = {
            **problem.options,
            "engine": "gpu" if device.is_gpu else "cpu",
            "impl": self._implementation,
            "name": problem.name,
            "prb": problem.command(),
            "desc": problem.descriptor,
            "DESC": problem._replace(name="").descriptor,
            "driver": problem.driver,
            "idx": str(self.index),
        }
        # As upstream, no operations are counted for these two.
        nbytes = floor_bytes(self._case, self._plan)
        constant = {"ctime": creation, "ops": 0, "flops": 0, "iobytes": nbytes}
        numbers = {which: constant | {"time": it, "bw": 1000 * nbytes / it} for which, it in zip("-0+", times)}
        return Result("PASSED", perf=perf_line(settings["perf-template"], texts, numbers))
