"""Arrays that stay on a device."""

import functools
from typing import Any

import numpy as np

from .._arrays import (
    VERSION,
    Descriptor,
    Shape,
    View,
    bytes_at,
    device_code,
    dtype_name,
    host_bytes,
    logical_array,
    make_capsule,
    strided_array,
    view_of,
)
from .._devices import Device, Memory, get_device
from .._errors import InvalidArgument, OpgenError
from .libraries import Library, library_of


class Tensor:
    """An array on a device, in any layout. Operators on tensors return at once; `numpy()` waits.

    Make one with `asarray` or `empty`.
    """

    __slots__ = ("_device", "_memory", "_view", "_writable")

    def __init__(self, view: View, memory: Memory, device: str, writable: bool = True) -> None:
        self._view = view
        self._memory = memory
        self._device = device
        self._writable = writable

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def device(self) -> str:
        return self._device

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor._of(self._view)

    @property
    def layout(self) -> str | None:
        """The format tag in plain letters, or None where only strides can say it."""
        return self.descriptor.layout

    def storage(self) -> np.ndarray:
        """A copy of the memory behind the tensor as it lies, with gaps and padding, as a flat array."""
        return self._download().view(self.dtype)

    def numpy(self) -> np.ndarray:
        """The logical array. On the CPU it shares the tensor's memory unless the layout has blocks."""
        if self._device == "cpu":
            return logical_array(self._view, self._memory)
        return logical_array(self._view.rebased(), self._download())

    def wait(self) -> "Tensor":
        """Block until the device has done all the work queued so far."""
        get_device(self._device).synchronize()
        return self

    def transpose(self, *axes: int) -> "Tensor":
        """A view with the axes in another order; reversed by default."""
        return self._derive(lambda array: array.transpose(*axes))

    def __getitem__(self, index: Any) -> "Tensor":
        """A view, by integers, slices, None and the ellipsis."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(it is None or it is ... or isinstance(it, slice | np.integer) or type(it) is int for it in parts):
            raise InvalidArgument(f"a tensor is indexed by integers and slices, not by {index!r}")
        return self._derive(lambda array: array[parts if ... in parts else (*parts, ...)])

    def _derive(self, pick: Any) -> "Tensor":
        """Let NumPy work out a view, on an array that is never read."""
        if self._view.blocks:
            raise InvalidArgument("a blocked tensor has no views; convert it with asarray(t, layout='abx')")
        whole = phantom(self._view)
        part = pick(whole)
        offset = self._view.offset + (part.ctypes.data - whole.ctypes.data if part.size else 0)
        return Tensor(
            View(part.shape, part.dtype, part.strides, (), offset), self._memory, self._device, self._writable
        )

    def _download(self) -> np.ndarray:
        data = np.empty(self._view.nbytes, np.uint8)
        get_device(self._device).download(self._memory, self._view.bounds()[0], data)
        return data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy or None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_code(self._device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share the memory. This waits for the device's queued work, so any `stream` may then use it."""
        to_host = dl_device is not None and tuple(dl_device) == device_code("cpu") and self._device != "cpu"
        if not to_host and self.__dlpack_device__() != tuple(dl_device or self.__dlpack_device__()):
            raise BufferError(f"the tensor is on {self._device}; move it with asarray")
        if to_host and copy is False:
            raise BufferError(f"the tensor is on {self._device}, and reaches the CPU only as a copy")
        tensor, device = self, get_device("cpu" if to_host else self._device)
        if copy or to_host:
            tensor = Tensor(self._view.rebased(), device.upload(self._download()), device.name)
        versioned = max_version is not None and max_version[0] >= VERSION[0]
        view, memory = tensor._view, tensor._memory
        return make_capsule(
            view, device.lend(memory), device.name, memory, versioned=versioned, writable=tensor._writable
        )

    def __float__(self) -> float:
        return float(self.numpy())

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={dtype_name(self.dtype)}, device={self._device})"


class Foreign(Tensor):
    """Another library's array, for the length of one call."""

    __slots__ = ("_array", "_library")

    def __init__(self, name: str, array: Any, library: Library) -> None:
        try:
            home, address, shape, dtype, steps, writable, owner = library.describe(name, array)
        except OpgenError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise InvalidArgument(f"{name} cannot be shared through DLPack: {error}") from None
        device = get_device(home)
        view, nbytes = _placed(shape, dtype, steps, address % device.alignment, device.alignment)
        memory = device.borrow(address - view.offset, nbytes, owner) if nbytes else device.allocate(0)
        if not writable and not device.is_gpu:
            memory.flags.writeable = False
        super().__init__(view, memory, device.name, writable)
        self._array, self._library = array, library

    def settled(self) -> Tensor:
        """A lasting tensor over the same memory, once the library's work on it is done."""
        if self._device != "cpu":
            self._library.wait(self._device)
        return Tensor(self._view, self._memory, self._device, self._writable)


@functools.lru_cache(1024)
def _placed(shape: Shape, dtype: np.dtype, steps: Shape, remainder: int, alignment: int) -> tuple[View, int]:
    """An array's view of, and the length of, memory from the last aligned address before it."""
    view = View(shape, dtype, tuple(step * dtype.itemsize for step in steps)).rebased()
    if view.size:
        view = view._replace(offset=view.offset + (remainder - view.offset) % alignment)
    return view, view.bounds()[1]


Array = np.ndarray | Tensor


def phantom(view: View, base: int = 4096) -> np.ndarray:
    """An array with the view's addresses, for NumPy to reason about. Reading it would crash."""
    return strided_array(view.unblocked(), bytes_at(base, view.bounds()[1], None))


def _is_masked(value: object) -> bool:
    return hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray)  # Naming np.ma imports it.


def as_array(name: str, value: Any) -> Array:
    """What a user may pass for an array: a tensor, another library's array, or what NumPy makes numbers of."""
    if (type(value) is np.ndarray and value.dtype.isnative) or isinstance(value, Tensor):
        return value
    if library := library_of(type(value)):  # type: ignore[arg-type]
        return Foreign(name, value, library)
    if _is_masked(value):
        raise InvalidArgument(f"{name} is a masked array; fill the masked entries first")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} is not an array: {error}") from None
    if array.dtype.hasobject or array.dtype.kind in "USmM":
        raise InvalidArgument(f"{name} must hold numbers, but has type {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def view_of_array(array: Array) -> View:
    return array._view if isinstance(array, Tensor) else view_of(array)


def view_on(array: Array, device: Device) -> View:
    """The view that `to_device` gives the array."""
    view = view_of_array(array)
    return view.rebased() if isinstance(array, Tensor) and array._device != device.name else view


def to_device(array: Array, device: Device) -> Tensor:
    """The same bytes in the same layout on a device; no copy if they are there already."""
    if not isinstance(array, Tensor):
        return Tensor(view_of(array), device.upload(host_bytes(array)), device.name)
    if array._device == device.name:
        return array
    return Tensor(array._view.rebased(), device.upload(array._download()), device.name)


def as_output(out: Any) -> Array | None:
    """What a user may pass as `out=`."""
    if out is None:
        return out
    if type(out) is not np.ndarray and (isinstance(out, Tensor) or library_of(type(out))):  # type: ignore[arg-type]
        out = as_array("out", out)
        if not out._writable:
            raise InvalidArgument("out is read-only")
        return out
    if not isinstance(out, np.ndarray) or _is_masked(out):
        raise InvalidArgument(f"out must be an array or a tensor, not {type(out).__name__}")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only")
    if not out.dtype.isnative:
        raise InvalidArgument(f"out must have this machine's byte order, but has type {out.dtype.str}")
    return out
