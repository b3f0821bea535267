"""The computed factors of matrix products that are stored, since each tile would otherwise compute them again."""

import math
import operator
from collections.abc import Callable, Sequence

from .._extents import example, preferably
from .._graph import PRODUCTS, Node, common_shape, held_as, postorder, shapes

_MANY_USES = 64


def _bytes(it: Node) -> int:
    is_rounded = it.op in ("input", "astype", "view")
    return 0 if it.op == "iota" else example(it.size) * (it.dtype if is_rounded else held_as(it.dtype)).itemsize


def stored_factors(values: Sequence[Node], is_loaded: Callable[[Node], bool]) -> set[Node]:
    """Those that are no larger than the arrays that they are made of. Unpacked weights and windows are larger."""
    stored: set[Node] = set()
    for product in (it for it in postorder(values) if it.op in PRODUCTS):
        terms = math.prod(common_shape([it.shape for it in product.args]))
        for factor in map(shapes.viewed, product.args):
            if not factor.args or is_loaded(factor):
                continue
            below = postorder([factor], lambda it: () if it in stored or is_loaded(it) else it.args)
            arrays = [it for it in below if it in stored or is_loaded(it)]
            is_small = _bytes(factor) <= sum(map(_bytes, arrays))
            if is_small and preferably(operator.ge, terms, _MANY_USES * factor.size):
                stored.add(factor)
    return stored
