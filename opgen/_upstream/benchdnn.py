"""Running a batch, and reporting as benchdnn does."""

import collections
import contextlib
import itertools
import time
from collections.abc import Iterator

from opgen_runtime._devices import get_device

from .batch import Combination
from .creation import Creator
from .progress import Progress
from .selection import Selection
from .trial import Result, Trial

# The kernels of this many problems are compiled together.
WINDOW = 512
FAILURES = ("FAILED", "UNIMPLEMENTED", "INVALID_ARGUMENTS")
_COUNTED = {
    "passed": ("PASSED", "EXECUTED", "INITIALIZED"),
    "skipped": ("SKIPPED",),
    "mistrusted": ("MISTRUSTED",),
    "unimplemented": ("UNIMPLEMENTED",),
    "invalid_arguments": ("INVALID_ARGUMENTS",),
    "failed": FAILURES,
    "listed": ("LISTED",),
}


def _lines(trial: Trial, result: Result, seconds: float) -> Iterator[str]:
    if result.detail and (result.status in FAILURES or trial.problem.settings["verbose"] != "0"):
        yield f"[{trial.index}] {result.detail}"
    remark = f" ({result.remark})" if result.remark else ""
    yield f"{trial.index}:{result.status}{remark} ({1000 * seconds:.0f} ms) __REPRO: {trial.problem.command()}"
    if result.perf:
        yield result.perf


def run_batch(selection: Selection) -> collections.Counter[str]:
    """Print a line for each problem, the summary and the times. Gives how often each status came."""
    statuses: collections.Counter[str] = collections.Counter()
    creators: dict[str, Creator] = {}
    start, compiling = time.perf_counter(), 0.0

    def creator_for(problem: Combination) -> Creator | None:
        if problem.settings["mode"] == "L":
            return None
        engine = problem.settings["device"] or problem.settings["engine"]
        if engine not in creators:
            creators[engine] = Creator(get_device(engine))
        return creators[engine]

    problems = iter(selection)
    with contextlib.closing(Progress(len(selection))) as progress:
        while trials := [Trial(index, it, creator_for(it)) for index, it in itertools.islice(problems, WINDOW)]:
            began = time.perf_counter()
            for creator in creators.values():
                creator.compile(progress.compiled)
            compiling += time.perf_counter() - began
            for trial in trials:
                began = time.perf_counter()
                result = trial.run()
                statuses[result.status] += 1
                progress.finished("\n".join(_lines(trial, result, time.perf_counter() - began)))
    counts = (f"{name}:{sum(statuses[it] for it in counted)}" for name, counted in _COUNTED.items())
    print(f"tests:{statuses.total()}", *counts)
    kernels = sum(creator.kernels for creator in creators.values())
    print(f"total: {time.perf_counter() - start:.2f}s; create_prim: {compiling:.2f}s; kernels: {kernels};")
    return statuses
