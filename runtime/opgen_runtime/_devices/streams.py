"""CUDA's driver and HIP's runtime, for what IREE leaves to its caller: contexts, and other libraries' streams."""

import abc
import contextlib
import ctypes
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from .._errors import DeviceError
from .._resources import host_memory
from .vendor_libraries import cuda_library, hip_library

_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_EVENT_WITHOUT_TIMING = 2
_NOT_READY = 600
_MAX_DYNAMIC_SHARED_BYTES = 8
_MOST_SHARED_BYTES_OF_A_BLOCK = 97
# From CUDA 12.3 on. The CUgraphEdgeData lets a kernel start once the workgroups before it have left.
_ADD_EDGES, _PROGRAMMATIC_EDGE = "cuGraphAddDependencies_v2", struct.pack("3B5x", 1, 0, 1)
# A kernel that does nothing, in the largest cluster that schedules have.
_CLUSTER = 8
_CLUSTER_PTX = (
    b".version 7.8\n.target sm_90\n.address_size 64\n.entry probe() .reqnctapercluster %d {ret;}\n" % _CLUSTER
)


class Streams:
    """For a device that has no context and shares no memory."""

    def current(self) -> AbstractContextManager:
        """A block within which the device is the calling thread's."""
        return contextlib.nullcontext()

    def beside_captures(self) -> AbstractContextManager:
        """As `current`, for work that is no part of a graph that may be being captured, and must not spoil it."""
        return self.current()

    def wait_for(self, stream: int) -> None:
        """Wait for a stream; 0 is the default one."""

    def wait_for_all(self) -> None:
        """Wait for every stream on the device, whoever made it."""

    def memory_bytes(self) -> int:
        return host_memory()


