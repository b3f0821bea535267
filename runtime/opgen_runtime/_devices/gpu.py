"""A GPU. Calls are queued and return at once; only reading data waits."""

import abc
import collections
import functools
import operator
import threading
import time

import numpy as np

from .._arrays import host_bytes
from .._errors import DeviceError, Unimplemented
from .._extents import round_up
from .._faults import STATUS_BYTES
from . import hal
from .base import Device, Memory, Run
from .constants import Constants
from .receipts import Receipt, Receipts, Status
from .streams import Streams
from .targets import Target

# Freed buffers are kept for reuse, since asking the driver takes longer than most kernels.
IDLE_BYTES = 1 << 30
# The host runs at most two windows of launches ahead, which bounds the memory that the queue holds.
WINDOW = 64
# How long a free that IREE has put off may take.
FREEING_SECONDS = 10
VULKAN_MAX_BYTES = 2**32 - 512


class Allocation:
    """Device memory. A buffer from the pool goes back there; `address` is known once the memory is shared."""

    __slots__ = ("_pool", "address", "buffer", "receipt")

    def __init__(self, buffer: hal.Buffer, pool: collections.deque | None, address: int | None = None) -> None:
        self.buffer, self._pool, self.address = buffer, pool, address
        self.receipt: Receipt | None = None

    def __del__(self) -> None:
        # Queued work may still use the buffer, but its next user is queued behind that work.
        if self._pool is not None:
            self._pool.append(self.buffer)


class Borrowed(Allocation):
    """Another library's memory."""

    __slots__ = ("_device", "_owner")

    def __init__(self, buffer: hal.Buffer, address: int, owner: object, device: "Gpu") -> None:
        self.buffer, self._pool, self.address, self._owner, self._device = buffer, None, address, owner, device
        self.receipt = None

    def __del__(self) -> None:
        self._device.hold_until_done(self._owner)


buffer_of, is_shared = operator.attrgetter("buffer"), operator.attrgetter("address")


@functools.lru_cache(4096)
def size_class(nbytes: int) -> int:
    """Rounded up, so that ever-changing shapes share buffers and a kernel may read its last vector whole."""
    return round_up(nbytes or 1, min(max(512, (1 << nbytes.bit_length()) >> 4), 2 << 20))


