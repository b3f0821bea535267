"""Host arrays that calls on a GPU read again and again, uploaded once."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .._arrays import host_bytes

SMALL_BYTES = 4096


class Constants:
    """Small arrays are known by their content, and large read-only ones by their memory.

    `upload` takes the bytes and a `place`; each place has its own copies.
    """

    def __init__(self, upload: Callable[[bytes, Any], Any]) -> None:
        self._upload, self._small = upload, functools.lru_cache(256)(upload)
        self._large: dict[tuple, tuple[weakref.ref, bytes | None, Any]] = {}

    def get(self, array: np.ndarray, place: Hashable = None) -> Any:
        """Device memory with all the bytes that the array spans, or None if it is not worth remembering."""
        flags = array.flags
        if flags.c_contiguous and array.nbytes <= SMALL_BYTES:
            return self._small(array.tobytes(), place)
        low, high = np.lib.array_utils.byte_bounds(array)
        if high - low <= SMALL_BYTES:
            return self._small(host_bytes(array).tobytes(), place)
        owner: Any = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.flags.writeable:
            return None
        # Only `bytes` never change: NumPy's own memory can be made writable again, and a mapped file rewritten.
        content = None if type(owner.base) is bytes else host_bytes(array).tobytes()
        key, large = (id(owner), low, high, place), self._large
        if (known := large.get(key)) is None or known[1] != content:
            memory = self._upload(content or host_bytes(array).tobytes(), place)
            known = large[key] = weakref.ref(owner, lambda _: large.pop(key, None)), content, memory
        return known[2]
