"""A GPU. Calls are queued and return at once; only reading data waits."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from .._arrays import round_up
from .._errors import DeviceError, Unimplemented
from . import hal
from .base import Device, Memory, Runner
from .streams import Streams
from .targets import Target

STAGING_BYTES = 16 << 20
SMALL_BYTES = 4096
# Freed buffers are kept for reuse, since asking the driver takes longer than most kernels.
IDLE_BYTES = 1 << 30
# The host runs at most two windows of launches ahead, which bounds the memory that the queue holds.
WINDOW = 64
# A step that was never queued is never reached, so the wait for an interrupted one has a limit.
INTERRUPTED_SECONDS = 1
VULKAN_MAX_BYTES = 2**32 - 512


class Allocation:
    """Device memory. A buffer from the pool goes back there; `address` is known once the memory is shared."""

    __slots__ = ("_pool", "address", "buffer")

    def __init__(self, buffer: hal.Buffer, pool: collections.deque | None, address: int | None = None) -> None:
        self.buffer, self._pool, self.address = buffer, pool, address

    def __del__(self) -> None:
        # Queued work may still use the buffer, but its next user is queued behind that work.
        if self._pool is not None:
            self._pool.append(self.buffer)


class Borrowed(Allocation):
    """Another library's memory."""

    __slots__ = ("_device", "_owner")

    def __init__(self, buffer: hal.Buffer, address: int, owner: object, device: "Gpu") -> None:
        self.buffer, self._pool, self.address, self._owner, self._device = buffer, None, address, owner, device

    def __del__(self) -> None:
        self._device.hold_until_done(self._owner)


@functools.lru_cache(4096)
def _size_class(nbytes: int) -> int:
    """Rounded up, so that ever-changing shapes share buffers and a kernel may read its last vector whole."""
    return round_up(nbytes or 1, min(max(512, (1 << nbytes.bit_length()) >> 4), 2 << 20))


class Gpu(Device):
    alignment = 16

    def __init__(
        self,
        name: str,
        model: str,
        driver: str,
        targets: tuple[Target, ...],
        queue: hal.Queue,
        streams: Streams | None = None,
    ) -> None:
        super().__init__(name, model, driver, targets)
        self.queue, self._streams = queue, streams or Streams()
        self._current = self._streams.current
        self._lock = threading.RLock()
        self._idle: dict[int, collections.deque] = {}
        self._timeline = queue.timeline()
        self._step = self._submitted = self._last_fenced = self._finished = 0
        # Buffers that another library's streams may still be using, and owners of memory that our queue may.
        self._lent: collections.deque[hal.Buffer] = collections.deque()
        self._held: collections.deque[tuple[int, object]] = collections.deque()
        self._buffer_at = functools.lru_cache(1024)(queue.buffer_at)
        self._staging_in_use = False
        self._reached = hal.NO_FENCE
        self._small_constant = functools.lru_cache(256)(lambda data: self.upload(np.frombuffer(data, np.uint8)))
        self._kind = targets[0].kind

    def __del__(self) -> None:
        # A semaphore does not keep its device open, and crashes if it is freed after it.
        self._reached = self._timeline = None  # type: ignore[assignment]

    def _submit(self, submit: Callable[..., None], *arguments: object, is_kernel: bool = False) -> None:
        """A kernel waits for no fence, which would cost more than many kernels take.

        IREE feeds CUDA through one stream, which keeps the order. On Vulkan the barrier that ends each
        kernel holds back the next, so only copies need fences.
        """
        with self._lock:
            if self._submitted < self._step:
                # Ctrl-C cut that step short, perhaps after it was queued. If so, nothing may overtake it.
                self._timeline.wait_at_most(self._step, INTERRUPTED_SECONDS)
            fenced = self._kind == "rocm" or (self._kind == "vulkan" and not is_kernel)
            if not fenced and self._finished < self._last_fenced:
                self._wait(self._last_fenced)
            self._step += 1  # Before the submission, so that no step is signalled twice after a Ctrl-C.
            reached = self._timeline.fence(self._step)
            submit(*arguments, (self._reached if fenced else hal.NO_FENCE, reached))
            self._reached, self._submitted = reached, self._step
            if fenced:
                self._last_fenced = self._step
            if self._step % WINDOW == 0:
                self._wait(self._step - WINDOW)

    def _wait(self, step: int) -> None:
        """Wait for a step, and let go of what only the work up to it needed."""
        self._timeline.wait(step)
        with self._lock:
            self._finished = max(self._finished, step)
            while self._held and self._held[0][0] <= self._finished:
                self._held.popleft()

    def hold_until_done(self, owner: object) -> None:
        """Keep an object until the work queued so far is done. Takes no lock, since finalisers call it."""
        if self._finished < self._step:
            self._held.append((self._step, owner))

    def load(self, module: bytes, parallel: bool) -> Runner:
        with self._lock, self._current():
            function = self.queue.load(module)

        def run(memories: Iterable[Memory], numbers: Sequence[int]) -> None:
            self._submit(function, [memory.buffer for memory in memories], numbers, is_kernel=True)

        return run

    def allocate(self, nbytes: int) -> Allocation:
        size = _size_class(nbytes)
        try:
            pool = self._idle[size]
            return Allocation(pool.pop(), pool)
        except (KeyError, IndexError):
            pass
        if self._lent:
            self._reclaim_lent()
            return self.allocate(nbytes)
        if self._kind == "vulkan" and size > VULKAN_MAX_BYTES:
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

    def borrow(self, address: int, nbytes: int, owner: object) -> Allocation:
        return Borrowed(self._buffer_at(address, round_up(nbytes, self.alignment)), address, owner, self)

    def lend(self, memory: Memory) -> int:
        if memory.address is None:
            memory._pool, memory.address = self._lent, self.queue.address_of(memory.buffer)
        self.synchronize()
        return memory.address

    def _reclaim_lent(self) -> None:
        """A library drops an array as soon as it has queued its last work on it, on a stream unknown to us."""
        with self._lock:
            if returned := [self._lent.popleft() for _ in range(len(self._lent))]:
                self._streams.wait_for_all()
            for buffer in returned:
                self._idle[buffer.byte_length()].append(buffer)

    def wait_for_default_stream(self) -> None:
        self._streams.wait_for_default()

    def release_idle(self) -> None:
        """Give unused buffers back to the driver."""
        with self._lock, self._current():
            self._reclaim_lent()
            if any(self._idle.values()):
                self.synchronize()
            for pool in self._idle.values():
                pool.clear()

    @functools.cached_property
    def _staging(self) -> tuple[hal.Buffer, np.ndarray]:
        with self._current():
            return self.queue.allocate_staging(STAGING_BYTES)

    def _transfer(self, source: hal.Buffer, start: int, target: hal.Buffer, at: int, nbytes: int) -> None:
        self._staging_in_use = True
        self._submit(self.queue.copy, source, start, target, at, nbytes)
        self._wait(self._step)
        self._staging_in_use = False

    def upload(self, data: np.ndarray) -> Allocation:
        memory = self.allocate(data.size)
        with self._lock:
            if self._staging_in_use:  # By a transfer that Ctrl-C cut short.
                self.synchronize()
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
            if self._submitted < self._step:  # The last submission failed, or Ctrl-C cut it short.
                self._submit(self.queue.barrier)
            step = self._step
        self._wait(step)
