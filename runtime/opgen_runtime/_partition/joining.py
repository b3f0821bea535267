"""Finding each task a group, without making the groups need each other."""

import math
from collections.abc import Sequence

from .._extents import magnitude
from .._graph import Node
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


def join(
    task: Task,
    units: list[Unit],
    makers: dict[Node, list[Unit]],
    early: set[Node],
    strategy: Strategy,
    after: Sequence[Unit] = (),
) -> Group:
    """Put a task into a group of `units`, or a new one. `makers` has the units that store each node.

    A group that works out one of the `early` nodes is not made to wait for more than it does. The task runs
    later than the units that it comes `after`, though it reads nothing of theirs.
    """
    loads = loads_of([task.value])
    direct = {unit for it in loads for unit in makers.get(it.detail[0], ())}
    indirect = set(after).union(*(unit.needs for unit in (*direct, *after)))
    latest = [*(it for it in reversed(units) if it in direct), *units[: -_CANDIDATES - 1 : -1]]
    groups = [it for it in dict.fromkeys(latest) if isinstance(it, Group) and it not in indirect]
    groups = [it for it in groups if early.isdisjoint(it.members) or direct <= {it, *it.needs}]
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
