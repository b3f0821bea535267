"""Making rows of different lengths equal, so that a norm and a function of the row's halves share a kernel."""

import functools
import math
from collections.abc import Sequence

from .._graph import Node, node, rebuilt, shapes

_MAX_PARTS = 4
_PAIRWISE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def common_length(lengths: Sequence[int]) -> int | None:
    """The length that each is a small multiple of, if they differ."""
    lengths = [it for it in lengths if it > 1]
    length = math.gcd(*lengths)
    return length if length > 1 and length < max(lengths) <= _MAX_PARTS * length else None


def _parts(x: Node, axis: int, count: int) -> list[Node] | None:
    if not 1 < count <= _MAX_PARTS or x.shape[axis] % count:
        return None
    step = x.shape[axis] // count
    return [shapes.along(x, axis, range(start, start + step)) for start in range(0, x.shape[axis], step)]


def in_parts(result: Node, rows: int, length: int) -> Node:
    """A result with longer rows, as the concatenation of their parts."""
    is_multiple = result.shape and result.op != "record" and result.size % (rows * length) == 0
    parts = _parts(result, len(result.shape) - 1, result.size // (rows * length)) if is_multiple else None
    return shapes.concatenate(parts, len(result.shape) - 1) if parts else result


def folded(values: Sequence[Node], rows: int, length: int) -> list[Node]:
    """Each reduction of longer rows first combines their parts, element by element."""

    def replace(it: Node) -> Node:
        if it.op not in _PAIRWISE or it.size != rows or it.args[0].size % (rows * length) or not it.detail[0]:
            return it
        parts = _parts(it.args[0], it.detail[0][-1], it.args[0].size // (rows * length))
        return (
            it.with_args([functools.reduce(functools.partial(node, _PAIRWISE[it.op], it.dtype), parts)])
            if parts
            else it
        )

    return rebuilt(values, replace)
