"""Large host buffers, recycled from one check to the next: fresh pages cost more than the check itself."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from .._arrays import bytes_at
from .._resources import host_memory

SMALLEST_KEPT = 8 << 20
# The share of the host's memory that idle buffers may hold.
IDLE_SHARE = 0.2

_lock = threading.RLock()
_idle: list[np.ndarray] = []
_users = 0


def release_idle() -> None:
    with _lock:
        _idle.clear()


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Buffers are kept for reuse only within such a block."""
    global _users
    with _lock:
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
        release_idle()


def _keep(block: np.ndarray) -> None:
    with _lock:
        _idle.append(block)
        while sum(it.size for it in _idle) > IDLE_SHARE * host_memory() * bool(_users):
            del _idle[0]


def host_buffer(nbytes: int) -> np.ndarray:
    """Bytes of any value."""
    if nbytes < SMALLEST_KEPT or not _users:
        return np.empty(nbytes, np.uint8)
    with _lock:
        fitting = [(it.size, at) for at, it in enumerate(_idle) if nbytes <= it.size <= 2.5 * nbytes]
        block = _idle.pop(min(fitting)[1]) if fitting else np.empty(nbytes, np.uint8)
    # Every view of the buffer keeps its owner alive; views of a plain slice would skip to the block.
    owner = block[:]
    weakref.finalize(owner, _keep, block)
    return bytes_at(block.ctypes.data, nbytes, owner)
