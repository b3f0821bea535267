"""The computed factors of matrix products that are stored, since each tile would otherwise compute them again."""

import math
import operator
from collections.abc import Callable, Sequence

from .._arrays import is_float
from .._extents import example, preferably
from .._graph import OPERATIONS, PRODUCTS, Node, common_shape, held_as, postorder, shapes

_MANY_USES = 64


def _is_rounded(it: Node) -> bool:
    return it.op in ("input", "astype", "view", "attention") or held_as(it.dtype) == it.dtype


def _bytes(it: Node) -> int:
    return 0 if it.op == "iota" else example(it.size) * (it.dtype if _is_rounded(it) else held_as(it.dtype)).itemsize


def stored_factors(values: Sequence[Node], is_loaded: Callable[[Node], bool]) -> set[Node]:
    """Those that are no larger than the arrays that they are made of. Unpacked weights are larger.

    So is a padded image, but hardly, and strides alone then reach its windows. A depthwise product, which
    takes each element of the windows once, stores it however small they are.
    Narrow elements that are only chosen or moved are not stored either, since they would be stored in f32.
    """
    stored, windowed = set[Node](), shapes.beneath_windows(values)

    def is_array(it: Node) -> bool:
        return it in stored or is_loaded(it)

    for product in (it for it in postorder(values) if it.op in PRODUCTS):
        terms = math.prod(common_shape([it.shape for it in product.args]))
        for arg, factor in zip(product.args, map(shapes.before_widening, product.args)):
            if not factor.args or is_array(factor):
                continue
            below = [*postorder([factor], lambda it: () if is_array(it) else it.args)]
            computes = any(it.op in OPERATIONS and is_float(it.dtype) and not is_array(it) for it in below)
            is_small = factor in windowed or _bytes(factor) <= sum(_bytes(it) for it in below if is_array(it))
            is_worth_it = is_small and (computes or _is_rounded(factor))
            is_depthwise = factor in windowed and arg.size == terms
            if is_worth_it and (is_depthwise or preferably(operator.ge, terms, _MANY_USES * factor.size)):
                stored.add(factor)
    return stored
