"""Launching IREE's kernels on another library's stream, in that library's memory. Nothing here waits for it."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import host_bytes
from .._extents import round_up
from .._faults import TRAPPING_STATUS
from .base import FEWEST_LAUNCHES, Command, Dispatch, Launcher, Memory, Play, Run, Unrolled
from .constants import Constants
from .gpu import Gpu, size_class
from .graphs import on_stream
from .launches import Arguments, Kernels, launches_of, load_kernels, load_side_by_side, source_of
from .streams import Vendor

# Freeing waits for the device, so the memory of forgotten constants is reused until there is this much of it.
IDLE_BYTES = 64 << 20
_PER_THREAD_STREAM = 2


class Held(int):
    """An address that keeps its memory."""

    owner: Any


class _Block(int):
    """The address of a constant. Work on its stream may still read it, but the next upload is queued behind that."""

    pool: collections.deque

    def __del__(self) -> None:
        self.pool.append(int(self))


class StreamLauncher(Launcher):
    """Its memory is an address. `stream` gives the library's current stream, and `allocate` uses its allocator."""

    def __init__(self, gpu: Gpu, stream: Callable[[], int], allocate: Callable[[int], tuple[int, Any]]) -> None:
        assert isinstance(gpu.streams, Vendor)
        self._gpu, self._vendor, self._stream, self._allocate = gpu, gpu.streams, stream, allocate
        self._constants, self._lock = Constants(self._upload), threading.Lock()
        self._idle: dict[tuple[tuple, int], collections.deque] = {}
        self._trapping = 0

    def load(self, module: bytes, parallel: bool) -> Kernels:
        return load_kernels(self._vendor, module)

    def load_all(self, modules: Sequence[tuple[bytes, bool]]) -> list[Kernels]:
        return load_side_by_side(self._vendor, [module for module, _ in modules])

    def sequence(self, commands: Sequence[Command]) -> Play:
        gpu, current_stream, launch = self._gpu, self._stream, on_stream(self._vendor, commands)

        def play(memories: Sequence[Memory]) -> None:
            if gpu.finished < gpu.shared_step:
                gpu.finish_shared_work()
            try:
                launch(memories, current_stream())
            finally:
                gpu.streams_are_busy = True

        return play

    def unrolled(self, commands: Sequence[Command]) -> Unrolled | None:
        dispatches = [it for it in commands if isinstance(it, Dispatch)]
        if len(dispatches) < len(commands) or len(launches := launches_of(dispatches)) >= FEWEST_LAUNCHES:
            return None
        (lines, names), own = source_of(self._vendor, launches), Arguments()
        names |= {"gpu": self._gpu, "stream": self._stream, "handle": own.stream}
        names |= {"read_current": self._vendor.read_current, "current": own.current, "into": own.current_pointer}
        obstacle = f"gpu.finished < gpu.shared_step or read_current(into) or current[0] != {self._vendor.identity}"
        lines = ["handle.value = stream()", *lines]
        return Unrolled(names, obstacle, lines, "gpu.streams_are_busy = True", self._trapping_status)

    def _trapping_status(self) -> int:
        self._trapping = self._trapping or self._upload(TRAPPING_STATUS, None)
        return self._trapping

    def watching(self, run: Run, inputs: int, outputs: int, checks: bool) -> Run:
        """Nothing here learns when the library reads a result, so a fault stops the kernel, as it does in torch."""
        if not checks:
            return run
        status = self._trapping_status()
        return lambda memories, scalars: run([*memories, status], scalars)

    def allocate(self, nbytes: int) -> Held:
        address, owner = self._allocate(round_up(nbytes, self._gpu.alignment))
        held = Held(address)
        held.owner = owner
        return held

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        self._gpu.finish_shared_work()
        stream = self._stream()
        with self._vendor.current():
            self._vendor.copy(source + start, target + at, nbytes, stream)

    def constant(self, array: np.ndarray) -> Memory:
        """Remembered ones lie outside the library's allocator, whose pools for graphs must hold nothing unknown."""
        vendor, stream = self._vendor, self._stream()
        if vendor.is_capturing(stream):
            return self._constants.get(array) or self._upload(host_bytes(array).tobytes(), None)
        if memory := self._constants.get(array, (stream, stream == _PER_THREAD_STREAM and threading.current_thread())):
            return memory
        data = host_bytes(array).tobytes()  # A copy, in case the array is pinned and would be read later.
        memory = self.allocate(len(data))
        with vendor.current():
            vendor.upload(data, memory, stream)
        return memory

    def _upload(self, data: bytes, place: tuple | None) -> int:
        """`place` names the stream that will read the data, or is None for a graph, which keeps it for ever."""
        vendor, size = self._vendor, size_class(len(data))
        with vendor.beside_captures(), self._lock:
            if place is None:
                address = vendor.allocate(size)
                vendor.upload_now(data, address)
                return address
            pool = self._idle.setdefault((place, size), collections.deque())
            if not pool:
                self._free_idle()
                pool.append(vendor.allocate(size))
            block = _Block(pool.pop())
            block.pool = pool
            vendor.upload(data, block, place[0])
            return block

    def _free_idle(self) -> None:
        if sum(size * len(pool) for (_, size), pool in self._idle.items()) > IDLE_BYTES:
            idle = [pool.popleft() for pool in self._idle.values() for _ in range(len(pool))]
            self._vendor.wait_for_all()
            for address in idle:
                self._vendor.free(address)
