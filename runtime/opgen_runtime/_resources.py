"""The cores and the memory that this process may use: the machine's, cut down by its control groups."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_ASSUMED_MEMORY = 8 << 30


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in either version of cgroups."""
    # Version 2 lists no controllers, so its group is found under the empty name.
    memberships = (line.split(":", 2) for line in _text(_PROCESS / "cgroup").splitlines())
    groups = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _text(_PROCESS / "mountinfo").splitlines():
        fields = line.split(" ")
        root, point, kind, options = *fields[3:5], fields[-3], fields[-1].split(",")
        name = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options else None
        if name is not None and name in groups:
            # A container may have its own group mounted as the root, under a name that it cannot see.
            inside = groups[name].relative_to(root) if groups[name].is_relative_to(root) else PurePosixPath()
            yield from (Path(point, it) for it in (inside, *inside.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The positive numbers in these files. No limit is written as `max` or as -1."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdecimal() and int(word)]


@functools.cache
def _core_limits() -> list[int]:
    quotas = (_numbers(it, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for it in _groups("cpu"))
    return [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]


def usable_cores() -> int:
    """A quota is rounded up. Threads beyond it would only be throttled, all at once."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_core_limits()])


@functools.cache
def host_memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    limits = (limit for it in _groups("memory") for limit in _numbers(it, "memory.max", "memory.limit_in_bytes"))
    return min([installed, *limits])
