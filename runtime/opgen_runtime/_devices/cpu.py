"""The host processor. Calls block, and work on NumPy's memory in place."""

import functools
import os
import platform
import threading
from collections.abc import Sequence

import numpy as np

from .._arrays import bytes_at, fresh_bytes, host_bytes
from .._errors import InvalidArgument
from .._resources import usable_cores
from . import hal, workers
from .base import Command, Device, Dispatch, Memory, Play, Runner
from .recording import KEPT_RECORDINGS, Module, Script, is_for_recording, one_by_one
from .targets import host_targets

MAX_THREADS = 64  # IREE's limit
# On the caller's thread, fewer commands than this are run sooner than recorded.
FEWEST_INLINE = 6
# IREE's threads take this many workgroups at a time if a launch has enough for all of them, and else one.
_RESERVED = 8
# After so many rounds of that, an uneven last one costs little.
_MANY_ROUNDS = 32


def thread_count() -> int:
    setting = os.environ.get("OPGEN_NUM_THREADS")
    if setting is None:
        return min(usable_cores(), MAX_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise InvalidArgument(f"OPGEN_NUM_THREADS is {setting!r}, but must be from 1 to {MAX_THREADS}")
    return int(setting)


def _bytes(memory: Memory, start: int, nbytes: int) -> np.ndarray:
    return bytes_at(memory + start, nbytes, None) if type(memory) is int else host_bytes(memory)[start : start + nbytes]


def _address(array: np.ndarray) -> int:
    return array.ctypes.data if array.flags.forc else host_bytes(array).ctypes.data


def tail(memory: Memory, offset: int) -> int:
    return offset + (memory if isinstance(memory, int) else _address(memory))


def _record(queue: hal.Queue, script: Script, addresses: tuple[int, ...]) -> hal.CommandBuffer:
    return script.record(queue, [*map(queue.host_buffer, addresses)])


class Cpu(Device):
    def __init__(self) -> None:
        self.threads = thread_count()
        model = f"{platform.machine()}, {self.threads} threads"
        super().__init__("cpu", model, f"{platform.system()} {platform.release()}", host_targets())
        self._inline = hal.Driver("local-sync").open(0)
        self._pool: hal.Queue | None = None
        self._lock = threading.Lock()
        self._recorded = functools.lru_cache(KEPT_RECORDINGS)(_record)

    def _thread_pool(self) -> hal.Queue:
        # Not a cached property: Python 3.11 guards those with one lock for the class, which a fork can leave held.
        with self._lock:
            if self._pool is None:
                hal.set_cpu_threads(self.threads)
                with workers.pinning(self.threads):
                    self._pool = hal.Driver("local-task").open(0)
            return self._pool

    def load(self, module: bytes, parallel: bool) -> Module:
        function = self._thread_pool().load(module) if parallel else self.load_inline(module)
        run = workers.waking_gently(function.on_arrays) if parallel else function.on_arrays
        return Module(run, function.recorder(), parallel)

    def load_main(self, module: bytes) -> Runner:
        return self.load_inline(module).on_arrays

    def load_inline(self, module: bytes) -> hal.Function:
        """Its workgroups run on the thread that calls it."""
        return self._inline.load(module)

    def in_pieces(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        """Two threads would take 16 and 8 of 24 workgroups. So what is left after whole rounds is launched apart."""
        groups, a_round = max(counts[:-1]), _RESERVED * self.threads
        if self.threads == 1 or not a_round < groups < min(_MANY_ROUNDS * a_round, counts[-1]):
            return counts
        return *counts[:-1], groups - groups % a_round

    def sequence(self, commands: Sequence[Command]) -> Play:
        """If any step is worth the pool, it takes them all, and wakes no more threads than a step has workgroups."""
        parallel = any(it.module.parallel for it in commands if isinstance(it, Dispatch))
        if is_for_recording(commands, 2 if parallel else FEWEST_INLINE):
            return self.recorded_sequence(commands, parallel)
        return one_by_one(self, commands, tail)

    def recorded_sequence(self, commands: Sequence[Command], parallel: bool) -> Play:
        play = functools.partial(self._play, self._thread_pool() if parallel else self._inline, Script(commands))
        return workers.waking_gently(play) if parallel else play

    def _play(self, queue: hal.Queue, script: Script, memories: Sequence[Memory]) -> None:
        addresses = tuple([it if isinstance(it, int) else _address(it) for it in memories])
        queue.finish(functools.partial(queue.execute, self._recorded(queue, script, addresses)))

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

    def share(self, memory: Memory) -> int:
        return memory.ctypes.data

    def wait_for_stream(self, stream: int) -> None:
        pass
