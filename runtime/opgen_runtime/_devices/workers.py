"""Two hints to Linux's scheduler, without which the CPU's thread pool loses milliseconds on a call."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))


@contextlib.contextmanager
def pinning(count: int) -> Iterator[None]:
    """Give each worker that the block starts its own core. They would wake on one, and spread only slowly."""
    earlier = _threads()
    yield
    # A smaller pool shares the machine with others, and which cores are free is for the system to see.
    if not earlier or len(cores := sorted(os.sched_getaffinity(0))) != count:
        return
    with contextlib.suppress(OSError):
        for _ in range(50):  # A thread takes its name once it runs.
            workers = [it for it in _threads() - earlier if (it / "comm").read_bytes().startswith(b"iree-worker")]
            if len(workers) == count:
                for worker, core in zip(workers, cores):
                    os.sched_setaffinity(int(worker.name), {core})
                return
            time.sleep(0.001)


def waking_gently(run: Callable[..., None]) -> Callable[..., None]:
    """Once woken, IREE spins until the worker that woke it runs on. So the caller must not take that one's core."""
    if not hasattr(os, "SCHED_BATCH"):
        return run
    priority = os.sched_param(0)

    def set_policy(policy: int) -> None:
        try:  # noqa: SIM105
            os.sched_setscheduler(0, policy, priority)
        except OSError:  # A sandbox may refuse.
            pass

    def gently(*arguments: Any) -> None:
        if os.sched_getscheduler(0) != os.SCHED_OTHER:
            return run(*arguments)
        try:
            set_policy(os.SCHED_BATCH)
            return run(*arguments)
        finally:
            set_policy(os.SCHED_OTHER)

    return gently
