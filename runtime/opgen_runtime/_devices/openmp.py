"""Running CPU kernels on another library's OpenMP threads.

Those spin for milliseconds after each parallel region. So they start at once, while a pool of our own would have to be
woken, and would then compete with them for the cores.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from .base import Launcher, Memory, Runner
from .cpu import Cpu

_forked = False  # A child has none of its parent's OpenMP threads, and would wait for them for ever.


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class OpenMpLauncher(Launcher):
    """`parallel` is the address of GOMP_parallel, and `team_size` tells how many threads that will start."""

    def __init__(self, cpu: Cpu, parallel: int, team_size: Callable[[], int]) -> None:
        self._cpu, self._team_size = cpu, team_size
        self._team = np.array([parallel, cpu.threads], np.uintp)

    def load(self, module: bytes, parallel: bool) -> Runner:
        function, team_size, team = self._cpu.load_inline(module), self._team_size, self._team.ctypes.data
        alone, on_team = function.on_arrays, function.twin("main_openmp")  # Older bundles lack it.
        on_own_threads = functools.cache(lambda: self._cpu.load(module, parallel))

        def run(memories: Iterable[Memory], numbers: Sequence[int]) -> None:
            if numbers[0] == 1 or team_size() == 1:
                alone(memories, numbers)
            elif on_team and not _forked:
                on_team.on_arrays((*memories, team), numbers)
            else:
                on_own_threads()(memories, numbers)

        return run

    def allocate(self, nbytes: int) -> Memory:
        return self._cpu.allocate(nbytes)

    def constant(self, array: np.ndarray) -> Memory:
        return self._cpu.constant(array)

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        self._cpu.copy(source, start, target, at, nbytes)


def openmp_launcher(cpu: Cpu, user: str, team_size: Callable[[], int]) -> Launcher:
    """On the threads of the OpenMP runtime that the shared library `user` calls, if it links to one."""
    # GNU's interface, which Intel's and LLVM's runtimes have too.
    if (linked := getattr(ctypes.CDLL(user), "GOMP_parallel", None)) is None:
        return cpu
    # As for the loader, the process's global symbols come first, and a preloaded runtime is among those.
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", linked)
    return OpenMpLauncher(cpu, ctypes.cast(parallel, ctypes.c_void_p).value or 0, team_size)
