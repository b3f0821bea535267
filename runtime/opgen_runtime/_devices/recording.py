"""Commands for IREE's runtime: all in one command buffer, or each through its module's `main`."""

import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import hal
from .base import Command, Copy, Launcher, Memory, Play, Runner, in_turn

# A device keeps this many command buffers, for calls that come again with the same memories.
KEPT_RECORDINGS = 128


class Module(NamedTuple):
    """`run` calls its `main`. The modules of older bundles cannot `record`."""

    run: Runner
    record: hal.Recorder | None
    parallel: bool = False


def is_for_recording(commands: Sequence[Command], fewest: int = 2) -> bool:
    return len(commands) >= fewest and all(isinstance(it, Copy) or it.module.record for it in commands)


class Script:
    """All of a command buffer but its memories. The table is what `record` reads: see docs/formats.md."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands  # Keeps the modules loaded.
        self._steps: list[hal.Recorder | Copy] = []
        entries = [8]
        for it in commands:
            if isinstance(it, Copy):
                self._steps += [it] * (it.nbytes > 0)
                continue
            module, bindings, numbers = it
            self._steps.append(module.record)
            for place in bindings:
                entries += place
            entries += numbers
        self._table = array.array("q", entries).tobytes()

    def record(self, queue: hal.Queue, buffers: Sequence[hal.Buffer]) -> hal.CommandBuffer:
        return queue.record(self._steps, self._table, buffers)


def one_by_one(launcher: Launcher, commands: Sequence[Command], tail: Callable[[Memory, int], Memory]) -> Play:
    """`tail` gives the part of a memory from an offset on."""

    def play_of(command: Command) -> Play:
        if isinstance(command, Copy):
            (source, start), (target, at), nbytes = command
            return lambda memories: launcher.copy(memories[source], start, memories[target], at, nbytes)
        run, (_, bindings, numbers) = command.module.run, command
        bound, offsets = zip(*bindings)
        if not any(offsets):
            return lambda memories: run(map(memories.__getitem__, bound), numbers)
        return lambda memories: run([tail(memories[n], at) if at else memories[n] for n, at in bindings], numbers)

    return in_turn([*map(play_of, commands)])
