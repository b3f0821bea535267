"""The one module that touches IREE's runtime."""

import collections
import contextlib
import copy
import ctypes
import functools
import operator
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from iree import runtime as iree
from iree.runtime.version import VERSION

from .._arrays import BareCapsules, host_bytes, read_capsule
from .._errors import DeviceError
from .._fork import no_fork
from . import shutdown
from .base import Copy

_MEMORY, _USAGE = iree.MemoryType, iree.BufferUsage
_DEFAULT_USAGE = int(_USAGE.DEFAULT)
_HOST_MEMORY = int(_MEMORY.HOST_LOCAL) | int(_MEMORY.DEVICE_VISIBLE)
_HOST_USAGE = _DEFAULT_USAGE | int(_USAGE.MAPPING)
_ALL_THAT_FOLLOWS = ctypes.c_uint8 * 2**48
_IREE_ERRORS = (RuntimeError, ValueError, NotImplementedError, IndexError, MemoryError)
# As in IREE's command_buffer.h, and in the calls that main.mlir.j2 makes.
_REUSABLE, _CATEGORIES, _ANY_QUEUE, _BARRIER = 0, 3, -1, (28, 13, 0)

Buffer = Any
Fence = Any
# Queues work when called. It is native code throughout, so Ctrl-C falls before it or after it.
Submission = Callable[[], Any]
# A module's `record`, which takes a list of arguments and one for results.
Recorder = Callable[[Any, Any], None]
NO_FENCE: Fence = iree.HalFence(0)


def runtime_version() -> str:
    """Without the build's suffix. The package's metadata says the same, but its reader is slow to import."""
    return VERSION.partition("rc")[0]


def _failure(doing: str, error: Exception) -> DeviceError:
    # IREE's messages start with the path of its own source file.
    return DeviceError(f"{doing}: {str(error).split(';', 1)[-1].strip()}")


@contextlib.contextmanager
def _reporting(doing: str) -> Iterator[None]:
    if shutdown.begun:
        shutdown.stop_other_thread()
    try:
        yield
    except _IREE_ERRORS as error:
        raise _failure(doing, error) from None


@functools.cache
def _instance() -> Any:
    return iree.VmInstance()


_instance()  # Registers the types that argument lists hold.
# A forked child keeps its parent's devices on purpose, which would be reported at length when it exits.
iree._binding.disable_leak_checker()
_NO_RESULTS = iree.VmVariantList(0)


def _listed(values: Sequence[Any]) -> Any:
    listed = iree.VmVariantList(len(values))
    push_int, push_ref = listed.push_int, listed.push_ref
    for value in values:
        (push_int if isinstance(value, int) else push_ref)(value)
    return listed


def set_cpu_threads(count: int) -> None:
    """Takes effect for drivers made afterwards."""
    iree.flags.parse_flags(f"--task_topology_group_count={count}")


def set_hip_library(name: str) -> None:
    iree.flags.parse_flags(f"--hip_dylib_path=file:{name}")


def submit(submission: Submission, log: collections.deque, record: object) -> None:
    """Queue work, and append (None, record) to the log if and only if that happened, whenever Ctrl-C falls."""
    if shutdown.begun:
        shutdown.stop_other_thread()
    try:
        log.extend(zip(map(operator.call, (submission,)), (record,)))  # Python runs no signal handler within this.
    except _IREE_ERRORS as error:
        raise _failure("the device failed", error) from None


class Driver:
    def __init__(self, name: str) -> None:
        with _reporting(f"the {name} driver does not load"):
            self._driver = iree._binding.create_hal_driver(name)  # Not the cached one, which a fork would share.
            self._devices = self._driver.query_available_devices()

    def device_names(self) -> list[str]:
        return [device["name"] for device in self._devices]

    def facts(self, number: int) -> dict[str, str]:
        """The `key: value` lines of IREE's report on a device."""
        with _reporting("the device does not describe itself"):
            report = self._driver.dump_device_info(self._devices[number]["device_id"])
        pairs = (line.removeprefix("- ").partition(": ") for line in report.splitlines())
        return {key: value for key, _, value in pairs}

    def open(self, number: int) -> "Queue":
        with _reporting("the device does not open"):
            return Queue(self._driver.create_device(self._devices[number]))


