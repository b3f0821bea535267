"""Compiled modules on disk, shared between threads and processes."""

import contextlib
import hashlib
import json
import math
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing
from opgen_runtime._fork import guard_forks

from ..compile import Source, compile_module, compiler_version

DEFAULT_LIMIT_MB = 1000
_CHECKSUM_BYTES = 32
# A draft this old was left by a process that was killed while it wrote.
_DRAFT_SECONDS = 3600

# What this process has stored since it last measured the cache.
_unmeasured_bytes = math.inf

guard_forks()  # Ahead of filelock's handler, which shuts other threads out of filelock while the fork waits.


def cache_directory() -> Path:
    return Path(os.environ.get("OPGEN_CACHE_DIR") or platformdirs.user_cache_dir("opgen")).expanduser()


def cache_key(source: Source) -> str:
    """A CPU's flags name its level of features, never "host", so the key holds on another machine."""
    return hashlib.sha256(json.dumps([compiler_version(), source.flags, source.ir]).encode()).hexdigest()


def _path(source: Source) -> Path:
    return cache_directory() / "modules" / f"{cache_key(source)}.module"


def entries() -> list[Path]:
    return sorted((cache_directory() / "modules").glob("*.module"))


def size_limit() -> int:
    setting = os.environ.get("OPGEN_CACHE_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError, OverflowError):
        if (nbytes := int(float(setting) * 1e6)) >= 0:
            return nbytes
    raise InvalidArgument(f"OPGEN_CACHE_MB is {setting!r}, but must be a number of megabytes")


def prune(limit: int) -> list[int]:
    """Remove the modules that were used longest ago until the rest fit in `limit` bytes. Gives their sizes."""
    found, removed = [], []
    for path in (cache_directory() / "modules").glob("*.module*"):
        with contextlib.suppress(FileNotFoundError):  # Other processes prune too.
            status = path.stat()
            if path.suffix == ".module":
                found.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".part" and status.st_mtime < time.time() - _DRAFT_SECONDS:
                path.unlink()
    excess = sum(size for _, size, _ in found) - limit
    for _, size, path in sorted(found):
        if excess <= 0 < limit:
            break
        path.unlink(missing_ok=True)
        removed.append(size)
        excess -= size
    return removed


def _keep_within_limit(stored_bytes: int) -> None:
    """Measuring visits every entry, so it is done again only once a fiftieth of the limit has been added."""
    global _unmeasured_bytes
    _unmeasured_bytes += stored_bytes
    if _unmeasured_bytes > (limit := size_limit()) / 50:
        _unmeasured_bytes = 0
        prune(limit - limit // 50)


def _checksum(path: Path, module: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + module).digest()


def lookup(source: Source) -> bytes | None:
    """A damaged entry counts as missing: loading it could crash, hang or give wrong numbers."""
    path = _path(source)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as used, for `prune`.
    module = entry[_CHECKSUM_BYTES:]
    return module if entry[:_CHECKSUM_BYTES] == _checksum(path, module) else None


def store(source: Source, module: bytes) -> None:
    path = _path(source)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_checksum(path, module) + module)
        _keep_within_limit(_CHECKSUM_BYTES + len(module))
    except OSError as error:
        warnings.warn(f"cannot write to the cache in {cache_directory()}: {error.strerror}", stacklevel=1)


def cached_module(source: Source, compile: Callable[[Source], bytes] = compile_module) -> bytes:
    """The module, compiled at most once however many ask at the same time."""
    if (module := lookup(source)) is not None:
        return module
    # Few lock files, never deleted: deleting one would let two holders in.
    lock = FileLock(cache_directory() / "locks" / cache_key(source)[:3])
    with contextlib.suppress(OSError):  # The cache is read-only, which `store` reports.
        lock.acquire()
    try:
        if (module := lookup(source)) is None:
            module = compile(source)
            store(source, module)
        return module
    finally:
        lock.release()
