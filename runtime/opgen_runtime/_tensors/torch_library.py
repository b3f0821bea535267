"""PyTorch's tensors, read directly, which is several times faster than through a capsule."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._arrays import DTYPES, View, with_huge_pages
from .._devices import Cpu, Launcher, Profiler, openmp_launcher
from .._errors import InvalidArgument, Unimplemented
from .libraries import OpenLibrary, Placement, device_number

_MAX_PLACEMENTS = 4096
_ALIGNMENT_MASK = 15


class Torch(OpenLibrary):
    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        self._theirs = {dtype: getattr(torch, dtype.name) for dtype in DTYPES.values() if hasattr(torch, dtype.name)}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self._forward = torch.autograd.forward_ad
        self._gpu = "rocm" if torch.version.hip else "cuda"
        self._placements: dict[tuple, tuple[Placement, int, int]] = {}
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        self.address = torch.Tensor.data_ptr

    def device_name(self, device: Any) -> str:
        """Our name for a `torch.device`."""
        if device.type not in ("cpu", "cuda"):
            raise BufferError(f"it is on {device}, not the CPU, CUDA or ROCm")
        return "cpu" if device.type == "cpu" else f"{self._gpu}:{device.index or 0}"

    def locate(self, name: str, array: Any) -> tuple[Placement, int, Any]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise InvalidArgument(f"{name} requires grad; detach it, or for gradients use the functions of opgen.torch")
        if self._forward._current_level >= 0 and self._forward.unpack_dual(array).tangent is not None:
            raise Unimplemented(f"{name} has a tangent, and opgen has no forward-mode differentiation")
        if type(array) in self._plain_types:
            try:
                address = array.data_ptr()
                key = array.shape, array.stride(), array.dtype, array.device, address & _ALIGNMENT_MASK
                placement, offset, itemsize = self._placements[key]
                if address != array.storage_offset() * itemsize and not array.is_neg():  # Else it has no memory.
                    return placement, address - offset, array
            except (KeyError, RuntimeError):
                pass
        return self._examine(name, array)

    def _examine(self, name: str, array: Any) -> tuple[Placement, int, Any]:
        if (dtype := self._ours.get(array.dtype)) is None:
            raise Unimplemented(f"{name} has type {array.dtype}, which opgen does not support")
        device = self.device_name(array.device)
        if array.layout is not self._torch.strided:
            raise BufferError(f"it has the layout {array.layout}; make it dense")
        # The memory of these two does not hold their values.
        lazy = array.is_neg() or array._is_zerotensor()
        if lazy:
            array = array.clone()
        storage, address = array.untyped_storage(), array.data_ptr()
        if array.numel() and not (address and storage.nbytes()):
            raise BufferError("it has no memory of its own; under torch.compile and the like, use opgen.torch")
        placement, base = self.place(device, address, tuple(array.shape), dtype, array.stride(), not lazy)
        if not lazy:
            if len(self._placements) >= _MAX_PLACEMENTS:
                self._placements.clear()
            key = array.shape, array.stride(), array.dtype, array.device, address & _ALIGNMENT_MASK
            self._placements[key] = placement, address - base, dtype.itemsize
        return placement, base, array

    def stream(self, device: str) -> Callable[[], int]:
        return functools.partial(self._torch._C._cuda_getCurrentRawStream, device_number(device))

    def _empty(self, device: str, shape: tuple, steps: tuple, dtype: Any) -> Any:
        """By the functions that torch.compile's code calls, which skip the dispatcher."""
        native = self._torch._C
        if device == "cpu":
            return native._dynamo.guards._empty_strided_cpu(shape, steps, dtype)
        if native._cuda_getDevice() == (number := device_number(device)):
            return native._dynamo.guards._empty_strided_cuda(shape, steps, dtype)
        return self._torch.empty_strided(shape, steps, dtype=dtype, device=self._torch.device("cuda", number))

    def allocator(self, view: View, device: str) -> Callable[[], Any]:
        steps = tuple(stride // view.dtype.itemsize for stride in view.strides)
        arguments, native = (view.shape, steps, self._theirs[view.dtype]), self._torch._C
        if device == "cpu":
            empty = functools.partial(native._dynamo.guards._empty_strided_cpu, *arguments)
            return with_huge_pages(empty, self.address, view.size * view.dtype.itemsize)
        here = functools.partial(native._dynamo.guards._empty_strided_cuda, *arguments)
        current, number = native._cuda_getDevice, device_number(device)
        return lambda: here() if current() == number else self._empty(device, *arguments)

    def allocate(self, device: str, nbytes: int) -> tuple[int, Any]:
        memory = self._empty(device, (nbytes,), (1,), self._torch.uint8)
        return memory.data_ptr(), memory

    def cpu_launcher(self, cpu: Cpu) -> Launcher:
        torch = self._torch
        if sys.platform != "linux":
            return cpu
        profiler = Profiler(torch._C._autograd._profiler_enabled, torch._C._profiler._RecordFunctionFast)
        return openmp_launcher(cpu, torch._C.__file__, torch.get_num_threads, profiler)

    def adopt(self, tensor: Any, like: Any) -> Any:
        return self._torch.from_dlpack(tensor)

    def will_write(self, array: Any) -> None:
        # Autograd then notices if it had saved the old values.
        self._torch.autograd.graph.increment_version(array)

    def movable_storage(self, owner: Any) -> "Storage":
        return Storage(owner)


class Storage:
    """`resize_` and `share_memory_` move a tensor's storage, and free the memory that it had."""

    def __init__(self, tensor: Any) -> None:
        self._storage = tensor.untyped_storage()
        self.address, self.nbytes = self._storage.data_ptr, self._storage.nbytes

    def pin(self) -> None:
        """Have torch refuse to resize host memory from now on, as it does once NumPy has seen it."""
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()
