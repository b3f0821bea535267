"""Summing down the columns in a kernel that sweeps the rows, as the gradient of a norm's weights needs.

The kernel adds up each band of rows, and a small second task adds up the bands. The order is fixed, with no atomics.
"""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np

from .._arrays import dense
from .._extents import ceil_div, is_plural, preferably, span
from .._graph import Node, held_as, node
from .._schedule import balanced_band
from .groups import Group, Strategy
from .strides import Move, NoStrides, Walk, merged, moved, transposition, walk_of
from .tasks import Destination, Task, loads_of, reframed

# A band is summed one row after another, so a longer one would err too much. Narrow types, for which a tally's
# bytes count double, get the most that is safe.
_BAND, _NARROW_BAND = 32, 64
_FEWEST_ROWS = 256
# Rows that vectors divide and that a workgroup's registers hold.
_SHORTEST, _LONGEST = 64, 2**14


def is_worth_a_tally(rows: int, length: int) -> bool:
    is_wanted = preferably(lambda: rows >= _FEWEST_ROWS and _SHORTEST <= length <= _LONGEST and length % 8 == 0)
    return is_wanted and length <= _LONGEST


def band_for(rows: int, length: int, dtypes: Collection[np.dtype]) -> int:
    """`dtypes` are those of the large inputs."""
    return balanced_band(rows, length, _NARROW_BAND if all(it.itemsize < 4 for it in dtypes) else _BAND)


def _suits(group: Group, strategy: Strategy) -> bool:
    if strategy == "fitted":
        return not group.is_across_columns() and is_worth_a_tally(group.rows, group.length)
    return strategy == "tallied" and group.length <= _LONGEST


def _tally(group: Group, task: Task) -> Task | None:
    shape, dtype = (task.rows, task.length), held_as(task.value.dtype)
    turned = reframed(task._replace(value=task.value.args[0], reduces=False), transposition(shape, (1, 0)))
    gains = any(it in group.nodes or it.detail[0] in group.members for it in loads_of([turned.value]))
    if not gains or (term := group.inlined(turned)) is None:
        return None
    streams = [it.dtype for it in group.loads if all(stride for _, stride in it.detail[1].digits)]
    band = group.band if is_plural(group.band) else band_for(group.rows, group.length, streams)
    sums = node("tally", dtype, detail=object(), shape=(ceil_div(group.rows, band), group.length))
    term = term._replace(
        target=Destination(sums, Walk(merged([(group.rows, 0), (group.length, dtype.itemsize)])), dtype)
    )
    frame = transposition(sums.shape, (1, 0))
    totals = moved(task.target.walk, Move("slice", shape, (task.rows, 1), (span(task.rows), range(1))))
    target = task.target._replace(walk=moved(totals, Move("broadcast", (task.rows, 1), frame.shape)))
    if not group.has_room(term):
        return None
    group.band = band
    group.add(term._replace(frame=group.frames[0]), per_row=False)
    load = node("load", dtype, detail=(sums, moved(walk_of(dense(sums.shape, dtype)), frame)))
    return Task(node("sum", task.value.dtype, load), target, task.rows, sums.shape[0], frame, reduces=True)


def tallied(group: Group, task: Task, loads: Sequence[Node], strategy: Strategy) -> Task | None:
    """If the group takes on the task's sum, the task of adding up its bands."""
    keeps_last_axis = task.frame.detail[-1:] != (len(task.frame.source) - 1,)
    sweeps_rows = group.reduces and not group.multiplies
    is_across = sweeps_rows and keeps_last_axis and (task.rows, task.length) == (group.length, group.rows)
    is_wide_sum = task.reduces and task.value.op == "sum" and held_as(task.value.dtype).itemsize >= 4
    if is_across and is_wide_sum and _suits(group, strategy) and not group.stores_any(loads):
        with contextlib.suppress(NoStrides):
            return _tally(group, task)
    return None
