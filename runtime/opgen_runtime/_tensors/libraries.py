"""Other array libraries. None is imported here: whoever passes one of its arrays has done that."""

import functools
import sys
from typing import Any

import numpy as np

from .._arrays import DTYPES, VERSION, Region, View, read_capsule
from .._devices import get_device
from .._errors import InvalidArgument, Unimplemented


class Library:
    """Any library that speaks DLPack."""

    def describe(self, name: str, array: Any) -> Region:
        # With no stream named, the producer makes the device's default stream wait for the array.
        try:
            capsule = array.__dlpack__(stream=None, max_version=VERSION)
        except TypeError:  # It is older than DLPack 1.0.
            capsule = array.__dlpack__(stream=None)
        return read_capsule(capsule)

    def wait(self, device: str) -> None:
        """Block until the library's work on the arrays described so far is done."""
        get_device(device).wait_for_default_stream()

    def empty(self, view: View, like: Any) -> Any:
        """An array from the library's own allocator, or None to have `adopt` take one of ours."""
        return None

    def adopt(self, tensor: Any, like: Any) -> Any:
        """Our tensor as an array of the library, where the array API says how."""
        return like.__array_namespace__().from_dlpack(tensor) if hasattr(like, "__array_namespace__") else tensor

    def will_write(self, array: Any) -> None:
        """Prepare an array that is given as `out=`."""


class CuPy(Library):
    def describe(self, name: str, array: Any) -> Region:
        # Its own strides count bytes, and not all of them survive the division that its capsules need.
        if any(stride % array.itemsize for stride in array.strides):
            raise BufferError("its strides are not whole elements")
        return super().describe(name, array)._replace(steps=tuple(it // array.itemsize for it in array.strides))

    def adopt(self, tensor: Any, like: Any) -> Any:
        return sys.modules["cupy"].from_dlpack(tensor)


class Jax(Library):
    def describe(self, name: str, array: Any) -> Region:
        # Its arrays never change, though its capsules do not say so.
        return super().describe(name, array)._replace(writable=False)

    def adopt(self, tensor: Any, like: Any) -> Any:
        array = super().adopt(tensor, like)
        narrowed = array.dtype != tensor.dtype and tensor.dtype.kind in "iu"
        if narrowed and not np.array_equal(array, tensor.numpy()):
            raise InvalidArgument(f"the result does not fit in JAX's {array.dtype}; turn on jax_enable_x64")
        return array


class Torch(Library):
    """Its tensors are read directly, which is several times faster than through a capsule."""

    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        self._theirs = {dtype: getattr(torch, dtype.name) for dtype in DTYPES.values() if hasattr(torch, dtype.name)}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self._forward = torch.autograd.forward_ad
        self._gpu = "rocm" if torch.version.hip else "cuda"

    def describe(self, name: str, array: Any) -> Region:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise InvalidArgument(f"{name} requires grad; call the operator through opgen.torch, or detach the tensor")
        if self._forward._current_level >= 0 and self._forward.unpack_dual(array).tangent is not None:
            raise Unimplemented(f"{name} has a tangent, and opgen has no forward-mode differentiation")
        if (dtype := self._ours.get(array.dtype)) is None:
            raise Unimplemented(f"{name} has type {array.dtype}, which opgen does not support")
        if not (array.is_cpu or array.is_cuda):
            raise BufferError(f"it is on {array.device}, not the CPU, CUDA or ROCm")
        if array.layout is not self._torch.strided:
            raise BufferError(f"it has the layout {array.layout}; make it dense")
        # The memory of these two does not hold their values.
        lazy = array.is_neg() or array._is_zerotensor()
        if lazy:
            array = array.clone()
        storage, address = array.untyped_storage(), array.data_ptr()
        if array.numel() and not (address and storage.nbytes()):
            raise BufferError("it has no memory of its own; under torch.compile and the like, use opgen.torch")
        device = "cpu" if array.is_cpu else f"{self._gpu}:{array.get_device()}"
        return Region(device, address, tuple(array.shape), dtype, array.stride(), not lazy, storage)

    def wait(self, device: str) -> None:
        self._torch.cuda.current_stream(int(device.partition(":")[2])).synchronize()

    def empty(self, view: View, like: Any) -> Any:
        steps = [stride // view.dtype.itemsize for stride in view.strides]
        return self._torch.empty_strided(view.shape, steps, dtype=self._theirs[view.dtype], device=like.device)

    def adopt(self, tensor: Any, like: Any) -> Any:
        return self._torch.from_dlpack(tensor)

    def will_write(self, array: Any) -> None:
        # Autograd then notices if it had saved the old values.
        self._torch.autograd.graph.increment_version(array)


_BY_PACKAGE = {"torch": Torch, "cupy": CuPy, "jax": Jax, "jaxlib": Jax}


@functools.lru_cache(256)
def library_of(kind: type) -> Library | None:
    """The library whose arrays have this type, unless it is NumPy or has no DLPack."""
    if issubclass(kind, np.ndarray | np.generic) or not hasattr(kind, "__dlpack__"):
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), Library)()
