"""A GPU. Calls are queued and return at once; only reading data waits."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from .._errors import DeviceError, Unimplemented
from .._targets import Target
from .._views import round_up
from . import hal
from .base import Device, Memory, Runner

STAGING_BYTES = 16 << 20
SMALL_BYTES = 4096
# Freed buffers are kept for reuse, since asking the driver takes longer than most kernels.
IDLE_BYTES = 1 << 30
# The host runs at most two windows of launches ahead, which bounds the memory that the queue holds.
WINDOW = 64
VULKAN_MAX_BYTES = 2**32 - 512


class Allocation:
    """Device memory. A buffer from the pool goes back there; `address` is known for borrowed memory."""

    __slots__ = ("_pool", "address", "buffer", "owner")

    def __init__(
        self, buffer: hal.Buffer, pool: collections.deque | None, address: int | None = None, owner: object = None
    ) -> None:
        self.buffer, self._pool, self.address, self.owner = buffer, pool, address, owner

    def __del__(self) -> None:
        # Queued work may still use the buffer, but its next user is queued behind that work.
        if self._pool is not None:
            self._pool.append(self.buffer)


class Gpu(Device):
    """`current` makes the device's context the calling thread's, where the driver has such a thing."""

    def __init__(
        self,
        name: str,
        model: str,
        driver: str,
        targets: tuple[Target, ...],
        queue: hal.Queue,
        current: Callable[[], AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        super().__init__(name, model, driver, targets)
        self.queue, self._current = queue, current
        self._lock = threading.RLock()
        self._idle: dict[int, collections.deque] = {}
        self._timeline = queue.timeline()
        self._step = self._launches = self._window_step = 0
        self._reached = hal.NO_FENCE
        self._small_constant = functools.lru_cache(256)(lambda data: self.upload(np.frombuffer(data, np.uint8)))
        # IREE feeds CUDA through one stream, which keeps the order; a fence would triple a launch's cost.
        self._in_order = targets[0].kind == "cuda"

    def _fences(self, signal: bool) -> tuple[hal.Fence, hal.Fence]:
        """What the next submission waits for and signals."""
        if self._in_order and not signal:
            return hal.NO_FENCE, hal.NO_FENCE
        return hal.NO_FENCE if self._in_order else self._reached, self._timeline.fence(self._step + 1)

    def _submit(self, submit: Callable[..., None], *arguments: object, signal: bool = False) -> None:
        with self._lock:
            self._launches += 1
            window_ends = self._launches % WINDOW == 0
            fences = self._fences(signal or window_ends)
            submit(*arguments, fences)
            if fences[1] is not hal.NO_FENCE:
                self._step, self._reached = self._step + 1, fences[1]
            if window_ends:
                self._timeline.wait(self._window_step)
                self._window_step = self._step

    def load(self, module: bytes, parallel: bool) -> Runner:
        with self._lock, self._current():
            function = self.queue.load(module)

        def run(memories: Sequence[Memory], numbers: Sequence[int]) -> None:
            self._submit(function, [memory.buffer for memory in memories], numbers)

        return run

    def allocate(self, nbytes: int) -> Allocation:
        # Rounding up also lets a kernel read the whole of the last, partly used vector.
        size = round_up(nbytes or 1, 512)
        try:
            pool = self._idle[size]
            return Allocation(pool.pop(), pool)
        except (KeyError, IndexError):
            pass
        if self.targets[0].kind == "vulkan" and size > VULKAN_MAX_BYTES:
            raise Unimplemented(f"Vulkan binds arrays of under 4 GiB, not of {nbytes:,} bytes")
        with self._lock, self._current():
            if size + sum(kept * len(pool) for kept, pool in self._idle.items()) > IDLE_BYTES:
                self.release_idle()
            try:
                buffer = self.queue.allocate(size)
            except DeviceError:
                self.release_idle()
                buffer = self.queue.allocate(size)
            return Allocation(buffer, self._idle.setdefault(size, collections.deque()))

    def release_idle(self) -> None:
        """Give unused buffers back to the driver."""
        with self._lock, self._current():
            if any(self._idle.values()):
                self.synchronize()
            for pool in self._idle.values():
                pool.clear()

    @functools.cached_property
    def _staging(self) -> tuple[hal.Buffer, np.ndarray]:
        with self._current():
            return self.queue.allocate_staging(STAGING_BYTES)

    def _transfer(self, source: hal.Buffer, start: int, target: hal.Buffer, at: int, nbytes: int) -> None:
        self._submit(self.queue.copy, source, start, target, at, nbytes, signal=True)
        self._timeline.wait(self._step)

    def upload(self, data: np.ndarray) -> Allocation:
        memory = self.allocate(data.size)
        with self._lock:
            buffer, mapped = self._staging
            for at in range(0, data.size, STAGING_BYTES):
                piece = data[at : at + STAGING_BYTES]
                mapped[: piece.size] = piece
                self._transfer(buffer, 0, memory.buffer, at, piece.size)
        return memory

    def constant(self, data: np.ndarray) -> Allocation:
        """Small constants are remembered: an upload waits for the queue, and would stall every call."""
        return self._small_constant(data.tobytes()) if data.size <= SMALL_BYTES else self.upload(data)

    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        with self._lock:
            buffer, mapped = self._staging
            for at in range(0, into.size, STAGING_BYTES):
                piece = into[at : at + STAGING_BYTES]
                self._transfer(memory.buffer, start + at, buffer, 0, piece.size)
                piece[:] = mapped[: piece.size]

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        self._submit(self.queue.copy, source.buffer, start, target.buffer, at, nbytes)

    def synchronize(self) -> None:
        with self._lock:
            self._submit(self.queue.barrier, signal=True)
            step = self._step
        self._timeline.wait(step)
