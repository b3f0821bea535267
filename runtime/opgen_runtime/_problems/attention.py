"""The problem of attention. Its axes are those of the batch, then the keys' heads, and then these four:

the query, the query's head among those that share a key's head, the key, and the element of a head. The views of v and
y have their own extent along the last.
"""

from collections.abc import Sequence

from .._arrays import View
from .options import AttentionOptions
from .problems import Operand, Problem, Scalar, problem

# The operands q, k, v and y, and the mask, which may be missing.
QUERIES, KEYS, ATTENDED, MIXTURES, MASK = range(5)


def attention_problem(operands: Sequence[Operand], scale: Scalar, is_causal: bool) -> Problem:
    """The operands have the shapes that the operator takes and gives."""
    q, k, v, y, *masks = (it.view for it in operands)
    *batch, heads, queries, _ = (1,) * (3 - len(y.shape)) + y.shape
    key_heads, keys = (1, *k.shape)[-3:-1]
    shape = (*batch, key_heads, queries, heads // key_heads, keys)

    def by_query(view: View, last: int) -> tuple[int, ...]:
        *outer, head, query, inner = view.broadcast_to((*batch, heads, queries, last)).strides
        return (*outer, head * shape[-2], query, head, inner)

    def of_queries(view: View) -> View:
        *outer, element = by_query(view, view.shape[-1])
        return view._replace(shape=(*shape, view.shape[-1]), strides=(*outer, 0, element))

    def of_keys(view: View) -> View:
        *outer, key, element = view.broadcast_to((*batch, key_heads, *view.shape[-2:])).strides
        return view._replace(shape=(*shape, view.shape[-1]), strides=(*outer, 0, 0, key, element))

    views = [of_queries(q), of_keys(k), of_keys(v), of_queries(y)]
    views += [it._replace(shape=views[0].shape, strides=(*by_query(it, keys), 0)) for it in masks]
    stated = problem(
        "attention.run",
        views[0].shape,
        [it._replace(view=view) for it, view in zip(operands, views)],
        options=AttentionOptions(is_causal),
        scalars=[scale],
        reduced=(len(shape) - 1, len(shape)),
        light=True,
    )
    return stated._replace(views=tuple(views))