class Gpu(Device):
    """Its memory, and the order of its work. A subclass submits the work, and counts each submission as a step."""

    alignment = 16
    _step: int

    def __init__(
        self, name: str, model: str, driver: str, targets: tuple[Target, ...], queue: hal.Queue, streams: Streams
    ) -> None:
        super().__init__(name, model, driver, targets)
        self.queue, self.streams = queue, streams
        self._lock = threading.RLock()
        self._idle: dict[int, collections.deque] = {}
        self.finished = self._released_bytes = 0
        # What keeps the order with launches on other libraries' streams: the latest step that uses memory which
        # they can reach, and whether there were such launches since the last wait for them.
        self.shared_step, self.streams_are_busy = 0, False
        # Buffers that another library's streams may still be using, and owners of memory that our queue may.
        self._lent: collections.deque[hal.Buffer] = collections.deque()
        self._held: collections.deque[tuple[int, object]] = collections.deque()
        self._buffer_at = functools.lru_cache(1024)(self._import)
        self._constants = Constants(lambda data, place: self._upload_bytes(data))
        self._receipts = Receipts()
        self._kind = targets[0].kind

    @functools.cached_property
    def memory_bytes(self) -> int:  # type: ignore[override]
        return self.streams.memory_bytes()

    @abc.abstractmethod
    def _reach(self, step: int) -> int:
        """Block until the device has finished a step. Gives that step, or a later one that is finished too."""

    @abc.abstractmethod
    def _forget_buffers(self) -> None:
        """Drop all that is remembered about buffers, and would keep them."""

    def _wait(self, step: int) -> None:
        """Wait for a step, and let go of what only the work up to it needed."""
        self._has_finished(self._reach(step) if self.finished < step else step)

    def _has_finished(self, step: int) -> None:
        with self._lock:
            self.finished = max(self.finished, step)
            while self._held and self._held[0][0] <= self.finished:
                self._held.popleft()

    def _wait_for_streams(self) -> None:
        if self.streams_are_busy:
            self.streams_are_busy = False  # First, since another thread may launch during the wait.
            try:
                self.streams.wait_for_all()
            except BaseException:
                self.streams_are_busy = True
                raise

    def finish_shared_work(self) -> None:
        """Wait for queued work on memory that other libraries can reach."""
        if self.finished < self.shared_step:
            with self._lock, self.streams.beside_captures():
                self.shared_step = min(self.shared_step, self._step)  # Its submission may have failed.
                self._wait(self.shared_step)

    def hold_until_done(self, owner: object) -> None:
        """Keep an object until the work queued so far is done. Takes no lock, since finalisers call it."""
        if self.finished < self._step:
            self._held.append((self._step, owner))

    def _new_status(self) -> Status:
        """It lies on the host, so reading it takes no transfer. Kernels touch it only when they find a fault."""
        with self.streams.beside_captures():
            buffer, data = self.queue.allocate_staging(STATUS_BYTES)
        data.fill(0)
        return Status(Allocation(buffer, None), data)

    def watching(self, run: Run, inputs: int, outputs: int, checks: bool) -> Run:
        receipts = self._receipts

        def watched(memories: list[Memory], scalars: object) -> None:
            if not checks and receipts.are_clear:
                return run(memories, scalars)
            with self._lock:
                receipts.settle(self.finished)
                written = memories[inputs : inputs + outputs]
                status = (receipts.spare_status() or self._new_status()) if checks else None
                receipt = receipts.open(memories[:inputs], written, status)
                try:
                    run([*memories, status.memory] if status else memories, scalars)
                finally:
                    if receipt:
                        receipts.issue(receipt, written, self._step)

        return watched

    def _raise_faults(self, memory: Memory, of_thread: bool) -> None:
        with self._lock:
            if receipt := memory and memory.receipt:
                self._wait(receipt.step)
            self._receipts.settle(self.finished)
            self._receipts.report(receipt, of_thread)

    def finish(self, memory: Memory = None) -> None:
        self.synchronize()
        self._raise_faults(memory, of_thread=True)

    def allocate(self, nbytes: int) -> Allocation:
        size = size_class(nbytes)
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
        with self._lock:
            if size + sum(kept * len(pool) for kept, pool in self._idle.items()) > IDLE_BYTES:
                self.release_idle()
            try:
                buffer = self._new_buffer(size)
            except DeviceError:
                self.release_idle()
                self._wait_for_frees()
                buffer = self._new_buffer(size)
            return Allocation(buffer, self._idle.setdefault(size, collections.deque()))

    def _new_buffer(self, size: int) -> hal.Buffer:
        with self.streams.beside_captures():
            return self.queue.allocate(size)

    def _wait_for_frees(self) -> None:
        """IREE's HIP driver frees on a thread of its own, some time after a buffer is dropped."""
        deadline = time.monotonic() + FREEING_SECONDS
        while self._kind == "rocm" and self.queue.freed_bytes() < self._released_bytes and time.monotonic() < deadline:
            time.sleep(0.001)

    def _import(self, address: int, nbytes: int) -> hal.Buffer:
        with self.streams.current():
            return self.queue.buffer_at(address, nbytes)

    def borrow(self, address: int, nbytes: int, owner: object) -> Allocation:
        return Borrowed(self._buffer_at(address, round_up(nbytes, self.alignment)), address, owner, self)

    def share(self, memory: Memory) -> int:
        if memory.address is None:
            with self.streams.current():
                memory._pool, memory.address = self._lent, self.queue.address_of(memory.buffer)
        return memory.address

    def _reclaim_lent(self) -> None:
        """A library drops an array as soon as it has queued its last work on it, on a stream unknown to us."""
        with self._lock:
            if returned := [self._lent.popleft() for _ in range(len(self._lent))]:
                self.streams.wait_for_all()
            for buffer in returned:
                self._idle[buffer.byte_length()].append(buffer)

    def wait_for_stream(self, stream: int) -> None:
        self.streams.wait_for(stream)

    def release_idle(self) -> None:
        """Give unused buffers back to the driver."""
        with self._lock, self.streams.current():
            self._reclaim_lent()
            if any(self._idle.values()):
                self.synchronize()
            self._forget_buffers()
            for size, pool in self._idle.items():
                self._released_bytes += size * len(pool)
                pool.clear()

    def _upload_bytes(self, data: bytes) -> Allocation:
        return self.upload(np.frombuffer(data, np.uint8))

    def constant(self, array: np.ndarray) -> Allocation:
        """An upload waits for the queue, and would stall every call."""
        return self._constants.get(array) or self.upload(host_bytes(array))

    def synchronize(self) -> None:
        with self._lock:
            self._wait_for_streams()
        self._wait(self._step)
