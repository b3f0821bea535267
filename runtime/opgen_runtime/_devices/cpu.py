"""The host processor. Calls block, and work on NumPy's memory in place."""

import os
import platform
import threading

import numpy as np

from .._arrays import bytes_at, fresh_bytes, host_bytes
from .._errors import InvalidArgument
from .._resources import usable_cores
from . import hal, workers
from .base import Device, Memory, Runner
from .targets import host_targets

MAX_THREADS = 64  # IREE's limit


def thread_count() -> int:
    setting = os.environ.get("OPGEN_NUM_THREADS")
    if setting is None:
        return min(usable_cores(), MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise InvalidArgument(f"OPGEN_NUM_THREADS is {setting!r}, but must be from 1 to {MAX_THREADS}")
    return int(setting)


def _bytes(memory: Memory, start: int, nbytes: int) -> np.ndarray:
    return bytes_at(memory + start, nbytes, None) if type(memory) is int else host_bytes(memory)[start : start + nbytes]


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
                with workers.pinning(self.threads):
                    self._pool = hal.Driver("local-task").open(0)
            return self._pool

    def load(self, module: bytes, parallel: bool) -> Runner:
        if parallel:
            return workers.waking_gently(self._thread_pool().load(module).on_arrays)
        return self.load_inline(module).on_arrays

    def load_inline(self, module: bytes) -> hal.Function:
        """Its workgroups run on the thread that calls it."""
        return self._inline.load(module)

    def allocate(self, nbytes: int) -> Memory:
        return fresh_bytes(nbytes)

    def upload(self, data: np.ndarray) -> Memory:
        return data

    def constant(self, array: np.ndarray) -> Memory:
        return array

    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        self.copy(memory, start, into, 0, into.size)

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        _bytes(target, at, nbytes)[:] = _bytes(source, start, nbytes)

    def synchronize(self) -> None:
        pass

    def borrow(self, address: int, nbytes: int, owner: object) -> Memory:
        return bytes_at(address, nbytes, owner)

    def lend(self, memory: Memory) -> int:
        return memory.ctypes.data

    def wait_for_stream(self, stream: int) -> None:
        pass
