"""Launching IREE's kernels on another library's stream, in that library's memory. Nothing here waits for it."""

import collections
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays import host_bytes
from .._errors import DeviceError
from .._extents import round_up
from .._faults import TRAPPING_STATUS
from .base import Launcher, Memory, Run, Runner
from .constants import Constants
from .executables import Export, read_exports
from .gpu import Gpu, size_class
from .streams import Vendor

# Freeing waits for the device, so the memory of forgotten constants is reused until there is this much of it.
IDLE_BYTES = 64 << 20
_PER_THREAD_STREAM = 2
_MAX_THREADS = 2**32 - 2**16  # Of one launch, in HIP; and whole clusters of any size.


class Held(int):
    """An address that keeps its memory."""

    owner: Any


class _Block(int):
    """The address of a constant. Work on its stream may still read it, but the next upload is queued behind that."""

    pool: collections.deque

    def __del__(self) -> None:
        self.pool.append(int(self))


class _Arguments:
    """The arguments of a module's launches, laid out for the driver. One thread uses them at a time."""

    def __init__(self, exports: Sequence[Export], functions: Sequence[ctypes.c_void_p]) -> None:
        self._kernels = [*zip(exports, functions)]
        bindings, constants = exports[0].bindings, exports[0].constants
        values = (ctypes.c_uint64 * (bindings + constants))()
        offsets = [*range(0, 8 * bindings, 8), *range(8 * bindings, 8 * bindings + 4 * constants, 4)]
        pointers = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(values) + at for at in offsets))
        self._pointers = ctypes.byref(pointers)
        self.set_bindings = functools.partial(struct.Struct(f"={bindings}Q").pack_into, values, 0)
        self._set_words = functools.partial(struct.Struct(f"={constants - 1}i").pack_into, values, 8 * bindings + 4)
        self.first_group = memoryview(values).cast("B").cast("I")[2 * bindings :]
        self.stream, self.handle = ctypes.c_void_p(), 0
        self.current = memoryview(bytearray(8)).cast("Q")
        self.current_pointer = ctypes.byref(ctypes.c_uint64.from_buffer(self.current))
        self.numbers: Sequence[int] = ()
        self.launches: list[tuple[int, tuple]] = []

    def set_numbers(self, numbers: Sequence[int]) -> None:
        """Do with them what the module's `main` does."""
        count = len(self._kernels)
        self._set_words(*numbers[count + 1 :])
        if numbers[: count + 1] != self.numbers[: count + 1]:
            self.launches = []
            for (export, function), groups in zip(self._kernels, numbers):
                limit = min(numbers[count], _MAX_THREADS // export.block[0])
                rest = (1, 1, *export.block, export.shared_bytes, self.stream, self._pointers, None)
                self.launches += [(at, (function, min(limit, groups - at), *rest)) for at in range(0, groups, limit)]
        self.numbers = numbers


@functools.cache
def _loaded(vendor: Vendor, module: bytes) -> tuple[list[Export], list[ctypes.c_void_p]]:
    """Never unloaded, since a captured graph may launch it at any time."""
    exports = [it if vendor.has_dynamic_shared_memory else it._replace(shared_bytes=0) for it in read_exports(module)]
    with vendor.beside_captures():
        images = {image: vendor.load(image) for image in {it.image for it in exports}}
        return exports, [vendor.function(images[it.image], it.name, it.shared_bytes) for it in exports]


class StreamLauncher(Launcher):
    """Its memory is an address. `stream` gives the library's current stream, and `allocate` uses its allocator."""

    def __init__(self, gpu: Gpu, stream: Callable[[], int], allocate: Callable[[int], tuple[int, Any]]) -> None:
        assert isinstance(gpu.streams, Vendor)
        self._gpu, self._vendor, self._stream, self._allocate = gpu, gpu.streams, stream, allocate
        self._constants, self._lock = Constants(self._upload), threading.Lock()
        self._idle: dict[tuple[tuple, int], collections.deque] = {}
        self._trapping = 0

    def load(self, module: bytes, parallel: bool) -> Runner:
        gpu, vendor, current_stream = self._gpu, self._vendor, self._stream
        exports, functions = _loaded(vendor, module)
        launch, read_current, identity = vendor.launch, vendor.read_current, vendor.identity
        spare: list[_Arguments] = []

        def run(memories: Iterable[Memory], numbers: Sequence[int], entered: bool = False) -> None:
            try:
                arguments = spare.pop()
            except IndexError:
                arguments = _Arguments(exports, functions)
            if not entered and (read_current(arguments.current_pointer) or arguments.current[0] != identity):
                spare.append(arguments)
                with vendor.current():
                    return run(memories, numbers, True)
            if gpu.finished < gpu.shared_step:
                gpu.finish_shared_work()
            if numbers is not arguments.numbers:
                arguments.set_numbers(numbers)
            arguments.set_bindings(*memories)
            if (handle := current_stream()) != arguments.handle:
                arguments.stream.value = arguments.handle = handle
            try:
                for first_group, values in arguments.launches:
                    arguments.first_group[0] = first_group
                    if status := launch(*values):
                        raise DeviceError(f"a kernel could not be launched: {vendor.reason(status)}")
            finally:
                gpu.streams_are_busy = True
            spare.append(arguments)

        return run

    def watching(self, run: Run, inputs: int, outputs: int, checks: bool) -> Run:
        """Nothing here learns when the library reads a result, so a fault stops the kernel, as it does in torch."""
        if not checks:
            return run
        status = self._trapping = self._trapping or self._upload(TRAPPING_STATUS, None)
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
