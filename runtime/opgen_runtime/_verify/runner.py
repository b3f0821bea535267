"""Checks, and running many of them at once."""

import collections
import contextlib
import functools
import random
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from .._arrays import dtype_name
from .._devices import thread_count
from .._errors import InvalidArgument
from .._ops import Case, Operators
from .._resources import host_memory
from .check import Outcome, check_case, reporting_outcome
from .host_buffers import recycling, release_idle
from .report import Report, Result

# The share of the host's memory that running checks may hold together.
MEMORY_SHARE = 0.25


class Check(NamedTuple):
    """One line of a report. `run` takes the operators, a device's name and a seed.

    `cases` are the calls that it makes, so that their kernels can be compiled ahead, or for another machine.
    `nbytes` is the memory that it needs. `flags` are the arguments of `verify` that select it alone.
    `program` is the name of the one that it checks. A check that `is_auxiliary` does not show that a result is right.
    """

    name: str
    cases: tuple[Case, ...]
    run: Callable[[Operators, str, int], Outcome]
    nbytes: int = 0
    flags: str = ""
    program: str = ""
    is_auxiliary: bool = False

    def result(self, outcome: Outcome, seconds: float, command: str) -> Result:
        """`command` has `{}` where the flags go."""
        op = self.cases[0].op if self.cases else self.program
        dtypes = dict.fromkeys(dtype_name(view.dtype) for case in self.cases[:1] for view in case.views)
        return Result(self.name, op, tuple(dtypes), outcome, seconds, command.replace("{}", self.flags, 1))


def case_check(case: Case, name: str = "", **options: Any) -> Check:
    """The check that is one `check_case`, with these keywords."""

    def run(operators: Operators, device: str, seed: int) -> Outcome:
        return check_case(operators, case, device, seed, **options)

    # The inputs, an output like the first of them, and a copy of each to compare with.
    nbytes = 2 * sum(view.nbytes for view in (*case.views, *case.views[:1]))
    return Check(name or case.flags(), (case,), run, nbytes, "" if name else case.flags())


def all_of(name: str, parts: Sequence[Check]) -> Check:
    """The check that passes if all its parts do."""

    def run(operators: Operators, device: str, seed: int) -> Outcome:
        return functools.reduce(Outcome.worse, (part.run(operators, device, seed) for part in parts))

    return Check(name, tuple(case for part in parts for case in part.cases), run, max(part.nbytes for part in parts))


def named(checks: Sequence[Check], name: str) -> list[Check]:
    """The check of that name, or else those whose names contain it."""
    found = [check for check in checks if check.name == name] or [check for check in checks if name in check.name]
    if not found:
        raise InvalidArgument(f"no check has {name!r} in its name")
    return found


def select(checks: Sequence[Check], shard: str | None = None, sample: int | None = None, seed: int = 0) -> list[Check]:
    """A seeded sample of the checks, in their order; then every N-th of those, for the shard `I/N`."""
    chosen = list(checks)
    if sample is not None:
        if sample < 1:
            raise InvalidArgument(f"a sample has at least one check, not {sample}")
        chosen = [chosen[at] for at in sorted(random.Random(seed).sample(range(len(chosen)), min(sample, len(chosen))))]
    if shard is None:
        return chosen
    number, count = parse_shard(shard)
    return chosen[number - 1 :: count]


def parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InvalidArgument(f"a shard is I/N with I from 1 to N, as in 2/4, not {shard!r}")
    return int(match[1]), int(match[2])


def run_checks(
    checks: Sequence[Check], operators: Operators, report: Report, seed: int = 0, command: str = "opgen verify {}"
) -> Iterator[Result]:
    """Run checks on the report's device, several at a time, and yield each result as it is added to the report.

    `command`, with a check's flags in place of `{}`, repeats that check.
    """
    device = report.about["device"]
    command += f" --device {shlex.quote(device)}" + f" --seed {seed}" * bool(seed)

    def run(check: Check) -> Result:
        start = time.perf_counter()
        if check.nbytes > host_memory():
            outcome = Outcome("unsupported", message=f"it needs {check.nbytes / 1e9:,.1f} GB, more than the host has")
        else:
            outcome = reporting_outcome(lambda: check.run(operators, device, seed))
        return check.result(outcome, time.perf_counter() - start, command)

    threads, budget = thread_count(), MEMORY_SHARE * host_memory()
    waiting = collections.deque(checks)
    running: dict[Future[Result], int] = {}
    unreported: collections.deque[Future[Result]] = collections.deque()
    with recycling(), contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        while waiting or running:
            # A check that is larger than the budget runs alone.
            while waiting and len(running) < threads:
                if running and sum(running.values()) + waiting[0].nbytes > budget:
                    break
                if waiting[0].nbytes > budget:
                    release_idle()
                unreported.append(pool.submit(run, waiting[0]))
                running[unreported[-1]] = waiting.popleft().nbytes
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                del running[future]
            while unreported and unreported[0] not in running:
                report.results.append(unreported.popleft().result())
                yield report.results[-1]