class Function:
    """The `main` of a loaded module."""

    def __init__(self, context: Any, module: Any, allocator: Any, at: Callable[[int], Buffer]) -> None:
        self._import, self._at = allocator.import_host_allocation, at
        self._invoke, self._module, self._function = context.invoke, module, module.lookup_function("main")
        self._no_results = iree.VmVariantList(0)

    def twin(self, name: str) -> "Function | None":
        """Another function of the module, if it has one of that name."""
        twin = copy.copy(self)
        twin._function = self._module.lookup_function(name)
        return None if twin._function is None else twin

    def recorder(self, name: str = "record") -> Recorder | None:
        function = self._module.lookup_function(name)
        return None if function is None else functools.partial(self._invoke, function)

    def __call__(self, buffers: Sequence[Buffer], numbers: Sequence[int], fences: Sequence[Fence] = ()) -> Submission:
        return functools.partial(self._invoke, self._function, _listed((*buffers, *numbers, *fences)), self._no_results)

    def on_arrays(self, arrays: Iterable[Any], numbers: Sequence[int]) -> None:
        """Call on NumPy's arrays, which only the buffer objects keep alive, or on addresses."""
        # Not by way of __call__: this is most of what a small call costs.
        arguments, buffers = iree.VmVariantList(len(numbers) + 8), []
        import_array, push_ref, push_int = self._import, arguments.push_ref, arguments.push_int
        for array in arrays:
            if type(array) is int:
                buffer = self._at(array)
            else:
                buffer = import_array(array if array.flags.carray else host_bytes(array), _HOST_MEMORY, _HOST_USAGE)
            buffers.append(buffer)
            push_ref(buffer)
        for number in numbers:
            push_int(number)
        if shutdown.begun:
            shutdown.stop_other_thread()
        try:
            self._invoke(self._function, arguments, self._no_results)
        except _IREE_ERRORS as error:
            raise _failure("a kernel failed", error) from None


class CommandBuffer:
    """A command buffer, which holds its buffers and its kernels but not its device."""

    def __init__(self, queue: "Queue", commands: Any) -> None:
        self._queue, self.commands = queue, commands

    def __del__(self) -> None:
        self.commands = None  # Before the device.


class Timeline:
    """A counter that the device advances."""

    def __init__(self, semaphore: Any) -> None:
        self._semaphore = semaphore

    def fence(self, step: int) -> Fence:
        return iree.HalFence.create_at(self._semaphore, step)

    def poll(self, step: int, seconds: float) -> None:
        """Watch for a step for at most so long, without sleeping. IREE leaks a little at each wait that times out."""
        end = time.monotonic() + seconds
        with _reporting("the device failed"):
            while self._semaphore.query() < step and time.monotonic() < end:
                select.select((), (), (), 0)  # Lets Python's other threads run.

    def wait(self, step: int) -> None:
        # Short waits let Ctrl-C through.
        reached = False
        while not reached:
            with _reporting("the device failed"):
                reached = self._semaphore.wait(step, timeout=200_000_000)


