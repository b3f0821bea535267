"""The steps that a stepwise plan has only at certain extents. A bundle for every extent holds them too."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from .._arrays import dense, is_float
from .._graph import Node, held_as, input_node, node, shapes
from .._problems import Problem
from .partition import Request, partition

_SHAPE = (2, 3)
_DIVISIONS = ("divide", "divide_by", "quick_divide", "quick_divide_by")


@functools.cache
def _spares(dtype: np.dtype, averages: bool) -> list[Problem]:
    x, wide = input_node(0, dtype, _SHAPE), input_node(1, held_as(dtype), _SHAPE)
    sources = [x, node("positive", dtype, wide)][: 1 + (wide.dtype != dtype)]
    # A reshape that strides cannot follow copies first, and a sum of nothing is a number.
    results = [*sources, *(shapes.reshape(shapes.transpose(it, (1, 0)), (it.size,)) for it in sources)]
    number, wide_number = (node("scalar", it.dtype, detail=0) for it in (x, wide))
    results += [shapes.broadcast(it, _SHAPE) for it in (number, node("astype", dtype, wide_number))]
    if is_float(dtype):
        # A gradient takes other steps through a broadcast along an extent of 1.
        results += [shapes.reduced("sum", wide, (0,)), node("divide", wide.dtype, wide_number, wide)]
        results += [node(op, wide.dtype, wide, wide) for op in ("add", "multiply", "divide")]
    if averages:
        results.append(shapes.reduced("mean", shapes.along(x, 0, range(0)), (0,)))
    views = tuple(dense(_SHAPE, it.dtype) for it in (x, wide))
    plans = (partition(Request((it,), strategy="stepwise"), views, (None,)) for it in results)
    return [it for plan in plans for it in plan.problems]


def _respelled(problem: Problem) -> Iterator[Problem]:
    """Whether a division takes a quicker way depends on the steps around it."""
    steps: Sequence[tuple] = problem.formula.options.steps if problem.formula.is_fused else ()
    for op in _DIVISIONS if steps and steps[-1][0] in _DIVISIONS else ():
        options = problem.formula.options._replace(steps=(*steps[:-1], (op, *steps[-1][1:])))
        yield problem._replace(formula=problem.formula._replace(options=options))


def spare_problems(nodes: Sequence[Node], own: Sequence[Problem]) -> list[Problem]:
    """For a graph of these nodes, whose stepwise plan has the problems `own`."""
    averaged = {it.dtype for it in nodes if it.op == "mean"}
    dtypes = dict.fromkeys(it.dtype for it in nodes if it.op != "record")
    spares = [it for dtype in dtypes for it in _spares(dtype, dtype in averaged)]
    return spares + [it for problem in (*own, *spares) for it in _respelled(problem)]
