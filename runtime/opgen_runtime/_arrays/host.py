"""NumPy arrays as raw memory, and back."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._extents import round_up
from .views import View

LARGE_BYTES = 1 << 20
# From this size on, glibc's malloc gives new pages every time.
_UNTOUCHED_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20
CACHE_LINE = 64


class _Span:
    """Shows memory to NumPy and keeps its owner alive."""

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}


def never_free(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def bytes_at(address: int, nbytes: int, owner: Any) -> np.ndarray:
    return np.asarray(_Span(address, nbytes, owner))


def fresh_bytes(nbytes: int) -> np.ndarray:
    """Large ones start on a cache line, unlike NumPy's. New pages are all huge: small ones at the ends fault slowly."""
    if nbytes < LARGE_BYTES:
        return np.empty(nbytes, np.uint8)
    unit = _HUGE_PAGE if nbytes >= _UNTOUCHED_BYTES else CACHE_LINE
    spare = np.empty(round_up(nbytes, unit) + unit, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare)) % unit  # type: ignore[arg-type]
    return spare[start : start + nbytes]


def with_huge_pages(allocate: Callable[[], Any], address: Callable[[Any], int], nbytes: int) -> Callable[[], Any]:
    """Asks Linux for what NumPy does for its own arrays. Filling new small pages takes longer than most kernels."""
    if nbytes < _UNTOUCHED_BYTES or sys.platform != "linux":
        return allocate
    madvise = ctypes.CDLL(None).madvise

    def advised() -> Any:
        array = allocate()
        start, end = round_up(address(array), _HUGE_PAGE), (address(array) + nbytes) // _HUGE_PAGE * _HUGE_PAGE
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
        return array

    return advised


def host_bytes(array: np.ndarray) -> np.ndarray:
    """All the bytes that an array spans. Marked writable whatever the array is, since IREE insists."""
    if array.size == 0:
        return np.empty(0, np.uint8)
    low, high = np.lib.array_utils.byte_bounds(array)
    return bytes_at(low, high - low, array)


def frozen(array: np.ndarray) -> np.ndarray:
    """A copy that can never change, so that a GPU's copy of it is reused without a look at its values."""
    packed = np.array(array)
    return np.ndarray(array.shape, array.dtype, host_bytes(packed).tobytes(), strides=packed.strides)


def strided_array(view: View, memory: np.ndarray) -> np.ndarray:
    """The array that a view without blocks picks from bytes."""
    if view.size == 0:
        return np.empty(view.shape, view.dtype)
    return np.ndarray(view.shape, view.dtype, memory, view.offset, view.strides)


def logical_array(view: View, memory: np.ndarray) -> np.ndarray:
    """The elements in index order; a copy if the view has blocks."""
    if not view.blocks:
        return strided_array(view, memory)
    padded = [view.digits(axis)[0][0] * view.block(axis) for axis in range(len(view.shape))]
    return strided_array(view.unblocked(), memory).reshape(padded)[tuple(map(slice, view.shape))]


def padded(values: np.ndarray, view: View) -> np.ndarray:
    """The values with zero padding, in the shape of the unblocked view."""
    if view.blocks:
        values = np.pad(values, [(0, -extent % view.block(axis)) for axis, extent in enumerate(view.shape)])
    return values.reshape(view.unblocked().shape)
