"""A model's products with a single row, restated as sums, of which one kernel can hold several.

So a gate shares its launch with the product that it gates. A norm that only scales the row needs no launch either:
each sum is scaled instead, and works out the scale beside itself.
"""

import collections
from collections.abc import Sequence

from opgen_runtime._arrays import DTYPES, is_float
from opgen_runtime._extents import is_symbolic
from opgen_runtime._graph import OPERATIONS, Node, held_as, node, postorder, shapes

_F32 = DTYPES["f32"]
_FEWEST_SUMS = 64
# In a larger product, a few more instructions for each term could cost more than a launch.
_MOST_SCALED_TERMS = 2**25
_CONVERSIONS = ("astype", "positive")
_TOTALS = ("sum", "mean")


def _row_and_matrix(it: Node) -> tuple[Node, Node] | None:
    """Of a product of fixed extents whose matrix is read as it is stored."""
    if it.op != "dot" or held_as(it.dtype) != _F32 or it.detail[0] != (len(it.shape) - 1,):
        return None
    row, matrix = it.args
    if is_symbolic(row.size * matrix.size) or row.size != row.shape[-1] or it.size < _FEWEST_SUMS:
        return None
    return (row, matrix) if shapes.before_widening(matrix).op == "input" else None


def _wide(x: Node, shape: tuple[int, ...]) -> Node:
    return shapes.reshape(x if x.dtype == _F32 else node("astype", _F32, x), shape)


def _for_each_sum(scale: Node, count: int, depth: int) -> Node | None:
    """A number that is made of totals over `depth` elements, as a column in which each element has its own."""

    def operands(it: Node) -> Sequence[Node]:
        return it.args if it.op in (*OPERATIONS, *_CONVERSIONS, "reshape") else ()

    new: dict[Node, Node] = {}
    for it in postorder([scale], operands):
        if it.op in _TOTALS and it.args[0].size == depth:
            terms = shapes.broadcast(shapes.reshape(it.args[0], (depth,)), (count, depth))
            new[it] = node(it.op, it.dtype, terms, detail=((1,), it.detail[1]), shape=(count, 1))
        elif not operands(it):
            new[it] = shapes.reshape(it, ())
        else:
            args = [new[arg] for arg in it.args]
            new[it] = args[0] if it.op == "reshape" else node(it.op, it.dtype, *args, detail=it.detail)
    return new[scale] if new[scale].shape else None


def _unscaled(row: Node, count: int) -> tuple[Node, str, Node] | None:
    """The row before a norm scales it, the operation that does so, and the column of its scales."""
    depth = row.size
    if row.op == "reshape" or (row.op in _CONVERSIONS and is_float(row.args[0].dtype)):
        return _unscaled(row.args[0], count)
    if row.op not in ("multiply", "divide") or held_as(row.dtype) != _F32:
        return None
    for x, other in (row.args, row.args[::-1])[: 1 + (row.op == "multiply")]:
        if x.size != depth:
            continue
        if shapes.viewed(other).size == 1 and (scales := _for_each_sum(shapes.viewed(other), count, depth)):
            return _wide(x, (depth,)), row.op, _wide(scales, (count, 1))
        if not shapes.before_widening(other).args and (found := _unscaled(x, count)):  # A weight, or a number.
            return node(row.op, _F32, found[0], _wide(other, (other.size,))), *found[1:]
    return None


class SingleRows:
    """`scaled` gathers the scaled sums that have a kernel to themselves."""

    def __init__(self, values: Sequence[Node]) -> None:
        products = {it: factors for it in postorder(values) if (factors := _row_and_matrix(it))}
        alike = collections.Counter((row, it.size) for it, (row, _) in products.items())
        self._counts = {it: alike[row, it.size] for it, (row, _) in products.items()}
        self.scaled: set[Node] = set()

    def restated(self, old: Node, new: Node) -> Node:
        """`new` is the node `old` with restated arguments."""
        if old not in self._counts:
            return new
        (row, matrix), count, products = new.args, new.size, self._counts[old]
        scaled = _unscaled(row, count) if products * matrix.size <= _MOST_SCALED_TERMS else None
        if not scaled and products == 1:
            return new
        vector = scaled[0] if scaled else _wide(row, (row.size,))
        sums = shapes.reduced("sum", node("multiply", _F32, _wide(matrix, (count, row.size)), vector), (1,))
        if scaled:
            sums = node(scaled[1], _F32, sums, scaled[2])
            self.scaled.update([sums] * (products == 1))
        sums = shapes.reshape(sums, new.shape)
        return sums if new.dtype == _F32 else node("positive", new.dtype, sums)