class Vendor(Streams, abc.ABC):
    """The two interfaces differ in names, and in how a thread chooses its device."""

    # HIP's name for each function, and then CUDA's.
    _NAMES = (
        ("hipDeviceSynchronize", "cuCtxSynchronize"),
        ("hipEventCreateWithFlags", "cuEventCreate"),
        ("hipEventDestroy", "cuEventDestroy_v2"),
        ("hipEventQuery", "cuEventQuery"),
        ("hipEventRecord", "cuEventRecord"),
        ("hipFree", "cuMemFree_v2"),
        ("hipGraphAddKernelNode", "cuGraphAddKernelNode"),
        ("hipGraphCreate", "cuGraphCreate"),
        ("hipGraphDestroy", "cuGraphDestroy"),
        ("hipGraphExecDestroy", "cuGraphExecDestroy"),
        ("hipGraphExecKernelNodeSetParams", "cuGraphExecKernelNodeSetParams"),
        ("hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags"),
        ("hipGraphLaunch", "cuGraphLaunch"),
        ("hipMalloc", "cuMemAlloc_v2"),
        ("hipMemGetInfo", "cuMemGetInfo_v2"),
        ("hipMemcpyDtoDAsync", "cuMemcpyDtoDAsync_v2"),
        ("hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2"),
        ("hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2"),
        ("hipModuleGetFunction", "cuModuleGetFunction"),
        ("hipModuleLoadData", "cuModuleLoadData"),
        ("hipStreamCreateWithFlags", "cuStreamCreate"),
        ("hipStreamDestroy", "cuStreamDestroy_v2"),
        ("hipStreamIsCapturing", "cuStreamIsCapturing"),
        ("hipStreamSynchronize", "cuStreamSynchronize"),
        ("hipThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode"),
    )

    # `read_current` writes `identity` to its argument if the device is the thread's.
    identity: int
    read_current: Any
    launch: Any
    # Whether a launch asks for its workgroup memory; a code object for HIP declares its own.
    has_dynamic_shared_memory: bool
    # Whether an update is promised to leave a graph's earlier launches alone.
    can_update_graphs: bool

    def __init__(self, library: ctypes.CDLL, names: dict[str, str]) -> None:
        self._library, self._names = library, names
        self.early_starters: set[int | None] = set()

    @abc.abstractmethod
    def reason(self, status: int) -> str: ...

    @abc.abstractmethod
    def kernel_node(self, function: int, grid: Sequence[int], block: Sequence[int], shared: int, values: int) -> bytes:
        """The structure that describes a launch to a graph."""

    def append_node(self, graph: c_void_p, last: c_void_p | None, function: c_void_p, description: bytes) -> c_void_p:
        """A launch of the function that follows the `last` node."""
        node = c_void_p()
        self.call("hipGraphAddKernelNode", byref(node), graph, last and byref(last), c_size_t(bool(last)), description)
        return node

    def call(self, name: str, *arguments: object) -> None:
        """Call the function that HIP has under this name."""
        name = self._names.get(name, name)
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"{name} failed: {self.reason(status)}")

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        mode = c_int(_CAPTURE_MODE_RELAXED)
        with self.current():
            self.call("hipThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.call("hipThreadExchangeStreamCaptureMode", byref(mode))

    def wait_for(self, stream: int) -> None:
        if self.is_capturing(stream):
            raise DeviceError(
                "this call has to wait for the GPU, which the capture of a graph does not allow; to be captured, its "
                "arrays and results must all be one library's, on the device that runs it"
            )
        with self.current():
            self.call("hipStreamSynchronize", c_void_p(stream))

    def wait_for_all(self) -> None:
        with self.current():
            self.call("hipDeviceSynchronize")

    def memory_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        with self.beside_captures():
            self.call("hipMemGetInfo", byref(free), byref(total))
        return total.value

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # The default stream cannot be captured, and asking about it fails while another one is.
            return False
        status = c_int()
        self.call("hipStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)

    def load(self, image: bytes) -> c_void_p:
        module = c_void_p()
        self.call("hipModuleLoadData", byref(module), image)
        return module

    def function(self, module: c_void_p, name: bytes, shared_bytes: int) -> c_void_p:
        function = c_void_p()
        self.call("hipModuleGetFunction", byref(function), module, name)
        return function

    def allocate(self, nbytes: int) -> int:
        address = c_void_p()
        self.call("hipMalloc", byref(address), c_size_t(nbytes))
        return address.value or 0

    def free(self, address: int) -> None:
        self.call("hipFree", c_void_p(address))

    def copy(self, source: int, target: int, nbytes: int, stream: int) -> None:
        self.call("hipMemcpyDtoDAsync", c_void_p(target), c_void_p(source), c_size_t(nbytes), c_void_p(stream))

    def upload(self, data: bytes, target: int, stream: int) -> None:
        """Memory that is not pinned has been read by the time this returns."""
        self.call("hipMemcpyHtoDAsync", c_void_p(target), data, c_size_t(len(data)), c_void_p(stream))

    def upload_now(self, data: bytes, target: int) -> None:
        """On a stream of its own, which waits for no other."""
        stream = self.new_stream()
        try:
            self.upload(data, target, stream)
            self.call("hipStreamSynchronize", c_void_p(stream))
        finally:
            self.call("hipStreamDestroy", c_void_p(stream))

    def transfer(self, name: str, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copy from or to the host with the named function, and wait."""
        try:
            self.call(name, c_void_p(target), c_void_p(source), c_size_t(nbytes), c_void_p(stream))
        finally:
            self.call("hipStreamSynchronize", c_void_p(stream))

    def new_stream(self) -> int:
        stream = c_void_p()
        self.call("hipStreamCreateWithFlags", byref(stream), _STREAM_NON_BLOCKING)
        return stream.value or 0

    def new_event(self) -> c_void_p:
        event = c_void_p()
        self.call("hipEventCreateWithFlags", byref(event), _EVENT_WITHOUT_TIMING)
        return event

    def wait_for_event(self, event: c_void_p) -> None:
        """Ctrl-C ends this wait, but none of the driver's own. A long one naps, and so ends up to 1% late."""
        query, start = getattr(self._library, self._names.get("hipEventQuery", "hipEventQuery")), time.monotonic()
        while (status := query(event)) == _NOT_READY:
            if (waited := time.monotonic() - start) > 0.01:
                time.sleep(waited / 100)
        if status:
            raise DeviceError(f"the device failed: {self.reason(status)}")

    def wait_for_queued(self, stream: int) -> None:
        event = self.new_event()
        try:
            self.call("hipEventRecord", event, c_void_p(stream))
            self.wait_for_event(event)
        finally:
            self.call("hipEventDestroy", event)


class Cuda(Vendor):
    """The device's primary context, which IREE, PyTorch, CuPy and JAX all use."""

    has_dynamic_shared_memory = can_update_graphs = True

    def __init__(self, number: int) -> None:
        super().__init__(cuda_library(), dict(self._NAMES))
        self._device, self._context = c_int(), c_void_p()
        self.call("cuDeviceGet", byref(self._device), number)
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.identity = self._context.value or 0
        self.launch = self._library.cuLaunchKernel
        # It only reads a thread's variable, which takes less time than letting other threads run.
        self.read_current = ctypes.PyDLL(self._library._name).cuCtxGetCurrent

    def reason(self, status: int) -> str:
        name, text = c_char_p(), c_char_p()
        self._library.cuGetErrorName(status, byref(name))
        self._library.cuGetErrorString(status, byref(text))
        return f"{text.value.decode()} ({name.value.decode()})" if name.value and text.value else f"error {status}"

    def kernel_node(self, function: int, grid: Sequence[int], block: Sequence[int], shared: int, values: int) -> bytes:
        return struct.pack("P7I2P", function, *grid, *block, shared, values, 0)

    def append_node(self, graph: c_void_p, last: c_void_p | None, function: c_void_p, description: bytes) -> c_void_p:
        if not (last and function.value in self.early_starters and hasattr(self._library, _ADD_EDGES)):
            return super().append_node(graph, last, function, description)
        node = super().append_node(graph, None, function, description)
        self.call(_ADD_EDGES, graph, byref(last), byref(node), _PROGRAMMATIC_EDGE, c_size_t(1))
        return node

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def load(self, image: bytes) -> c_void_p:
        """Libraries, which came with CUDA 12, are translated side by side, and modules one at a time."""
        if not hasattr(self._library, "cuLibraryLoadData"):
            return super().load(image)
        library, module = c_void_p(), c_void_p()
        self.call("cuLibraryLoadData", byref(library), image, None, None, 0, None, None, 0)
        self.call("cuLibraryGetModule", byref(module), library)
        return module

    def function(self, module: c_void_p, name: bytes, shared_bytes: int) -> c_void_p:
        function = super().function(module, name, shared_bytes)
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return function

    def fits_clusters(self) -> bool:
        """Whether a cluster runs even if each workgroup needs a whole multiprocessor. On a part of a GPU it may not."""
        shared_bytes, count = c_int(), c_int()
        with contextlib.suppress(DeviceError):
            self.call("cuDeviceGetAttribute", byref(shared_bytes), _MOST_SHARED_BYTES_OF_A_BLOCK, self._device)
            probe = self.function(self.load(_CLUSTER_PTX), b"probe", shared_bytes.value)
            # CUlaunchConfig: the grid, the block, its memory, and no stream or attributes.
            launch = struct.pack("7I2PI0P", _CLUSTER, 1, 1, 1024, 1, 1, shared_bytes.value, 0, 0, 0)
            self.call("cuOccupancyMaxActiveClusters", byref(count), probe, launch)
        return count.value > 0


class Hip(Vendor):
    has_dynamic_shared_memory = can_update_graphs = False

    def __init__(self, number: int) -> None:
        super().__init__(hip_library(), {})
        self.identity = number
        self.read_current, self.launch = self._library.hipGetDevice, self._library.hipModuleLaunchKernel

    def reason(self, status: int) -> str:
        self._library.hipGetLastError()  # Clears it, or the next library to look would take it for its own.
        name, text = self._library["hipGetErrorName"], self._library["hipGetErrorString"]
        name.restype = text.restype = c_char_p
        return f"{text(status).decode()} ({name(status).decode()})"

    def kernel_node(self, function: int, grid: Sequence[int], block: Sequence[int], shared: int, values: int) -> bytes:
        return struct.pack("3I2P3IPI0P", *block, 0, function, *grid, values, shared)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with keeping_hip_device():
            self.call("hipSetDevice", self.identity)
            yield


@contextlib.contextmanager
def keeping_hip_device() -> Iterator[None]:
    """IREE makes its own device the thread's in most calls, and leaves it so."""
    library, before = hip_library(), c_int()
    has_one = not library.hipGetDevice(byref(before))
    try:
        yield
    except DeviceError:
        library.hipGetLastError()  # From ROCm 7 on it outlasts good calls, and torch would report it as its own.
        raise
    finally:
        if has_one:
            library.hipSetDevice(before)
