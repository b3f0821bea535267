"""Arrays that stay on a device."""

from typing import Any

import numpy as np

from ._devices import get_device
from ._devices.base import Device, Memory
from ._dtypes import dtype_name
from ._errors import InvalidArgument
from ._host import bytes_at, host_bytes, logical_array, strided_array
from ._layouts import Descriptor
from ._views import Shape, View, view_of


class Tensor:
    """An array on a device, in any layout. Operators on tensors return at once; `numpy()` waits.

    Make one with `asarray` or `empty`.
    """

    __slots__ = ("_device", "_memory", "_view")

    def __init__(self, view: View, memory: Memory, device: str) -> None:
        self._view, self._memory, self._device = view, memory, device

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
        return Tensor(View(part.shape, part.dtype, part.strides, (), offset), self._memory, self._device)

    def _download(self) -> np.ndarray:
        data = np.empty(self._view.nbytes, np.uint8)
        get_device(self._device).download(self._memory, self._view.bounds()[0], data)
        return data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy or None)

    def __float__(self) -> float:
        return float(self.numpy())

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={dtype_name(self.dtype)}, device={self._device})"


Array = np.ndarray | Tensor


def phantom(view: View, base: int = 4096) -> np.ndarray:
    """An array with the view's addresses, for NumPy to reason about. Reading it would crash."""
    return strided_array(view.unblocked(), bytes_at(base, view.bounds()[1], None))


def as_array(name: str, value: Any) -> Array:
    """What a user may pass for an array: a tensor, or anything that NumPy makes a numeric array of."""
    if (type(value) is np.ndarray and value.dtype.isnative) or type(value) is Tensor:
        return value
    if isinstance(value, np.ma.MaskedArray):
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
    if out is None or isinstance(out, Tensor):
        return out
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise InvalidArgument(f"out must be an array or a tensor, not {type(out).__name__}")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only")
    if not out.dtype.isnative:
        raise InvalidArgument(f"out must have this machine's byte order, but has type {out.dtype.str}")
    return out
