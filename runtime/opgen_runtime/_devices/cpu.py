"""The host processor. Calls block, and work on NumPy's memory in place."""

import contextlib
import os
import platform
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._errors import InvalidArgument
from .._host import bytes_at, fresh_bytes, host_bytes
from .._targets import host_targets
from . import hal
from .base import Device, Memory, Runner

MAX_THREADS = 64  # IREE's limit


def thread_count() -> int:
    setting = os.environ.get("OPGEN_NUM_THREADS")
    if setting is None:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(usable or 1, MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise InvalidArgument(f"OPGEN_NUM_THREADS is {setting!r}, but must be from 1 to {MAX_THREADS}")
    return int(setting)


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))


@contextlib.contextmanager
def _pinning_workers(count: int) -> Iterator[None]:
    """Linux wakes a pool's threads on one core, and takes milliseconds to spread them. So each gets its own."""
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


class Cpu(Device):
    def __init__(self) -> None:
        self.threads = thread_count()
        model = f"{platform.machine()}, {self.threads} threads"
        super().__init__("cpu", model, f"{platform.system()} {platform.release()}", host_targets())
        self._inline = hal.Driver("local-sync").open(0)
        self._pool: hal.Queue | None = None
        self._lock = threading.Lock()

    def _thread_pool(self) -> hal.Queue:
        # Not a cached property: Python 3.11 guards those with one lock for the class, which a fork can leave held.
        with self._lock:
            if self._pool is None:
                hal.set_cpu_threads(self.threads)
                with _pinning_workers(self.threads):
                    self._pool = hal.Driver("local-task").open(0)
            return self._pool

    def load(self, module: bytes, parallel: bool) -> Runner:
        queue = self._thread_pool() if parallel and self.threads > 1 else self._inline
        return queue.load(module).on_arrays

    def allocate(self, nbytes: int) -> Memory:
        return fresh_bytes(nbytes)

    def upload(self, data: np.ndarray) -> Memory:
        return data

    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        self.copy(memory, start, into, 0, into.size)

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        host_bytes(target)[at : at + nbytes] = host_bytes(source)[start : start + nbytes]

    def synchronize(self) -> None:
        pass

    def borrow(self, address: int, nbytes: int, owner: object) -> Memory:
        return bytes_at(address, nbytes, owner)

    def lend(self, memory: Memory) -> int:
        return memory.ctypes.data

    def wait_for_default_stream(self) -> None:
        pass
