"""The online softmax: a row's weighted sum of values, kept relative to the largest score so far."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._lower import Value, call, combine, constant, maximum, select


class Partial(NamedTuple):
    """Over some keys: the largest score, the sum of the weights `exp(score - top)`, and that of the weighted values."""

    top: Value
    total: Value
    sums: Value


def lowest(type: str) -> Value:
    """The score of a masked key."""
    return constant(-math.inf, type)


def weight(score: Value, top: Value) -> Value:
    """While all keys are masked it is 0."""
    return call("exp_term", score - select(top.eq(-math.inf), 0, top))


def score(product: Value, scale: Value, bias: Value | None) -> Value:
    """Rounded, since a product fused into `score - top` would leave the largest a residue. A masked NaN is lost."""
    scaled = call("product", product, scale)
    return scaled if bias is None else select(bias.eq(-math.inf), bias, scaled + bias)


def highest(scores: Sequence[Value]) -> Value:
    top, *others = scores
    for it in others:
        top = maximum(top, it)
    return top


def merged(a: Partial, b: Partial) -> Partial:
    top = maximum(a.top, b.top)
    first, second = weight(a.top, top), weight(b.top, top)
    return Partial(top, a.total * first + b.total * second, a.sums * first + b.sums * second)


def total_of(terms: Sequence[Value]) -> Value:
    return combine("add", terms)


def normaliser(total: Value) -> Value:
    """A row that is wholly masked gets zeros."""
    return select(total.eq(0), 0, call("reciprocal", total))
