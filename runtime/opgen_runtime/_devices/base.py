"""What every device offers."""

import abc
import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._faults import CLEAR_STATUS, STATUS_BYTES, fault_in
from .._resources import host_memory
from .targets import Target

# Host memory is a NumPy array and a GPU's an `Allocation`. In a call on another library's arrays it may be an address.
Memory = Any
Runner = Callable[[Iterable[Memory], Sequence[int]], None]
# The number of one of a call's memories, and an offset into it: a multiple of 256 bytes, but any in a copy.
Place = tuple[int, int]
Play = Callable[[Sequence[Memory]], None]
# All the launches of one call. It takes a list of memories, which it may change, and the call's scalars.
Run = Callable[[list[Memory], Any], None]

# For a graph of CUDA or HIP. Fewer launches cost hardly more than finding their graph does.
FEWEST_LAUNCHES = 8

_idle_statuses: list[tuple[int, Any]] = []


class Dispatch(NamedTuple):
    """`module` is what `Launcher.load` gave. `numbers` are the counts and then the words of its `main`."""

    module: Any
    bindings: tuple[Place, ...]
    numbers: tuple[int, ...]


class Copy(NamedTuple):
    source: Place
    target: Place
    nbytes: int


Command = Dispatch | Copy


def in_turn(plays: Sequence[Play]) -> Play:
    def play_all(memories: Sequence[Memory]) -> None:
        for play in plays:
            play(memories)

    return plays[0] if len(plays) == 1 else play_all


class Unrolled(NamedTuple):
    """Python's source for some commands, with the `names` that it uses. Memory n is the variable `m<n>`.

    One thread at a time may run the `lines`, unless the `obstacle` is true. `afterwards` must follow even an error.
    `status` gives the memory for kernels that look for faults.
    """

    names: dict[str, Any]
    obstacle: str
    lines: list[str]
    afterwards: str
    status: Callable[[], int]


class Launcher(abc.ABC):
    """All that a plan needs to run: a device with IREE's runtime, or another library's stream."""

    @abc.abstractmethod
    def load(self, module: bytes, parallel: bool) -> Any:
        """The module of a `Dispatch`. Small work (`parallel` false) never wakes a CPU's thread pool."""

    def load_all(self, modules: Sequence[tuple[bytes, bool]]) -> list[Any]:
        """`load` for each pair of arguments, side by side where that is quicker."""
        return [self.load(*it) for it in modules]

    @abc.abstractmethod
    def sequence(self, commands: Sequence[Command]) -> Play:
        """A function that runs the commands in order, on the memories that it is given. Threads may share it."""

    def unrolled(self, commands: Sequence[Command]) -> Unrolled | None:
        """What `sequence` would do, if its own overhead is worth saving."""
        return None

    def in_pieces(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        """The workgroups of a module's dispatches and the most for one launch, which a launcher may lower."""
        return counts

    def named_sequence(self, commands: Sequence[Command], names: Sequence[str]) -> Play:
        """`sequence`, with a name for each command. A GPU's profilers read the kernels' own names instead."""
        return self.sequence(commands)

    def watching(self, run: Run, inputs: int, outputs: int, checks: bool) -> Run:
        """`run`, with the faults that kernels find turned into errors. Every call goes through this.

        The first memories are so many inputs and outputs. If the call `checks`, `run` gets a status as its last one.
        This way suits a launcher whose calls block.
        """

        def watched(memories: list[Memory], scalars: Any) -> None:
            try:
                address, status = spare = _idle_statuses.pop()
            except IndexError:
                status = ctypes.create_string_buffer(STATUS_BYTES)
                spare = (address := ctypes.addressof(status)), status
            memories.append(address)
            run(memories, scalars)
            if status.raw != CLEAR_STATUS and (fault := fault_in(status.raw)):
                raise fault.error(fault.message)
            _idle_statuses.append(spare)

        return watched if checks else run

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """It may be dropped as soon as the last work on it has been queued."""

    @abc.abstractmethod
    def constant(self, array: np.ndarray) -> Memory:
        """Memory that holds the bytes which the array spans, and that nobody will write."""

    @abc.abstractmethod
    def copy(self, source: Memory, start: int, target: Memory, at: int, nbytes: int) -> None: ...


class Device(Launcher):
    """Runs modules in the order in which they are submitted. `targets` are those it runs, best first."""

    # What kernels assume of the address at which memory starts.
    alignment = 1
    # How many of the host's threads may share a call.
    threads = 1

    def __init__(self, name: str, model: str, driver: str, targets: tuple[Target, ...]) -> None:
        self.name, self.model, self.driver, self.targets = name, model, driver, targets
        self.is_gpu = targets[0].is_gpu

    @property
    def memory_bytes(self) -> int:
        return host_memory()

    @abc.abstractmethod
    def load_main(self, module: bytes) -> Runner:
        """The `main` of a module that may allocate and order its own work, run by IREE after all earlier work."""

    @abc.abstractmethod
    def upload(self, data: np.ndarray) -> Memory:
        """Memory that holds these bytes; on the CPU, the bytes themselves."""

    @abc.abstractmethod
    def download(self, memory: Memory, start: int, into: np.ndarray) -> None:
        """Wait for earlier work and read bytes. If a fault has spoilt them, raise its error instead."""

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    def finish(self, memory: Memory = None) -> None:
        """`synchronize`, and raise the error of a fault that has spoilt the memory or that this thread has queued."""
        self.synchronize()

    @abc.abstractmethod
    def borrow(self, address: int, nbytes: int, owner: object) -> Memory:
        """Another library's memory, from a multiple of `alignment`. `owner` is held until no work needs it."""

    @abc.abstractmethod
    def share(self, memory: Memory) -> int:
        """The address of memory that no queued work writes, for use on another library's streams."""

    def lend(self, memory: Memory) -> int:
        """`share` for any memory."""
        address = self.share(memory)
        self.finish(memory)
        return address

    @abc.abstractmethod
    def wait_for_stream(self, stream: int) -> None:
        """Wait for what another library has queued there; 0 is the default stream."""
