"""A GPU whose work goes through IREE's queue: any Vulkan device, and CUDA or ROCm on request."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from . import hal
from .base import Command, Memory, Play, Runner, in_turn
from .gpu import WINDOW, Allocation, Gpu, buffer_of, is_shared
from .recording import KEPT_RECORDINGS, Module, Script, is_for_recording, one_by_one
from .streams import Streams
from .targets import Target

STAGING_BYTES = 16 << 20
LONG_SEQUENCE = 64
# A thread that sleeps in Vulkan's driver wakes about 0.2 ms late.
POLL_SECONDS = 0.005


class QueueGpu(Gpu):
    def __init__(
        self,
        name: str,
        model: str,
        driver: str,
        targets: tuple[Target, ...],
        queue: hal.Queue,
        streams: Streams | None = None,
    ) -> None:
        super().__init__(name, model, driver, targets, queue, streams or Streams())
        self._timeline = queue.timeline()
        # The latest submission: its step, its fence, and the latest step that had to wait for a fence.
        self._latest = collections.deque([(None, (0, hal.NO_FENCE, 0))], 1)
        self._unused_modules: list[hal.Function] = []
        self._staging_in_use = False
        # A driver in software needs the cores that polling or a second submission would take.
        self._is_vulkan_chip = self._kind == "vulkan" and targets[0].arch != "llvmpipe"
        self._recorded = functools.lru_cache(KEPT_RECORDINGS)(lambda script, buffers: script.record(queue, buffers))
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
    def _step(self) -> int:  # type: ignore[override]
        return self._latest[0][1][0] if self._latest else 0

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

    def _reach(self, step: int) -> int:
        if self._is_vulkan_chip:
            self._timeline.poll(step, POLL_SECONDS)
        self._timeline.wait(step)
        return step

    def _forget_buffers(self) -> None:
        self._recorded.cache_clear()

    def load(self, module: bytes, parallel: bool) -> Module:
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
        return Module(run, function.recorder())

    def load_main(self, module: bytes) -> Runner:
        main = self.load(module, False).run

        def run(memories: Iterable[Memory], numbers: Sequence[int]) -> None:
            self.synchronize()
            with self.streams.current():
                main(memories, numbers)

        return run

    def sequence(self, commands: Sequence[Command]) -> Play:
        if not is_for_recording(commands):
            return one_by_one(self, commands, self._tail)
        if not self._is_vulkan_chip or len(commands) < LONG_SEQUENCE:
            return self._in_one_buffer(commands)
        head = len(commands) // 6  # The device works on these while IREE hands the rest to the driver.
        return in_turn([self._in_one_buffer(commands[:head]), self._in_one_buffer(commands[head:])])

    def _in_one_buffer(self, commands: Sequence[Command]) -> Play:
        script = Script(commands)

        def play(memories: Sequence[Memory]) -> None:
            recording = self._recorded(script, tuple(map(buffer_of, memories)))
            self._submit(self.queue.execute, recording, shared=any(map(is_shared, memories)), is_kernel=True)

        return play

    def _tail(self, memory: Allocation, offset: int) -> Allocation:
        return Allocation(self.queue.tail(memory.buffer, offset), None, memory.address)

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

    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        with self._lock:
            buffer, mapped = self._staging
            shared = memory.address is not None  # Then another tensor over it may have been the output.
            for at in range(0, into.size or 1, STAGING_BYTES):
                if (piece := into[at : at + STAGING_BYTES]).size:
                    self._transfer(memory.buffer, start + at, buffer, 0, piece.size, shared)
                self._raise_faults(memory, of_thread=shared)
                piece[:] = mapped[: piece.size]

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        shared = source.address is not None or target.address is not None
        self._submit(self.queue.copy, source.buffer, start, target.buffer, at, nbytes, shared=shared)

    def synchronize(self) -> None:
        super().synchronize()
        if self._unused_modules:
            with self.streams.beside_captures():
                self._unused_modules.clear()
