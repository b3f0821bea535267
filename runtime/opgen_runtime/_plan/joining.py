"""Finding each task a group, without making the groups need each other."""

from collections.abc import Sequence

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


def join(task: Task, units: list[Unit], makers: dict[Node, list[Unit]], strategy: Strategy) -> Group:
    """Put a task into a group of `units`, or a new one. `makers` has the units that store each node."""
    loads = loads_of([task.value])
    direct = {unit for it in loads for unit in makers.get(it.detail[0], ())}
    indirect = set[Unit]().union(*(unit.needs for unit in direct))
    latest = [*(it for it in reversed(units) if it in direct), *units[: -_CANDIDATES - 1 : -1]]
    groups = [it for it in dict.fromkeys(latest) if isinstance(it, Group) and it not in indirect]
    for group in groups:
        if rest := tallied(group, task, loads, strategy):
            _record_needs(group, direct | indirect, units)
            makers[rest.value.args[0].detail[0]] = [group]
            return join(rest, units, makers, strategy)
    for group in groups if strategy != "stepwise" else ():
        if group.joined(task, loads, strategy):
            break
    else:
        units.append(group := Group(task))
        group.add(task, task.reduces)
    _record_needs(group, direct | indirect, units)
    return group
