"""Groups of a few neighbouring channels, as a group norm has them with the channels last.

Their lines are too short for a kernel's vectors. So sums are taken for each channel first, and what a group shares is
stored for each channel. The large kernels then run along all the channels.
"""

import math
from collections.abc import Sequence

from .._arrays import is_float
from .._extents import example, is_plural, is_symbolic
from .._graph import OPERATIONS, Node, held_as, node, postorder, shapes
from .expansion import number
from .groups import stable_form
from .orders import Orders

_FEWEST_ELEMENTS, _FEWEST_PIXELS = 2**18, 256
# Vectors fit a multiple of the first. A longer line than the second is worth fetching by itself, if they fit it.
_VECTOR, _SHORT_LINE, _LONGEST_LINE = 8, 32, 64


def _is_short(extent: int) -> bool:
    return not is_symbolic(extent) and 1 < extent <= (_LONGEST_LINE if extent % _VECTOR else _SHORT_LINE)


def _is_variance(it: Node) -> bool:
    form = stable_form(it) if it.op == "sum" else None
    return form is not None and form[0] == "centred_squares" and form[1].detail[0] == it.detail[0]


def _is_small(arg: Node, user: Node) -> bool:
    return 1 < example(arg.size) <= example(user.size) // _FEWEST_PIXELS


class ChannelGroups:
    """`new` has each node's replacement, and `tables` those that must be stored."""

    def __init__(self, values: Sequence[Node], orders: Orders) -> None:
        self.new: dict[Node, Node] = {}
        self.tables: list[Node] = []
        self._orders, nodes = orders, [*postorder(values)]
        self._has_variance = any(map(_is_variance, nodes))
        for old in nodes:
            args = tuple(self.new[arg] for arg in old.args)
            it = old if args == old.args else old.with_args(args)
            if old.op == "sum" and is_float(old.dtype) and old.dtype == old.args[0].dtype:
                it = self._by_channel(old) or it
            elif old.op.removeprefix("quick_").removesuffix("_by") in OPERATIONS:
                it = self._with_tables(old, it)
            self.new[old] = it

    def _fastest_axes(self, x: Node) -> tuple[int, int] | None:
        """That of the groups and the short one within a group, if x is large and has such.

        Without a variance, a short last axis is taken for a small plane, which has rules of its own.
        """
        if len(x.shape) < 3 or not any(map(_is_short, x.shape)) or example(x.size) < _FEWEST_ELEMENTS:
            return None
        axes = [axis for axis in self._orders.of(x) or () if is_plural(x.shape[axis])]
        is_grouped = len(axes) > 2 and _is_short(x.shape[axes[-1]]) and (self._has_variance or axes[-1] < max(axes))
        return (axes[-2], axes[-1]) if is_grouped else None

    def _by_channel(self, total: Node) -> Node | None:
        terms, axes = total.args[0], total.detail[0]
        if not (fastest := self._fastest_axes(terms)) or fastest[0] in axes or fastest[1] not in axes:
            return None
        across = tuple(axis for axis in axes if axis != fastest[1])
        pixels = math.prod(terms.shape[axis] for axis in across)
        if example(pixels) < _FEWEST_PIXELS:
            return None
        if _is_variance(total):
            x, mean = (self.new[it] for it in terms.args[0].args)
            return shapes.reduced("sum", _squares_by_channel(x, mean, across, pixels), fastest[1:])
        return shapes.reduced("sum", shapes.reduced("sum", self.new[terms], across), fastest[1:])

    def _with_tables(self, old: Node, it: Node) -> Node:
        fastest = any(_is_small(arg, it) for arg in it.args) and self._fastest_axes(old)
        if not fastest:
            return it
        groups, within = (axis - len(it.shape) for axis in fastest)

        def table(arg: Node) -> Node:
            shape = (1,) * (len(it.shape) - len(arg.shape)) + arg.shape
            if not (_is_small(arg, it) and is_float(arg.dtype) and is_plural(shape[groups])):
                return arg
            if is_plural(shape[within]):  # Such as a group's factor times its channels' weights.
                if (factor := shapes.viewed(arg)).op == "multiply":
                    self.tables.append(factor)
                return arg
            spread = shapes.broadcast(arg, shapes.replaced(shape, fastest[1], it.shape[within]))
            self.tables.append(node("positive", arg.dtype, spread))
            return self.tables[-1]

        return it.with_args(map(table, it.args))


def _squares_by_channel(x: Node, mean: Node, axes: tuple[int, ...], count: int) -> Node:
    """The sums of (x - mean)^2 over those axes, from each channel's own mean, so that one sweep gives both."""
    dtype, pixels = x.dtype, number(count, held_as(x.dtype))

    def squared_gap(a: Node, b: Node) -> Node:
        return node("square", dtype, node("subtract", dtype, a, b))

    own = node("divide_by", dtype, shapes.reduced("sum", x, axes), pixels)
    within = shapes.reduced("sum", squared_gap(x, own), axes)
    return node("add", dtype, within, node("multiply", dtype, squared_gap(own, mean), pixels))
