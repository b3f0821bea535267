"""Arrays that stay on a device."""

from typing import Any

import numpy as np

from .._arrays import (
    VERSION,
    Descriptor,
    Shape,
    View,
    bytes_at,
    dense,
    device_code,
    dtype_name,
    host_bytes,
    logical_array,
    make_capsule,
    shape_text,
    strided_array,
    view_of,
)
from .._devices import Device, Memory, get_device
from .._errors import InvalidArgument, OpgenError

_PRINTED_BYTES = 1 << 20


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
            return logical_array(self._view, self._exported())
        return logical_array(self._view.rebased(), self._download())

    def _values(self) -> np.ndarray:
        """As `numpy`, for a caller that keeps nothing of it."""
        return logical_array(self._view, self._memory) if self._device == "cpu" else self.numpy()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise InvalidArgument(f"item needs a tensor of one element, not of the shape {shape_text(self.shape)}")
        return self._values().item()

    def wait(self) -> "Tensor":
        """Block until the device has done all the work queued so far, and raise what errors that work found."""
        get_device(self._device).finish(self._memory)
        return self

    def transpose(self, *axes: int) -> "Tensor":
        """A view with the axes in another order; reversed by default."""
        return self._derive(lambda array: array.transpose(*axes))

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def reshape(self, *shape: Any) -> "Tensor":
        """The same elements in row-major order, as in NumPy: a view where strides can say it, and else a copy."""
        try:
            extents = np.broadcast_to(False, self.shape).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"cannot reshape a tensor of the shape {shape_text(self.shape)}: {error}") from None
        try:
            return self._derive(lambda array: array.reshape(extents, copy=False))
        except ValueError:
            return self._row_major_copy(get_device(self._device)).reshape(extents)

    def _row_major_copy(self, device: Device) -> "Tensor":
        values = np.array(self._values(), order="C")
        return Tensor(dense(self.shape, self.dtype), device.upload(host_bytes(values)), device.name)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """Always true, as for any object: a length of 0 or a value of 0 does not mean that there is no tensor."""
        return True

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
        return self._viewed(View(part.shape, part.dtype, part.strides, (), offset))

    def _viewed(self, view: View) -> "Tensor":
        return Tensor(view, self._memory, self._device, self._writable)

    def _exported(self) -> Memory:
        """The memory, for somebody who may keep its address."""
        return self._memory

    def _address(self) -> int | None:
        """Where the memory starts, if another library can reach it."""
        return self._memory.ctypes.data if self._device == "cpu" else self._memory.address

    def _reach(self) -> int:
        """How many bytes from there may be the tensor's."""
        return self._memory.nbytes if self._device == "cpu" else self._memory.buffer.byte_length()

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
        # torch aborts the process on a negative stride, and a producer cannot tell who is asking.
        is_reversed = self.size and any(step < 0 and extent > 1 for step, extent in zip(self._view.strides, self.shape))
        if is_reversed and copy is False:
            raise BufferError("the tensor has a negative stride, and is exported only as a copy")
        tensor, device = self, get_device("cpu" if to_host else self._device)
        if is_reversed:
            tensor = self._row_major_copy(device)
            tensor._writable = bool(copy or to_host)  # Whoever expects to share would lose what they wrote.
        elif copy or to_host:
            tensor = Tensor(self._view.rebased(), device.upload(self._download()), device.name)
        view, memory = tensor._view._replace(strides=tuple(map(abs, tensor._view.strides))), tensor._exported()
        return make_capsule(
            view,
            device.lend(memory),
            device.name,
            memory,
            versioned=max_version is not None and max_version[0] >= VERSION[0],
            writable=tensor._writable,
            copied=tensor is not self,
        )

    def __float__(self) -> float:
        return float(self._values())

    def __int__(self) -> int:
        return int(self.item())

    def _text(self) -> str:
        """Of a large tensor on a GPU, only the elements that are shown leave the device."""
        options = np.get_printoptions()
        edge, prefix = options["edgeitems"], "Tensor("
        if self._device == "cpu" or self._view.blocks or self._view.nbytes <= _PRINTED_BYTES:
            return np.array2string(self._values(), separator=", ", prefix=prefix)
        if self.size <= options["threshold"]:
            return np.array2string(self._corners(self.size), separator=", ", prefix=prefix)
        return np.array2string(self._corners(edge), separator=", ", prefix=prefix, threshold=0)

    def _corners(self, edge: int) -> np.ndarray:
        """The first `edge` + 1 and the last `edge` indices of each axis."""
        kept = [[*range(edge + 1), *range(n - edge, n)] if n > 2 * edge else [*range(n)] for n in self.shape]
        if self._view.nbytes <= _PRINTED_BYTES or not self.shape:
            return self.numpy()[np.ix_(*kept)] if kept else self.numpy()
        return np.stack([self[index]._corners(edge) for index in kept[0]])

    def __repr__(self) -> str:
        facts = f"shape={self.shape}, dtype={dtype_name(self.dtype)}, device={self._device}"
        try:
            return f"Tensor({self._text()}, {facts})"
        except OpgenError:  # Its memory is out of reach, as a GPU's is after a fork.
            return f"Tensor({facts})"


Array = np.ndarray | Tensor


def phantom(view: View, base: int = 4096) -> np.ndarray:
    """An array with the view's addresses, for NumPy to reason about. Reading it would crash."""
    return strided_array(view.unblocked(), bytes_at(base, view.bounds()[1], None))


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
