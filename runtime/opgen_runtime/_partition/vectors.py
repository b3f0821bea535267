"""The computed vectors that a matrix multiplies. Each is stored, or every row would compute it again."""

import operator
from collections.abc import Callable, Iterator, Sequence

from .._extents import is_plural, is_symbolic, preferably
from .._graph import REDUCERS, VIEWS, Node, postorder

_MANY_ROWS = 64
# Working out a vector's element for each of so many terms takes a GPU less time than a launch.
_FEW_TERMS = 2**20


def _keeps_rows(it: Node) -> bool:
    """Whether it only shows its argument, without turning it or spreading it along the last axis."""
    if it.op == "astype":
        return it.args[0].dtype.itemsize < it.dtype.itemsize
    return it.op in ("broadcast", "reshape") and bool(it.args[0].shape) and is_plural(it.args[0].shape[-1])


def _vectors(total: Node, spares_launches: bool) -> Iterator[Node]:
    term = total.args[0]
    if spares_launches and not is_symbolic(term.size) and term.size <= _FEW_TERMS:
        return
    if term.op == "multiply" and len(term.shape) - 1 in total.detail[0]:
        for it in term.args:
            is_along_rows = bool(it.shape) and is_plural(it.shape[-1])
            while _keeps_rows(it):
                it = it.args[0]
            if is_along_rows and it.op not in VIEWS and preferably(operator.ge, term.size, _MANY_ROWS * it.size):
                yield it


def multiplied_vectors(values: Sequence[Node], is_loaded: Callable[[Node], bool], spares_launches: bool) -> set[Node]:
    """Those that combine an earlier reduction with other arrays, and their parts that a later step needs again.

    Such a part is the running sum of a model's layers, which each layer would otherwise add up from the start.
    """
    order, stored = list(postorder(values)), set[Node]()
    if not (vectors := [vector for it in order if it.op == "sum" for vector in _vectors(it, spares_launches)]):
        return stored
    deepest_user = {arg: it.depth for it in sorted(order, key=lambda it: it.depth) for arg in it.args}

    def computed_with(top: Node) -> list[Node]:
        return list(postorder([top], lambda it: () if it in stored or is_loaded(it) else it.args))

    def is_worth_storing(top: Node) -> bool:
        arrays = [it for it in computed_with(top) if it in stored or is_loaded(it)]
        return len(arrays) > 1 and any(it in stored or it.op in REDUCERS for it in arrays)

    for vector in vectors:
        if is_worth_storing(vector):
            for part in computed_with(vector):
                is_kept = deepest_user.get(part, 0) > vector.depth and part.shape == vector.shape
                if is_kept and part.op not in VIEWS and is_worth_storing(part):
                    stored.add(part)
            stored.add(vector)
    return stored