class Queue:
    """An open device."""

    def __init__(self, device: Any) -> None:
        self._device, self._allocator = device, device.allocator
        self._hal_module = iree.create_hal_module(_instance(), device)
        self._invoke = iree.VmContext(_instance(), [self._hal_module]).invoke
        self._imports = functools.cache(self._hal_module.lookup_function)
        self._device_ref = self._result("devices.get", 0)
        self._capsules, self._capsule_lock = BareCapsules(), threading.Lock()
        # Such a buffer owns nothing and its length is never used, so it serves whatever lies at its address later.
        import_array = self._allocator.import_host_allocation
        self.host_buffer = functools.lru_cache(1024)(
            lambda address: import_array(_ALL_THAT_FOLLOWS.from_address(address or 1), _HOST_MEMORY, _HOST_USAGE)
        )

    def load(self, module: bytes) -> Function:
        with _reporting("the module does not load"), no_fork:
            loaded = iree.VmModule.copy_buffer(_instance(), module)
            context = iree.VmContext(_instance(), [self._hal_module, loaded])
            return Function(context, loaded, self._allocator, self.host_buffer)

    def _call(self, name: str, *values: Any) -> Callable[[], Any]:
        """A call of one of the functions that modules import from IREE, which do more than its Python classes."""
        results = iree.VmVariantList(1)
        return functools.partial(self._invoke, self._imports(name), _listed(values), results)

    def _result(self, name: str, *values: Any) -> Any:
        (call := self._call(name, *values))()
        return call.args[2].get_as_ref(0)  # type: ignore[attr-defined]

    def tail(self, buffer: Buffer, offset: int) -> Buffer:
        """All of a buffer from an offset on."""
        with _reporting("a binding lies outside its memory"):
            return self._result("buffer.subspan", buffer, offset, buffer.byte_length() - offset).deref(iree.HalBuffer)

    def record(self, steps: Iterable[Recorder | Copy], table: bytes, buffers: Sequence[Buffer]) -> "CommandBuffer":
        """A command buffer that can be run any number of times. The recorders read the table one after another."""
        with _reporting("cannot record the call's commands"):
            made = self._result("command_buffer.create", self._device_ref, _REUSABLE, _CATEGORIES, _ANY_QUEUE, 0)
            commands, cursor = made.deref(iree.HalCommandBuffer), iree.VmBuffer(len(table), 8)
            memoryview(cursor)[:] = table
            arguments = _listed((commands, cursor, _listed(buffers)))
            for step in steps:
                if isinstance(step, Copy):
                    (source, start), (target, at), nbytes = step
                    commands.copy(buffers[source], buffers[target], start, at, nbytes)
                    self._call("command_buffer.execution_barrier", commands, *_BARRIER)()
                else:
                    step(arguments, _NO_RESULTS)
            commands.end()
            return CommandBuffer(self, commands)

    def execute(self, recording: "CommandBuffer", fences: Sequence[Fence]) -> Submission:
        return self._call("device.queue.execute", self._device_ref, _ANY_QUEUE, *fences, recording.commands, 0)

    def finish(self, prepare: Callable[[Sequence[Fence]], Submission]) -> None:
        """Queue work and wait for it. Ctrl-C cannot fall in between, and free memory that the work uses."""
        if shutdown.begun:
            shutdown.stop_other_thread()
        try:
            signal = iree.HalFence.create_at(self._device.create_semaphore(0), 1)
            collections.deque(map(operator.call, (prepare((NO_FENCE, signal)), signal.wait)), 0)
        except _IREE_ERRORS as error:
            raise _failure("a kernel failed", error) from None

    def buffer_at(self, address: int, nbytes: int) -> Buffer:
        """A buffer over device memory that it does not own."""
        with _reporting("cannot use the array's memory"), self._capsule_lock:
            return self._device.from_dlpack_capsule(self._capsules.make(address, nbytes)).get_buffer()

    def address_of(self, buffer: Buffer) -> int:
        with _reporting("cannot share the tensor's memory"):
            view = iree.HalBufferView(buffer, [buffer.byte_length()], int(iree.HalElementType.UINT_8))
            return read_capsule(self._device.create_dlpack_capsule(view, 1, 0)).address

    def allocate(self, nbytes: int) -> Buffer:
        with _reporting(f"cannot allocate {nbytes:,} bytes"):
            return self._allocator.allocate_buffer(int(_MEMORY.DEVICE_LOCAL), _DEFAULT_USAGE, nbytes)

    def freed_bytes(self) -> int:
        """How much device memory has gone back to the driver so far."""
        return self._allocator.statistics["device_bytes_freed"]

    def allocate_staging(self, nbytes: int) -> tuple[Buffer, np.ndarray]:
        """Host memory that the device can copy from and to, and its bytes."""
        memory = _HOST_MEMORY | int(_MEMORY.HOST_CACHED)
        with _reporting(f"cannot allocate {nbytes:,} bytes of host memory"):
            buffer = self._allocator.allocate_buffer(memory, _HOST_USAGE, nbytes)
            return buffer, buffer.map().asarray([nbytes], np.dtype(np.uint8))

    def timeline(self) -> Timeline:
        return Timeline(self._device.create_semaphore(0))

    def copy(
        self, source: Buffer, start: int, target: Buffer, at: int, nbytes: int, fences: Sequence[Fence]
    ) -> Submission:
        with _reporting("a copy failed"):
            commands = iree.HalCommandBuffer(self._device)
            commands.copy(source, target, start, at, nbytes, end=True)
        return functools.partial(self._device.queue_execute, commands, *fences)
