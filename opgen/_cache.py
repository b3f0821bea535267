"""Compiled modules on disk, shared between threads and processes."""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from opgen_runtime._files import replacing

from ._compile import Source, compile_module, compiler_version, no_fork

_CHECKSUM_BYTES = 32


def cache_directory() -> Path:
    return Path(os.environ.get("OPGEN_CACHE_DIR") or platformdirs.user_cache_dir("opgen")).expanduser()


def cache_key(source: Source) -> str:
    """A CPU's flags name its level of features, never "host", so the key holds on another machine."""
    return hashlib.sha256(json.dumps([compiler_version(), source.flags, source.ir]).encode()).hexdigest()


def _path(source: Source) -> Path:
    return cache_directory() / "modules" / f"{cache_key(source)}.module"


def entries() -> list[Path]:
    return sorted((cache_directory() / "modules").glob("*.module"))


def _checksum(path: Path, module: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + module).digest()


def lookup(source: Source) -> bytes | None:
    """A damaged entry counts as missing: loading it could crash, hang or give wrong numbers."""
    path = _path(source)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    module = entry[_CHECKSUM_BYTES:]
    return module if entry[:_CHECKSUM_BYTES] == _checksum(path, module) else None


def store(source: Source, module: bytes) -> None:
    path = _path(source)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_checksum(path, module) + module)
    except OSError as error:
        warnings.warn(f"cannot write to the cache in {cache_directory()}: {error.strerror}", stacklevel=1)


def cached_module(source: Source, compile: Callable[[Source], bytes] = compile_module) -> bytes:
    """The module, compiled at most once however many ask at the same time."""
    if (module := lookup(source)) is not None:
        return module
    with no_fork:
        import filelock  # Slow to import, and a warm cache never needs it.

    # Few lock files, never deleted: deleting one would let two holders in.
    lock = filelock.FileLock(cache_directory() / "locks" / cache_key(source)[:3])
    with contextlib.suppress(OSError):  # The cache is read-only, which `store` reports.
        lock.acquire()
    try:
        if (module := lookup(source)) is None:
            module = compile(source)
            store(source, module)
        return module
    finally:
        lock.release()
