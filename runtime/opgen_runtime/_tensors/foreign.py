"""Other libraries' arrays, seen as tensors."""

import functools
import operator
from typing import Any

import numpy as np

from .._arrays import View, is_array_type
from .._devices import Memory, get_device
from .._errors import InvalidArgument, OpgenError
from .libraries import CuPy, Jax, Library
from .tensor import Tensor
from .torch_library import Torch

_BY_PACKAGE = {"torch": Torch, "cupy": CuPy, "jax": Jax, "jaxlib": Jax}


class NotShareable(InvalidArgument):
    """The array has no plain memory on a device that opgen knows."""


@functools.cache
def library_named(package: str) -> Any:
    """The package must have been imported."""
    return _BY_PACKAGE.get(package, Library)()


@functools.lru_cache(256)
def library_of(kind: type) -> Library | None:
    """The library whose arrays have this type, unless it is NumPy or opgen, or has no DLPack."""
    if issubclass(kind, np.ndarray | Tensor) or not is_array_type(kind):
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return library_named(next((name for name in packages if name in _BY_PACKAGE), ""))


def _borrow(device: str, base: int, nbytes: int, owner: object, writable: bool) -> Memory:
    home = get_device(device)
    memory = home.borrow(base, nbytes, owner) if nbytes else home.allocate(0)
    if not writable and not home.is_gpu:
        memory.flags.writeable = False
    return memory


class Foreign(Tensor):
    """Another library's array, for the length of one call. Its view counts from the address `_base`."""

    __slots__ = ("_array", "_base", "_borrowed", "_owner", "_placement")

    def __init__(self, name: str, array: Any, library: Library) -> None:
        try:
            self._placement, self._base, self._owner = library.locate(name, array)
        except OpgenError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise NotShareable(f"{name} cannot be shared through DLPack: {error}") from None
        self._array = array

    # Most calls need none of these.
    _view, _device, _writable, _library, shape, dtype = (  # type: ignore[assignment]
        property(operator.attrgetter(f"_placement.{name}"))
        for name in ("view", "device", "writable", "library", "view.shape", "view.dtype")
    )

    @property
    def _memory(self) -> Memory:  # type: ignore[override]
        """Only calls that go through a device's own queue need this."""
        if not hasattr(self, "_borrowed"):
            self._borrowed = _borrow(self._device, self._base, self._placement.nbytes, self._owner, self._writable)
        return self._borrowed

    def _address(self) -> int:
        return self._base

    def _reach(self) -> int:
        return self._placement.nbytes

    def settled(self) -> Tensor:
        """A lasting tensor over the same memory, once the library's work on it is done."""
        if self._device != "cpu":
            self._library.wait(self._device)
        if self._view.size and (storage := self._library.movable_storage(self._owner)):
            return Following(self._view, _Window(storage, self), self._device, self._writable)
        return Tensor(self._view, self._memory, self._device, self._writable)


class _Window:
    """A stretch of a storage that may move."""

    def __init__(self, storage: Any, array: Foreign) -> None:
        self.storage, self._start, self._nbytes = storage, array._base - storage.address(), array._placement.nbytes
        self._device, self._library, self._writable = array._device, array._library, array._writable
        self._latest = array._base, _borrow(self._device, array._base, self._nbytes, storage, self._writable)

    def memory(self) -> Memory:
        base = self.storage.address() + self._start
        if self.storage.nbytes() < self._start + self._nbytes:
            raise InvalidArgument("the tensor shares the memory of an array whose storage has since been shrunk")
        if base != self._latest[0]:
            if self._device != "cpu":
                self._library.wait(self._device)  # For the copy to the new place.
            self._latest = base, _borrow(self._device, base, self._nbytes, self.storage, self._writable)
        return self._latest[1]


class Following(Tensor):
    """A tensor in another library's storage. Like that library's own views, it follows the storage when it moves."""

    __slots__ = ("_window",)

    def __init__(self, view: View, window: _Window, device: str, writable: bool) -> None:
        self._view, self._window, self._device, self._writable = view, window, device, writable

    @property
    def _memory(self) -> Memory:  # type: ignore[override]
        return self._window.memory()

    def _viewed(self, view: View) -> Tensor:
        return Following(view, self._window, self._device, self._writable)

    def _exported(self) -> Memory:
        if self._device == "cpu":
            self._window.storage.pin()
        return self._memory

    def __reduce__(self) -> tuple:
        return Tensor, (self._view, self._memory, self._device, self._writable)
