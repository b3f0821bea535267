"""Finding each task a group, without making the groups need each other."""

import math
from collections.abc import Collection, Sequence

from .._extents import magnitude
from .._graph import Node
from .._problems import MAX_BINDINGS
from .groups import Group, Strategy, Unit
from .tallies import tallied
from .tasks import Task, loads_of

# Looking further back would make a long graph take quadratic time.
_CANDIDATES = 8


def _record_needs(group: Group, needed: set[Unit], units: Sequence[Unit]) -> None:
    for unit in units:
        if unit is group or group in unit.needs:
            unit.needs |= needed - {group}


def awaited(tasks: Sequence[Task]) -> set[Node]:
    """The reductions that a larger sweep than their own needs, as a loss's gradient needs the count of its labels."""
    sizes = {it.target.owner: it.rows * it.length for it in tasks if it.reduces}
    sources = ((task, it.detail[0]) for task in tasks for it in loads_of([task.value]))
    return {
        source
        for task, source in sources
        if magnitude(sizes.get(source, math.inf)) < magnitude(task.rows * task.length)
    }


def updates_together(tasks: Sequence[Task], overwritten: Collection[Node]) -> list[tuple[Task, set]]:
    """Tasks that read the same overwritten input follow each other, each with the arrays that all of them need.

    In one kernel they can all write in place, as the parts of an optimiser's step for one tensor then do.
    """
    sources = [{it.detail[0] for it in loads_of([task.value])} for task in tasks]
    sets: list[tuple[set[Node], list[int]]] = []
    for place, own in enumerate(sources):
        linked = [it for it in sets if not it[0].isdisjoint(own)]
        merged = own.intersection(overwritten).union(*(it[0] for it in linked)), [n for it in linked for n in it[1]]
        sets = [*(it for it in sets if it not in linked), (merged[0], sorted([*merged[1], place]))]
    ordered = []
    for places in sorted(places for _, places in sets):
        arrays = {it for place in places for it in (*sources[place], tasks[place].target.owner)}
        ordered += [(tasks[it], arrays if 1 < len(places) < len(arrays) <= MAX_BINDINGS else set()) for it in places]
    return ordered


def join(
    task: Task,
    units: list[Unit],
    makers: dict[Node, list[Unit]],
    early: set[Node],
    strategy: Strategy,
    after: Sequence[Unit] = (),
    arrays: Collection = (),
) -> Group:
    """Put a task into a group of `units`, or a new one. `makers` has the units that store each node.

    A group that works out one of the `early` nodes is not made to wait for more than it does. The task runs
    later than the units that it comes `after`, though it reads nothing of theirs. Its group must have room for
    all the `arrays`.
    """
    loads = loads_of([task.value])
    direct = {unit for it in loads for unit in makers.get(it.detail[0], ())}
    indirect = set(after).union(*(unit.needs for unit in (*direct, *after)))
    latest = [*(it for it in reversed(units) if it in direct), *units[: -_CANDIDATES - 1 : -1]]
    groups = [it for it in dict.fromkeys(latest) if isinstance(it, Group) and it not in indirect]
    groups = [it for it in groups if early.isdisjoint(it.members) or direct <= {it, *it.needs}]
    groups = [it for it in groups if not arrays or len(it.arrays.union(arrays)) <= MAX_BINDINGS]
    for group in groups:
        if rest := tallied(group, task, loads, strategy):
            _record_needs(group, direct | indirect, units)
            makers[rest.value.args[0].detail[0]] = [group]
            return join(rest, units, makers, early, strategy)
    for group in groups if strategy != "stepwise" else ():
        if group.joined(task, loads, strategy):
            break
    else:
        units.append(group := Group(task))
        group.add(task, task.reduces)
    _record_needs(group, direct | indirect, units)
    return group
