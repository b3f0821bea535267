"""Running CPU kernels on another library's OpenMP threads.

Those spin for milliseconds after each parallel region. So they start at once, while a pool of our own would have to be
woken, and would then compete with them for the cores.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from . import hal
from .base import Command, Copy, Dispatch, Launcher, Memory, Play, Runner
from .cpu import FEWEST_INLINE, Cpu, tail
from .recording import Module, is_for_recording, one_by_one

_forked = False  # A child has none of its parent's OpenMP threads, and would wait for them for ever.


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Profiler(NamedTuple):
    """The library's own: whether it is recording, and what marks a span of time with a name."""

    is_recording: Callable[[], bool]
    span: Callable[[str], AbstractContextManager]


class _TeamModule(NamedTuple):
    run: Runner
    record: hal.Recorder | None
    on_team: Module


def _with_team(command: Command, team: int) -> Command:
    """`team` is the number of the memory that describes it."""
    if isinstance(command, Copy) or command.numbers[0] == 1:
        return command
    return Dispatch(command.module.on_team, (*command.bindings, (team, 0)), command.numbers)


class OpenMpLauncher(Launcher):
    """`parallel` is the address of GOMP_parallel, and `team_size` tells how many threads that will start."""

    def __init__(self, cpu: Cpu, parallel: int, team_size: Callable[[], int], profiler: Profiler) -> None:
        self._cpu, self._team_size, self._profiler = cpu, team_size, profiler
        self._team = np.array([parallel, cpu.threads], np.uintp)

    def load(self, module: bytes, parallel: bool) -> _TeamModule:
        function, team_size, team = self._cpu.load_inline(module), self._team_size, self._team.ctypes.data
        alone, on_team = function.on_arrays, function.twin("main_openmp")  # Older bundles lack it.
        on_own_threads = functools.cache(lambda: self._cpu.load(module, parallel).run)

        def run(memories: Iterable[Memory], numbers: Sequence[int]) -> None:
            if numbers[0] == 1 or team_size() == 1:
                alone(memories, numbers)
            elif on_team and not _forked:
                on_team.on_arrays((*memories, team), numbers)
            else:
                on_own_threads()(memories, numbers)

        return _TeamModule(run, function.recorder(), Module(run, function.recorder("record_openmp")))

    def sequence(self, commands: Sequence[Command]) -> Play:
        """The caller's thread runs one command buffer, in which each step of several workgroups calls the team."""
        if not is_for_recording(commands, FEWEST_INLINE):
            return one_by_one(self, commands, tail)
        team_size, team = self._team_size, self._team.ctypes.data
        plays: dict[bool, Play] = {}

        def play(memories: Sequence[Memory]) -> None:
            has_team = team_size() > 1
            if has_team and _forked:
                return one_by_one(self, commands, tail)(memories)
            if has_team not in plays:
                shared = [_with_team(it, len(memories)) for it in commands] if has_team else commands
                plays[has_team] = self._cpu.recorded_sequence(shared, False)
            plays[has_team]((*memories, team))

        return play

    def named_sequence(self, commands: Sequence[Command], names: Sequence[str]) -> Play:
        """While the profiler records, the commands run one by one, each within a span of its name."""
        together, (is_recording, span) = self.sequence(commands), self._profiler

        def play(memories: Sequence[Memory]) -> None:
            if not is_recording():
                return together(memories)
            for command, name in zip(commands, names):
                alone = one_by_one(self, [command], tail)
                with span(name):
                    alone(memories)

        return play

    def allocate(self, nbytes: int) -> Memory:
        return self._cpu.allocate(nbytes)

    def constant(self, array: np.ndarray) -> Memory:
        return self._cpu.constant(array)

    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None:
        self._cpu.copy(source, start, target, at, nbytes)


def openmp_launcher(cpu: Cpu, user: str, team_size: Callable[[], int], profiler: Profiler) -> Launcher:
    """On the threads of the OpenMP runtime that the shared library `user` calls, if it links to one."""
    # GNU's interface, which Intel's and LLVM's runtimes have too.
    if (linked := getattr(ctypes.CDLL(user), "GOMP_parallel", None)) is None:
        return cpu
    # As for the loader, the process's global symbols come first, and a preloaded runtime is among those.
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", linked)
    return OpenMpLauncher(cpu, ctypes.cast(parallel, ctypes.c_void_p).value or 0, team_size, profiler)
