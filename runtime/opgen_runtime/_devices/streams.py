"""What IREE leaves to its caller on CUDA and ROCm: the thread's context, and other libraries' streams."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from .._errors import DeviceError


class Streams:
    """For a device that has no context and shares no memory."""

    def current(self) -> AbstractContextManager:
        """A block within which the device is the calling thread's."""
        return contextlib.nullcontext()

    def wait_for_default(self) -> None:
        """Wait for the default stream."""

    def wait_for_all(self) -> None:
        """Wait for every stream on the device, whoever made it."""


def _check(function: Any, *arguments: object) -> None:
    if status := function(*arguments):
        raise DeviceError(f"{function.__name__} failed with error {status}")


class Cuda(Streams):
    """The device's primary context, which IREE, PyTorch, CuPy and JAX all use."""

    def __init__(self, number: int) -> None:
        self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        _check(self._driver.cuDeviceGet, ctypes.byref(device), number)
        _check(self._driver.cuDevicePrimaryCtxRetain, ctypes.byref(self._context), device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _check(self._driver.cuCtxPushCurrent_v2, self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def wait_for_default(self) -> None:
        with self.current():
            _check(self._driver.cuStreamSynchronize, None)

    def wait_for_all(self) -> None:
        with self.current():
            _check(self._driver.cuCtxSynchronize)


class Hip(Streams):
    """IREE sets the context for its own calls here."""

    def __init__(self, number: int) -> None:
        self._number = number

    @functools.cached_property
    def _runtime(self) -> ctypes.CDLL:
        return ctypes.CDLL("amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so")

    def _on_device(self, function: Any, *arguments: object) -> None:
        before = ctypes.c_int()
        _check(self._runtime.hipGetDevice, ctypes.byref(before))
        _check(self._runtime.hipSetDevice, self._number)
        try:
            _check(function, *arguments)
        finally:
            self._runtime.hipSetDevice(before)

    def wait_for_default(self) -> None:
        self._on_device(self._runtime.hipStreamSynchronize, None)

    def wait_for_all(self) -> None:
        self._on_device(self._runtime.hipDeviceSynchronize)
