"""The shapes of a traced function's results, for tensors whose extents `torch.compile` keeps symbolic."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._extents import Facts, Trial, evaluator, on_open_extents, settled, stored
from .._graph import MAX_COUNT, Graph

# It takes a (shape, dtype) for each tensor.
Tracing = Callable[..., Graph]


def _with_open_extents(trace: Tracing, tensors: Sequence[torch.Tensor], symbols: dict[str, Any]) -> tuple[Graph, list]:
    def traced(extents: dict[str, Any]) -> Graph:
        return trace(*((tuple(settled(extents.get(str(n), n)) for n in it.shape), it.dtype) for it in tensors))

    facts = Facts.of_extents(dict.fromkeys(symbols, (0, MAX_COUNT)))
    trial = Trial(facts, {name: it.node.hint for name, it in symbols.items()}, is_generic=True)
    graph = on_open_extents(trial, traced)
    in_torch = evaluator(symbols)
    for guard in trial.guards:
        bool(in_torch(guard.condition.flag.expression))  # torch now checks the same at every call.
    return graph, [[in_torch(stored(extent)) for extent in it.shape] for it in graph.results]


def result_extents(trace: Tracing, tensors: Sequence[torch.Tensor]) -> tuple[Graph, list[list[Any]]]:
    """The graph, and its results' shapes in torch's symbols. Each call still traces for its own shapes."""
    if symbols := {str(extent): extent for it in tensors for extent in it.shape if isinstance(extent, torch.SymInt)}:
        with contextlib.suppress(Exception):  # The function may need plain numbers. A real error comes again below.
            return _with_open_extents(trace, tensors, symbols)
    graph = trace(*((tuple(map(int, it.shape)), it.dtype) for it in tensors))
    return graph, [list(it.shape) for it in graph.results]
