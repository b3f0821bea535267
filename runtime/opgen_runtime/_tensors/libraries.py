"""Other array libraries. None is imported here: whoever passes one of its arrays has done that."""

import abc
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import DTYPES, VERSION, Shape, View, read_capsule
from .._devices import Cpu, Launcher, get_device
from .._errors import InvalidArgument, Unimplemented


class Placement:
    """All that a plan depends on of a library's array. Equal ones are shared, so that a call can find them quickly.

    The view is of memory that starts at the last aligned address before the array, and is `nbytes` long.
    """

    __slots__ = ("device", "library", "nbytes", "view", "writable")

    def __init__(self, library: "Library", device: str, view: View, writable: bool) -> None:
        self.library, self.device, self.view, self.writable = library, device, view, writable
        self.nbytes = view.bounds()[1]


_placement = functools.lru_cache(4096)(Placement)


@functools.lru_cache(4096)
def _view(shape: Shape, dtype: np.dtype, steps: Shape, remainder: int, alignment: int) -> View:
    view = View(shape, dtype, tuple(step * dtype.itemsize for step in steps)).rebased()
    return view._replace(offset=view.offset + (remainder - view.offset) % alignment) if view.size else view


class Library:
    """Any library that speaks DLPack."""

    def locate(self, name: str, array: Any) -> tuple[Placement, int, Any]:
        """The array's placement, the address that its view counts from, and what keeps its memory alive."""
        device, address, shape, dtype, steps, writable, owner = read_capsule(self._capsule(array))
        return *self.place(device, address, shape, dtype, steps, writable and self._is_mutable), owner

    _is_mutable = True

    def _capsule(self, array: Any) -> Any:
        # With no stream named, the producer makes the device's default stream wait for the array.
        try:
            return array.__dlpack__(stream=None, max_version=VERSION)
        except TypeError:  # It is older than DLPack 1.0.
            return array.__dlpack__(stream=None)

    def place(
        self, device: str, address: int, shape: Shape, dtype: np.dtype, steps: Shape, writable: bool = True
    ) -> tuple[Placement, int]:
        """The first two results of `locate`, for an array whose first element is at `address`."""
        alignment = get_device(device).alignment
        view = _view(shape, dtype, steps, address % alignment, alignment)
        return _placement(self, device, view, writable), address - view.offset

    def wait(self, device: str) -> None:
        """Block until the library's work on the arrays located so far is done."""
        get_device(device).wait_for_stream(0)

    def adopt(self, tensor: Any, like: Any) -> Any:
        """Our tensor as an array of the library, where the array API says how."""
        return like.__array_namespace__().from_dlpack(tensor) if hasattr(like, "__array_namespace__") else tensor

    def will_write(self, array: Any) -> None:
        """Prepare an array that is given as `out=`."""

    def movable_storage(self, owner: Any) -> Any:
        """The array's storage, if the library may move or shrink it while we hold it."""
        return None


class OpenLibrary(Library, abc.ABC):
    """One whose stream and allocator can be had, so that calls on its arrays run as its own do."""

    address: Callable[[Any], int]

    @abc.abstractmethod
    def stream(self, device: str) -> Callable[[], int]:
        """A function that gives the calling thread's current stream on a GPU."""

    @abc.abstractmethod
    def allocator(self, view: View, device: str) -> Callable[[], Any]:
        """A function that gives a new array with this view."""

    @abc.abstractmethod
    def allocate(self, device: str, nbytes: int) -> tuple[int, Any]:
        """An address, and what keeps it. The memory is reused in the order of the current stream."""

    def cpu_launcher(self, cpu: Cpu) -> Launcher:
        """What runs kernels on the library's own threads, if it has any."""
        return cpu

    def wait(self, device: str) -> None:
        get_device(device).wait_for_stream(self.stream(device)())


def device_number(device: str) -> int:
    return int(device.partition(":")[2])


class CuPy(OpenLibrary):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._gpu = "rocm" if self._cupy.cuda.runtime.is_hip else "cuda"
        self._dtypes = set(DTYPES.values())
        self.address = lambda array: array.data.ptr

    def locate(self, name: str, array: Any) -> tuple[Placement, int, Any]:
        data, dtype, size = array.data, array.dtype, array.itemsize
        if dtype not in self._dtypes:
            raise Unimplemented(f"{name} has type {dtype}, which opgen does not support")
        if any(stride % size for stride in array.strides):
            raise BufferError("its strides are not whole elements")
        steps = tuple([stride // size for stride in array.strides])
        return *self.place(f"{self._gpu}:{data.device_id}", data.ptr, array.shape, dtype, steps), array

    def stream(self, device: str) -> Callable[[], int]:
        current, number = self._cupy.cuda.get_current_stream, device_number(device)
        return lambda: current(number).ptr

    def _memory(self, number: int, nbytes: int) -> Any:
        cuda = self._cupy.cuda
        if cuda.runtime.getDevice() == number:
            return cuda.alloc(nbytes)
        with cuda.Device(number):
            return cuda.alloc(nbytes)

    def allocator(self, view: View, device: str) -> Callable[[], Any]:
        number, nbytes = device_number(device), view.nbytes
        return lambda: self._cupy.ndarray(view.shape, view.dtype, self._memory(number, nbytes), view.strides)

    def allocate(self, device: str, nbytes: int) -> tuple[int, Any]:
        memory = self._memory(device_number(device), nbytes)
        return memory.ptr, memory

    def adopt(self, tensor: Any, like: Any) -> Any:
        return self._cupy.from_dlpack(tensor)


class Jax(Library):
    _is_mutable = False  # Though its capsules do not say so.

    def adopt(self, tensor: Any, like: Any) -> Any:
        array = super().adopt(tensor, like)
        narrowed = array.dtype != tensor.dtype and tensor.dtype.kind in "iu"
        if narrowed and not np.array_equal(array, tensor.numpy()):
            raise InvalidArgument(f"the result does not fit in JAX's {array.dtype}; turn on jax_enable_x64")
        return array
