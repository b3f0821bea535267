"""The steps that a stepwise plan has only at certain extents. A bundle for every extent holds them too."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from .._arrays import dense, is_float
from .._graph import Node, constant, held_as, input_node, node, shapes
from .partition import Request, partition
from .problems import Problem

_SHAPE = (2, 3)


@functools.cache
def _spares(dtype: np.dtype, averages: bool) -> list[Problem]:
    x, wide = input_node(0, dtype, _SHAPE), input_node(1, held_as(dtype), _SHAPE)
    sources = [x, node("positive", dtype, wide)][: 1 + (wide.dtype != dtype)]
    # A reshape that strides cannot follow copies first, and a sum of nothing is a number.
    results = [*sources, *(shapes.reshape(shapes.transpose(it, (1, 0)), (it.size,)) for it in sources)]
    results.append(shapes.broadcast(node("scalar", dtype, detail=0), _SHAPE))
    if is_float(dtype):
        # A gradient has no zeros beside a slice that is whole, and no sum for a broadcast along an extent of 1.
        results += [shapes.broadcast(constant(0, wide.dtype), _SHAPE), shapes.reduced("sum", wide, (0,))]
    if averages:
        results.append(shapes.reduced("mean", shapes.along(x, 0, range(0)), (0,)))
    views = tuple(dense(_SHAPE, it.dtype) for it in (x, wide))
    plans = (partition(Request((it,), strategy="stepwise"), views, (None,)) for it in results)
    return [it for plan in plans for it in plan.problems]


def spare_problems(nodes: Sequence[Node]) -> Iterator[Problem]:
    averaged = {it.dtype for it in nodes if it.op == "mean"}
    for dtype in dict.fromkeys(it.dtype for it in nodes if it.op != "record"):
        yield from _spares(dtype, dtype in averaged)
