"""Finding NVIDIA's driver and AMD's runtime under the names that installations give them."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from .._errors import DeviceError

_HIP_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_MFD_CLOEXEC = 1


def _first_of(names: Sequence[str]) -> ctypes.CDLL:
    """One that the process has loaded comes first, since streams and memory belong to that copy."""
    for mode in (getattr(os, "RTLD_NOLOAD", ctypes.DEFAULT_MODE), ctypes.DEFAULT_MODE):
        for name in names:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(name, mode)
    raise DeviceError(f"{' or '.join(names)} is not installed, or not on the library path")


def _alias(name: str, needed: str) -> bytes:
    """A shared library for this machine that has the given name, depends on `needed` and holds nothing."""
    with open("/proc/self/exe", "rb") as interpreter:
        own = interpreter.read(20)
    strings = f"\0{name}\0{needed}\0".encode()
    dynamic_at, dynamic_bytes = 64 + 3 * 56, 8 * 16
    symbols_at = dynamic_at + dynamic_bytes
    hash_at, strings_at = symbols_at + 24, symbols_at + 40
    end = strings_at + len(strings)
    # DT_NEEDED, DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL.
    dynamic = (1, len(name) + 2, 14, 1, 4, hash_at, 5, strings_at, 6, symbols_at, 10, len(strings), 11, 24, 0, 0)
    segment = struct.Struct("=2I6Q").pack
    parts = [
        own[:16] + struct.pack("=H2sI3QI6H", 3, own[18:], 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0),  # ET_DYN
        segment(1, 6, 0, 0, 0, end, end, 1 << 16),  # PT_LOAD
        segment(2, 6, *[dynamic_at] * 3, dynamic_bytes, dynamic_bytes, 8),  # PT_DYNAMIC
        segment(0x6474E551, 6, 0, 0, 0, 0, 0, 0),  # PT_GNU_STACK: the stack need not be executable.
        struct.pack("=16Q", *dynamic),
        bytes(24) + struct.pack("=4I", 1, 1, 0, 0),  # The null symbol, and a hash table without entries.
        strings,
    ]
    return b"".join(parts)


@functools.cache
def cuda_library() -> ctypes.CDLL:
    """IREE opens only `libcuda.so`, which may be missing or a stub. The loader takes a loaded alias for it."""
    if sys.platform == "win32":
        return _first_of(["nvcuda.dll"])
    library = _first_of(["libcuda.so.1"])
    # Not by way of `os`, which lacks it in conda's Pythons. Left open: the loader knows the alias by this path too.
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(b"libcuda.so", _MFD_CLOEXEC)) < 0:
        raise DeviceError(f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    try:
        os.write(file, _alias("libcuda.so", library._name))
        ctypes.CDLL(f"/proc/self/fd/{file}")
    except OSError as error:
        raise DeviceError(f"cannot give {library._name} the name libcuda.so: {error}") from None
    return library


@functools.cache
def hip_library() -> ctypes.CDLL:
    if sys.platform == "win32":
        return _first_of(["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"])
    package = importlib.util.find_spec("_rocm_sdk_core")  # AMD's pip package.
    folders = package.submodule_search_locations or [] if package else []
    return _first_of([*_HIP_NAMES, *(str(it) for at in folders for it in Path(at, "lib").glob("libamdhip64.so*"))])
