"""Small values that take much arithmetic and that a large map broadcasts, as a batch does its masks.

Whether storing one pays depends on the extents, so only a caller that compiles for its own extents asks for them.
"""

from collections.abc import Sequence

from .._arrays import View
from .._graph import REDUCERS, VIEWS, Node, postorder, shapes
from .partition import memory_order
from .tasks import cost_of

_FEWEST_USES = 16
# In the units of `Operation.cost`: for each element of the large map, and for all. The latter is worth a few launches.
_LEAST_COST, _LEAST_WORK = 16, 2**28
# A value that stays the same along a vector is worked out once for all its lanes.
_LANES = 8


def _changes_along_vectors(arg: Node, user: Node, inputs: Sequence[View]) -> bool:
    order = memory_order(user.shape, inputs) or range(len(user.shape))
    fastest = next(it for it in reversed(order) if user.shape[it] > 1) - len(user.shape)
    return len(arg.shape) >= -fastest and arg.shape[fastest] > 1


def costly_tables(results: Sequence[Node], inputs: Sequence[View]) -> tuple[Node, ...]:
    """Only floats, since a kernel can no longer see that an index is in range once it is stored."""
    tables: dict[Node, None] = {}
    for user in (it for it in postorder(results) if it.size >= _LEAST_WORK // 128):
        for arg in (it for it in user.args if it.size * _FEWEST_USES <= user.size):
            table = shapes.viewed(arg)
            steps = [*postorder([table], lambda it: () if it in tables or it.op in REDUCERS else it.args)]
            if table.dtype.kind in "biu" or any(it.op in REDUCERS for it in steps):
                continue
            cost = sum(cost_of(it) for it in steps if it.size > 1 and it not in tables and it.op not in VIEWS)
            cost //= 1 if _changes_along_vectors(arg, user, inputs) else _LANES
            if cost >= _LEAST_COST and cost * user.size >= _LEAST_WORK:
                tables[table] = None
    return tuple(tables)
