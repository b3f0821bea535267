"""Sparing launches, on a device where one takes as long as a million elements of work."""

import contextlib
import copy
import itertools
from collections.abc import Iterator

from .._extents import is_symbolic, span
from .._graph import Node, constant, node
from .expansion import BOOL, INDEX
from .groups import Group, Unit
from .strides import Move, NoStrides, transposition
from .tasks import Task, reframed

# A kernel of so few elements takes no longer than an empty one.
SMALL_ELEMENTS = 2**15
_MOST_PIECES = 8


def _is_small_map(it: Group) -> bool:
    return not it.reduces and not it.accumulates and not is_symbolic(it.length) and it.length <= SMALL_ELEMENTS


def _pieces(guest: Group, host: Group) -> Iterator[Task]:
    """The guest's stores, cut to the host's size. Beside scatters, each is one that moves nothing."""
    count, length = guest.length // host.length, host.length
    for (value, target, _), piece in itertools.product(guest.stores, range(count)):
        if host.scatters:
            value = node("scatter", value.dtype, value, constant(0, INDEX), constant(True, BOOL))
        cut = Move("slice", (count, length), (1, length), (span(piece, piece + 1), span(length)))
        yield reframed(Task(value, target, 1, length, transposition((length,), (0,)), reduces=False), cut)


def _took_in(host: Group, guest: Group) -> bool:
    is_independent = host is not guest and host not in guest.needs and guest not in host.needs
    if not is_independent or guest.length % host.length or guest.length > _MOST_PIECES * host.length:
        return False
    trial = copy.copy(host)
    trial.frames, trial.stores, trial.nodes = [*host.frames], [*host.stores], {**host.nodes}
    with contextlib.suppress(NoStrides):
        for task in _pieces(guest, host):
            if not trial.has_room(task):
                return False
            trial.add(task, per_row=False)
        host.frames, host.stores, host.nodes = trial.frames, trial.stores, trial.nodes
        return True
    return False


def share_launches(units: list[Unit]) -> None:
    """Move small maps into the kernels of others, as a token's rotated queries into the one that writes its keys."""
    small = [it for it in units if isinstance(it, Group) and _is_small_map(it)]
    for guest in [it for it in small if not it.scatters and all(isinstance(to.owner, Node) for _, to, _ in it.stores)]:
        if host := next((it for it in small if _took_in(it, guest)), None):
            units.remove(guest)
            small.remove(guest)
            host.needs |= guest.needs
            for unit in units:
                if guest in unit.needs or host in unit.needs:
                    unit.needs = unit.needs - {guest} | {host, *host.needs}
