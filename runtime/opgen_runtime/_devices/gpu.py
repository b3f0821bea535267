"""A GPU. Calls are queued and return at once; only reading data waits."""

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from .._arrays import host_bytes
from .._errors import DeviceError, Unimplemented
from .._extents import round_up
from .._faults import STATUS_BYTES
from . import hal
from .base import Device, Memory, Run, Runner
from .constants import Constants
from .receipts import Receipt, Receipts, Status
from .streams import Streams
from .targets import Target

STAGING_BYTES = 16 << 20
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


@functools.lru_cache(4096)
def size_class(nbytes: int) -> int:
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
        self.queue, self.streams = queue, streams or Streams()
        self._lock = threading.RLock()
        self._idle: dict[int, collections.deque] = {}
        self._timeline = queue.timeline()
        # The latest submission: its step, its fence, and the latest step that had to wait for a fence.
        self._latest = collections.deque([(None, (0, hal.NO_FENCE, 0))], 1)
        self.finished = self._released_bytes = 0
        # What keeps the order with launches on other libraries' streams: the latest step that uses memory which
        # they can reach, and whether there were such launches since the last wait for them.
        self.shared_step, self.streams_are_busy = 0, False
        # Buffers that another library's streams may still be using, and owners of memory that our queue may.
        self._lent: collections.deque[hal.Buffer] = collections.deque()
        self._held: collections.deque[tuple[int, object]] = collections.deque()
        self._buffer_at = functools.lru_cache(1024)(self._import)
        self._unused_modules: list[hal.Function] = []
        self._staging_in_use = False
        self._constants = Constants(lambda data, place: self.upload(np.frombuffer(data, np.uint8)))
        self._receipts = Receipts()
        self._kind = targets[0].kind
        if self._kind == "rocm":  # IREE's HIP driver changes the thread's device in these too.
            self._submit, self._wait = self._on_device(self._submit), self._on_device(self._wait)  # type: ignore

    def __del__(self) -> None:
        # A semaphore does not keep its device open, and crashes if it is freed after it.
        self._latest = self._timeline = None  # type: ignore[assignment]

    def _on_device(self, method: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: object, **keywords: object) -> None:
            with self.streams.current():
                method(*arguments, **keywords)

        return guarded

    @property
    def _step(self) -> int:
        return self._latest[0][1][0]

    def _submit(
        self, prepare: Callable[..., hal.Submission], *arguments: object, shared: bool, is_kernel: bool = False
    ) -> None:
        """A kernel waits for no fence, which would cost more than many kernels take.

        IREE feeds CUDA through one stream, which keeps the order. On Vulkan the barrier that ends each
        kernel holds back the next, so only copies need fences.
        """
        with self._lock:
            step, reached, last_fenced = self._latest[0][1]
            step += 1
            if shared:
                self._wait_for_streams()
                self.shared_step = step
            fenced = self._kind == "rocm" or (self._kind == "vulkan" and not is_kernel)
            if not fenced and self.finished < last_fenced:
                self._wait(last_fenced)
            signal = self._timeline.fence(step)
            submission = prepare(*arguments, (reached if fenced else hal.NO_FENCE, signal))
            hal.submit(submission, self._latest, (step, signal, step if fenced else last_fenced))
            if step % WINDOW == 0:
                self._wait(step - WINDOW)

    def _wait(self, step: int) -> None:
        """Wait for a step, and let go of what only the work up to it needed."""
        if self.finished < step:
            self._timeline.wait(step)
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
        if self._latest and self.finished < self._step:
            self._held.append((self._step, owner))

    def load(self, module: bytes, parallel: bool) -> Runner:
        with self._lock, self.streams.beside_captures():
            function = self.queue.load(module)

        def run(memories: Iterable[Memory], numbers: Sequence[int]) -> None:
            buffers, shared = [], False
            for memory in memories:
                buffers.append(memory.buffer)
                shared = shared or memory.address is not None
            self._submit(function, buffers, numbers, shared=shared, is_kernel=True)

        # Unloading spoils the capture of a graph, and the garbage collector may run during one.
        weakref.finalize(run, self._unused_modules.append, function).atexit = False
        return run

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

    def _from(self, memory: Memory, offset: int) -> Memory:
        return Allocation(self.queue.subspan(memory.buffer, offset), None, memory.address)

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
        with self.streams.current():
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

    def lend(self, memory: Memory) -> int:
        if memory.address is None:
            with self.streams.current():
                memory._pool, memory.address = self._lent, self.queue.address_of(memory.buffer)
        self.finish(memory)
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
            for size, pool in self._idle.items():
                self._released_bytes += size * len(pool)
                pool.clear()

    @functools.cached_property
    def _staging(self) -> tuple[hal.Buffer, np.ndarray]:
        with self.streams.current():
            return self.queue.allocate_staging(STAGING_BYTES)

    def _transfer(
        self, source: hal.Buffer, start: int, target: hal.Buffer, at: int, nbytes: int, shared: bool = False
    ) -> None:
        self._staging_in_use = True
        self._submit(self.queue.copy, source, start, target, at, nbytes, shared=shared)
        self._wait(self._step)
        self._staging_in_use = False

    def upload(self, data: np.ndarray) -> Allocation:
        memory = self.allocate(data.size)
        with self._lock:
            if self._staging_in_use:  # By a transfer that Ctrl-C cut short.
                self._wait(self._step)
            buffer, mapped = self._staging
            for at in range(0, data.size, STAGING_BYTES):
                piece = data[at : at + STAGING_BYTES]
                mapped[: piece.size] = piece
                self._transfer(buffer, 0, memory.buffer, at, piece.size)
        return memory

    def constant(self, array: np.ndarray) -> Allocation:
        """An upload waits for the queue, and would stall every call."""
        return self._constants.get(array) or self.upload(host_bytes(array))

    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        with self._lock:
            buffer, mapped = self._staging
            is_shared = memory.address is not None  # Then another tensor over it may have been the output.
            for at in range(0, into.size or 1, STAGING_BYTES):
                if (piece := into[at : at + STAGING_BYTES]).size:
                    self._transfer(memory.buffer, start + at, buffer, 0, piece.size, is_shared)
                self._raise_faults(memory, of_thread=is_shared)
                piece[:] = mapped[: piece.size]

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        shared = source.address is not None or target.address is not None
        self._submit(self.queue.copy, source.buffer, start, target.buffer, at, nbytes, shared=shared)

    def synchronize(self) -> None:
        with self._lock:
            self._wait_for_streams()
        self._wait(self._step)
        if self._unused_modules:
            with self.streams.beside_captures():
                self._unused_modules.clear()
