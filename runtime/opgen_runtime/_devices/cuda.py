"""The one thing that IREE leaves to its caller on CUDA: a current context in the calling thread."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager


def primary_context(number: int) -> Callable[[], AbstractContextManager]:
    """A block within which the device's primary context, the one that IREE and PyTorch use, is current."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    @contextlib.contextmanager
    def current() -> Iterator[None]:
        driver.cuCtxPushCurrent_v2(context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    return current
