"""Single numbers that follow from one which the call also updates, as Adam's corrections do from its count of steps."""

from collections.abc import Sequence

from .._graph import OPERATIONS, REDUCERS, Node, postorder, shapes

_CHEAP = 3


def derived_numbers(values: Sequence[Node]) -> set[Node]:
    """The costly ones that a map broadcasts. Such a count needs a kernel anyway, which may as well store them."""
    order = [*postorder(values)]
    inputs: dict[Node, set[Node]] = {}  # Of each number that is worked out from single numbers alone.
    costly: set[Node] = set()
    for it in order:
        if it.size == 1 and it.op not in REDUCERS and all(arg in inputs for arg in it.args):
            inputs[it] = {it} if it.op == "input" else set().union(*map(inputs.__getitem__, it.args))
            if (it.op in OPERATIONS and OPERATIONS[it.op].cost > _CHEAP) or not costly.isdisjoint(it.args):
                costly.add(it)
    counts = set().union(*(inputs.get(it, ()) for it in values))
    shared = (arg for it in order if it.size != 1 for arg in it.args if arg in costly)
    return {it for it in map(shapes.viewed, shared) if not counts.isdisjoint(inputs[it])}
