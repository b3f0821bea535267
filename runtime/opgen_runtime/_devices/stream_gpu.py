"""A CUDA or ROCm device whose work goes on a stream of opgen's own. IREE's runtime only allocates for it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_void_p

import numpy as np

from . import hal
from .base import Command, Copy, Memory, Play, Runner
from .gpu import WINDOW, Allocation, Gpu, buffer_of, is_shared
from .graphs import on_stream
from .launches import Kernels, load_kernels, load_side_by_side
from .receipts import Status
from .streams import Vendor
from .targets import Target


class StreamGpu(Gpu):
    streams: Vendor
    _step = 0

    def __init__(
        self, name: str, model: str, driver: str, targets: tuple[Target, ...], queue: hal.Queue, vendor: Vendor
    ) -> None:
        super().__init__(name, model, driver, targets, queue, vendor)
        self._stream = vendor.new_stream()
        self._address_of = functools.lru_cache(8192)(self._find_address)
        self._host_addresses: dict[hal.Buffer, int] = {}  # Kernels reach pinned memory at the same address.
        # Where the latest window of steps ended.
        self._window_event, self._window_step = vendor.new_event(), 0

    def _find_address(self, buffer: hal.Buffer) -> int:
        with self.streams.beside_captures():
            return self._host_addresses.get(buffer) or self.queue.address_of(buffer)

    def _new_status(self) -> Status:
        status = super()._new_status()
        self._host_addresses[status.memory.buffer] = status.data.ctypes.data
        return status

    def _forget_buffers(self) -> None:
        self._address_of.cache_clear()

    def _submit(self, work: Callable[[Sequence[int], int], None], memories: Sequence[Allocation]) -> None:
        addresses = [*map(self._address_of, map(buffer_of, memories))]
        with self._lock:
            step = self._step + 1
            if any(map(is_shared, memories)):
                self._wait_for_streams()
                self.shared_step = step
            try:
                work(addresses, self._stream)
            finally:
                self._step = step  # Part of the work may be queued, whatever has cut it short.
            if step % WINDOW == 0:
                self._end_window()

    def _end_window(self) -> None:
        with self.streams.beside_captures():
            self.streams.wait_for_event(self._window_event)
            self._has_finished(self._window_step)
            self.streams.call("hipEventRecord", self._window_event, c_void_p(self._stream))
            self._window_step = self._step

    def _reach(self, step: int) -> int:
        latest = self._step
        with self.streams.beside_captures():
            self.streams.wait_for_queued(self._stream)
        return latest

    def load(self, module: bytes, parallel: bool) -> Kernels:
        return load_kernels(self.streams, module)

    def load_all(self, modules: Sequence[tuple[bytes, bool]]) -> list[Kernels]:
        return load_side_by_side(self.streams, [module for module, _ in modules])

    def load_main(self, module: bytes) -> Runner:
        with self._lock, self.streams.beside_captures():
            function = self.queue.load(module)

        def run(memories: Iterable[Memory], numbers: Sequence[int]) -> None:
            with self._lock, self.streams.current():
                self.synchronize()
                self.queue.finish(functools.partial(function, [*map(buffer_of, memories)], numbers))

        return run

    def sequence(self, commands: Sequence[Command]) -> Play:
        return functools.partial(self._submit, on_stream(self.streams, commands))

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        self.sequence([Copy((0, start), (1, at), nbytes)])((source, target))

    def _transfer(self, name: str, target: int, source: int, nbytes: int) -> None:
        self._wait(self._step)  # Ctrl-C could not end this wait within the driver's copy.
        with self.streams.beside_captures():
            self.streams.transfer(name, target, source, nbytes, self._stream)

    def upload(self, data: np.ndarray) -> Allocation:
        memory, data = self.allocate(data.size), np.ascontiguousarray(data)
        if data.size:
            self._transfer("hipMemcpyHtoDAsync", self._address_of(memory.buffer), data.ctypes.data, data.size)
        return memory

    def _upload_bytes(self, data: bytes) -> Allocation:
        """These are not pinned, so nothing needs to wait for them."""
        memory = self.allocate(len(data))
        with self.streams.beside_captures():
            self._submit(lambda addresses, stream: self.streams.upload(data, addresses[0], stream), [memory])
        return memory

    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        if shared := memory.address is not None:  # Then another tensor over it may have been the output.
            with self._lock:
                self._wait_for_streams()
        self._wait(self._step)
        self._raise_faults(memory, of_thread=shared)
        if into.size:
            self._transfer("hipMemcpyDtoHAsync", into.ctypes.data, self._address_of(memory.buffer) + start, into.size)
