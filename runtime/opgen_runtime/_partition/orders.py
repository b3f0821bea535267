"""The order in which a value's axes would lie in memory, if it lay as the arrays that it is made from do."""

import contextlib
from collections.abc import Callable, Sequence

from .._arrays import View, dense
from .._extents import example, is_plural
from .._graph import REDUCERS, SCATTERS, Node, postorder, shapes
from .._problems import POSITION
from .._revisions import in_force
from .strides import NoStrides, strides_over, walk_of

Order = tuple[int, ...]

_WITHOUT_ORDER = ("iota", "broadcast", "window", *SCATTERS)
_IN_MEMORY = ("input", "attention", *REDUCERS)


def _reshaped(order: Order, it: Node) -> Order | None:
    """Only speed depends on the answer, so open extents count as their examples."""
    before, after = (tuple(map(example, each.shape)) for each in (it.args[0], it))
    with contextlib.suppress(NoStrides):
        strides = strides_over(walk_of(dense(before, POSITION, order)), after)
        return tuple(sorted(range(len(after)), key=lambda axis: (after[axis] > 1, -strides[axis])))
    return None


def _models(it: Node) -> tuple[Node, ...]:
    """The arguments whose order it may follow."""
    if it.op in (*_WITHOUT_ORDER, *_IN_MEMORY) or not example(it.size):
        return ()
    if it.op == "pick":
        source = it.args[0]
        is_alike = [*map(is_plural, source.shape)] == [*map(is_plural, it.shape)]
        return (source,) * is_alike
    keeps_axes = it.op in ("reshape", "transpose", "slice", "concatenate")
    return tuple(arg for arg in it.args if keeps_axes or arg.shape == it.shape)


class Orders:
    """`view_of` tells how an input or a reduction's results lie."""

    def __init__(self, view_of: Callable[[Node], View]) -> None:
        self._view_of, self._known = view_of, dict[Node, Order | None]()

    def _derived(self, it: Node) -> Order | None:
        if it.op in _IN_MEMORY:
            view = self._view_of(it)
            repeats = any(is_plural(extent) and not example(step) for extent, step in zip(view.shape, view.strides))
            return None if repeats else view.order()
        order = next(filter(None, map(self._known.get, _models(it))), None)
        if order and it.op == "transpose":
            return tuple(map(it.detail.index, order))
        return _reshaped(order, it) if order and it.op == "reshape" else order

    def of(self, value: Node) -> Order | None:
        """From the slowest axis to the fastest."""
        for it in postorder([value], lambda it: () if it in self._known else _models(it)):
            if it not in self._known:
                self._known[it] = self._derived(it)
        return self._known[value]

    def images(self, values: Sequence[Node]) -> set[Node]:
        """The nodes that keep their order if they are stored: what windows slide over, and what is resampled.

        The latter do so only where row-major would take a transposition.
        """
        resampled = set[Node]()
        for it in postorder(values) if in_force("an image that is resampled keeps the order of its axes") else ():
            if len(it.shape) > 3 and (it.op == "pick" or not resampled.isdisjoint(_models(it))):
                resampled.add(it)
        resampled |= {shapes.viewed(it.args[0]) for it in resampled if it.op == "pick"}
        turned = (it for it in resampled if (order := self.of(it)) and len(order) > 3 and order[-1] != len(order) - 1)
        return {it for it in (*shapes.beneath_windows(values), *turned) if it.op not in (*REDUCERS, "reshape")}
