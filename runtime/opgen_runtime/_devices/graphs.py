"""Playing commands on a stream of CUDA or HIP: launch by launch at first, and as a graph once they are repeated."""

import collections
import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof, byref, c_ulonglong, c_void_p
from typing import Any

from .._errors import DeviceError
from .base import FEWEST_LAUNCHES, Command, Copy
from .launches import Arguments, Launch, launch_each, launches_of
from .streams import Vendor

# A graph takes about as long to build as its launches take this many times, so it is built after as many.
PLAIN_PLAYS = 3
# How many graphs a list of launches may have, and how many of its plays without one are remembered.
KEPT_GRAPHS, KEPT_PLAYS = 4, 12
# Updating a node costs about as much as launching its kernel.
UPDATED_SHARE = 0.25

_spare_arguments: list[Arguments] = []
# The driver is not called from a finaliser, which may run during a capture.
_dropped: dict[Vendor, list[tuple[c_void_p, c_void_p]]] = collections.defaultdict(list)


class _Graph:
    """A chain of kernel nodes, for one stream: a graph's launches would wait for each other on any."""

    def __init__(self, vendor: Vendor, launches: Sequence[Launch], addresses: list[int], arguments: Arguments) -> None:
        self._graph, self._executable, self._dropped = c_void_p(), c_void_p(), _dropped[vendor]
        self._vendor, self._launches, self.addresses, self.stream = vendor, launches, addresses, arguments.handle
        self._nodes: list[c_void_p] = []
        with vendor.beside_captures():
            self._destroy_dropped()
            vendor.call("hipGraphCreate", byref(self._graph), 0)
            for number, (_, _, _, (function, *_)) in enumerate(launches):
                last = self._nodes[-1] if number else None
                self._nodes.append(vendor.append_node(self._graph, last, function, self._node(number, arguments)))
            vendor.call("hipGraphInstantiateWithFlags", byref(self._executable), self._graph, c_ulonglong(0))

    def __del__(self) -> None:
        self._dropped.append((self._executable, self._graph))

    def _destroy_dropped(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                for name, handle in zip(("hipGraphExecDestroy", "hipGraphDestroy"), self._dropped.pop()):
                    if handle:
                        self._vendor.call(name, handle)

    def _node(self, number: int, arguments: Arguments) -> bytes:
        signature, bindings, constants, head = self._launches[number]
        write, pointers = arguments[signature]
        write(*[self.addresses[n] + at for n, at in bindings], constants)
        return self._vendor.kernel_node(head[0].value, head[1:4], head[4:7], head[7], addressof(pointers))

    def update(self, nodes: Iterable[int], addresses: list[int], arguments: Arguments) -> None:
        self.addresses = addresses
        for number in nodes:
            parameters = self._node(number, arguments)
            self._vendor.call("hipGraphExecKernelNodeSetParams", self._executable, self._nodes[number], parameters)

    def launch(self, arguments: Arguments) -> None:
        self._vendor.call("hipGraphLaunch", self._executable, arguments.stream)


class _Repeated:
    """Launches that get a graph when they come again with the same addresses, or nearly."""

    def __init__(self, vendor: Vendor, launches: Sequence[Launch]) -> None:
        self._vendor, self._launches, self._lock = vendor, launches, threading.Lock()
        self._most_stale = UPDATED_SHARE * len(launches) if vendor.can_update_graphs else 0
        self._graphs: collections.deque[_Graph] = collections.deque(maxlen=KEPT_GRAPHS)
        self._plain: collections.deque[list[int]] = collections.deque(maxlen=KEPT_PLAYS)
        self._plain_plays, self._patience = 0, PLAIN_PLAYS
        self._users: list[list[int]] = []

    def _stale(self, earlier: list[int], addresses: list[int]) -> set[int]:
        """The launches that bind a memory which has moved."""
        if not self._users:
            users: list[list[int]] = [[] for _ in addresses]
            for number, (_, bindings, _, _) in enumerate(self._launches):
                for memory, _ in bindings:
                    users[memory].append(number)
            self._users = users
        return set().union(*itertools.compress(self._users, map(operator.ne, earlier, addresses)))

    def _graph_for(self, addresses: list[int], arguments: Arguments) -> _Graph | None:
        graphs = [it for it in self._graphs if it.stream == arguments.handle]
        for graph in graphs:
            if graph.addresses == addresses:
                return graph
        for graph in graphs:
            if len(stale := self._stale(graph.addresses, addresses)) <= self._most_stale:
                self._graphs.remove(graph)  # Until it is whole again.
                graph.update(stale, addresses, arguments)
                self._graphs.append(graph)
                return graph
        if self._plain_plays >= self._patience and self._is_familiar(addresses):
            self._patience *= 2  # However addresses change, building stays a small part of the time.
            with contextlib.suppress(DeviceError):  # The launches work without it.
                self._graphs.append(graph := _Graph(self._vendor, self._launches, addresses, arguments))
                return graph
        self._plain_plays += 1
        self._plain.append(addresses)
        return None

    def _is_familiar(self, addresses: list[int]) -> bool:
        return sum(len(self._stale(it, addresses)) <= self._most_stale for it in self._plain) >= PLAIN_PLAYS - 1

    def __call__(self, addresses: Sequence[int], arguments: Arguments) -> None:
        if not self._vendor.is_capturing(arguments.handle):
            with self._lock:
                # Plain numbers, since an address may be keeping its memory.
                if graph := self._graph_for([*map(operator.index, addresses)], arguments):
                    return graph.launch(arguments)
        launch_each(self._vendor, self._launches, addresses, arguments)


def _copy(vendor: Vendor, copies: Sequence[Copy], addresses: Sequence[int], arguments: Arguments) -> None:
    for (source, start), (target, at), nbytes in copies:
        vendor.copy(addresses[source] + start, addresses[target] + at, nbytes, arguments.handle)


def _part(vendor: Vendor, kind: type, commands: Any) -> Callable[[Sequence[int], Arguments], None]:
    if kind is Copy:
        return functools.partial(_copy, vendor, [*commands])
    launches = launches_of(commands)
    if len(launches) < FEWEST_LAUNCHES:
        return functools.partial(launch_each, vendor, launches)
    return _Repeated(vendor, launches)


def on_stream(vendor: Vendor, commands: Sequence[Command]) -> Callable[[Sequence[int], int], None]:
    """A function of the memories' addresses and a stream. Copies are queued between graphs."""
    parts = [_part(vendor, kind, alike) for kind, alike in itertools.groupby(commands, type)]
    read_current, identity = vendor.read_current, vendor.identity

    def play(addresses: Sequence[int], stream: int) -> None:
        try:
            arguments = _spare_arguments.pop()
        except IndexError:
            arguments = Arguments()
        if stream != arguments.handle:
            arguments.stream.value = arguments.handle = stream
        if not read_current(arguments.current_pointer) and arguments.current[0] == identity:
            for part in parts:
                part(addresses, arguments)
        else:
            with vendor.current():
                for part in parts:
                    part(addresses, arguments)
        _spare_arguments.append(arguments)

    return play
