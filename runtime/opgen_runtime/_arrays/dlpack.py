"""Reading and making DLPack capsules."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from .._errors import Unimplemented
from .dtypes import DTYPES, bits_dtype
from .host import bytes_at, never_free, strided_array
from .views import Shape, View, dense

VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2

_DEVICE_CODES = {"cpu": 1, "cuda": 2, "rocm": 10}
# Pinned memory is the host's, and managed memory the GPU's.
_DEVICE_KINDS = {code: kind for kind, code in _DEVICE_CODES.items()} | {3: "cpu", 11: "cpu", 13: "cuda"}
_ODD_CODES = {"bf16": 4, "bool": 6, "f8_e4m3": 10, "f8_e5m2": 12}
_TYPE_CODES = {
    dtype: (_ODD_CODES.get(name) or "iuf".index(dtype.kind), 8 * dtype.itemsize) for name, dtype in DTYPES.items()
}
_TYPES = {code: dtype for dtype, code in _TYPE_CODES.items()}


def is_array_type(kind: type) -> bool:
    """Whether its instances are some library's arrays. NumPy's scalars are numbers, though they speak DLPack too."""
    return hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic)


class Borrowed(NamedTuple):
    """Another library's array. `address` is that of its first element, and `owner` keeps it alive."""

    device: str
    address: int
    shape: Shape
    dtype: np.dtype
    steps: Shape  # Strides in elements.
    writable: bool
    owner: Any


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    # A prototype of our own, since other libraries set those of `ctypes.pythonapi` as they please.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_capsule_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_new_capsule = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
_PLAIN_NAME = b"dltensor"  # A capsule points to its name without owning it.


def _contents(capsule: Any) -> _Managed | _Versioned:
    name = _capsule_name(capsule)
    if name == _PLAIN_NAME:
        return _Managed.from_address(_capsule_pointer(capsule, name))
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.major == VERSION[0]:
            return managed
    raise BufferError(f"its capsule is used up, or not of DLPack {VERSION[0]}")


def can_share(view: View) -> bool:
    return not view.blocks and view.dtype in _TYPE_CODES


def device_code(device: str) -> tuple[int, int]:
    kind, _, number = device.partition(":")
    if kind not in _DEVICE_CODES:
        raise BufferError(f"memory on {device} cannot be shared; copy it with numpy()")
    return _DEVICE_CODES[kind], int(number or 0)


def read_capsule(capsule: Any) -> Borrowed:
    """The capsule is left unconsumed, so it frees the array when it is dropped."""
    managed = _contents(capsule)
    tensor = managed.tensor
    if (kind := _DEVICE_KINDS.get(tensor.device_type)) is None:
        raise BufferError(f"it is on a device of DLPack type {tensor.device_type}, not the CPU, CUDA or ROCm")
    if (dtype := _TYPES.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise Unimplemented(f"opgen has no type for DLPack's code {tensor.code} of {tensor.bits}x{tensor.lanes} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense(shape, DTYPES["u8"]).strides
    writable = not getattr(managed, "flags", 0) & (_READ_ONLY | _COPIED)
    device = kind if kind == "cpu" else f"{kind}:{tensor.device_id}"
    return Borrowed(device, tensor.data + tensor.byte_offset, shape, dtype, steps, writable, capsule)


def make_capsule(
    view: View, base: int, device: str, owner: Any, *, versioned: bool, writable: bool = True, copied: bool = False
) -> Any:
    """A capsule for the view of the memory at `base`, which keeps `owner` alive.

    NumPy makes it, from an array that is never read, and we correct what NumPy cannot say. Its deleter is
    safe on any thread, during an exception and at exit, which one written in Python would not be.
    """
    if not can_share(view):
        raise BufferError("DLPack has only plain numbers in strided layouts, not records or blocked layouts")
    bits = view._replace(dtype=bits_dtype(view.dtype))
    stand_in = strided_array(bits, bytes_at(base, view.bounds()[1], owner))
    capsule = stand_in.__dlpack__(max_version=VERSION if versioned else None)
    managed = _contents(capsule)
    tensor = managed.tensor
    tensor.data, tensor.byte_offset = base + view.offset, 0
    tensor.device_type, tensor.device_id = device_code(device)
    tensor.code, tensor.bits = _TYPE_CODES[view.dtype]
    if versioned:
        managed.flags |= _READ_ONLY * (not writable) | _COPIED * copied
    return capsule


class BareCapsules:
    """Capsules of plain bytes that own nothing. Each is good until the next is made."""

    def __init__(self) -> None:
        self._length = ctypes.c_int64()
        self._managed = _Managed(_Tensor(ndim=1, code=1, bits=8, lanes=1, shape=ctypes.pointer(self._length)))
        never_free(self)  # IREE looks here for a deleter whenever it drops a buffer, even at exit.

    def make(self, address: int, nbytes: int) -> Any:
        self._managed.tensor.data, self._length.value = address, nbytes
        return _new_capsule(ctypes.addressof(self._managed), _PLAIN_NAME, None)
