"""The shapes of a traced function's results, for tensors whose extents `torch.compile` keeps symbolic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._graph import Graph


def _hint(extent: Any) -> int:
    return extent.node.hint if isinstance(extent, torch.SymInt) else extent


def result_extents(trace: Callable[..., Graph], tensors: Sequence[torch.Tensor]) -> tuple[Graph, list[list[Any]]]:
    """`trace` takes a (shape, dtype) for each tensor. Gives the graph for the present extents, and its results' shapes.

    A trace knows only numbers, so it is repeated with other values for each symbolic extent. That stays symbolic if
    every extent of the results either follows it or ignores it; else torch is made to compile anew when it changes.
    The guess decides only what is allocated. Each call traces for its own shapes, and checks its outputs.
    """

    def traced(changed: int | None = None, value: int = 0) -> Graph:
        def extent(it: Any) -> int:
            return value if isinstance(it, torch.SymInt) and _hint(it) == changed else _hint(it)

        return trace(*((tuple(map(extent, it.shape)), it.dtype) for it in tensors))

    def outline(graph: Graph) -> tuple[tuple, list[int]]:
        kinds = graph.returned, [(it.dtype, len(it.shape)) for it in graph.results]
        return kinds, [extent for it in graph.results for extent in it.shape]

    symbols: dict[int, list[torch.SymInt]] = {}
    for extent in (extent for it in tensors for extent in it.shape if isinstance(extent, torch.SymInt)):
        symbols.setdefault(_hint(extent), []).append(extent)
    kinds, present = outline(graph := traced())
    extents: list[Any] = list(present)
    for hint, alike in symbols.items():
        probes = {}
        for value in (3 * hint, 2):
            try:
                probes[value] = outline(traced(hint, value))
            except Exception:  # The function's own code may refuse an extent in any way.
                break
        places = [n for n, it in enumerate(probes.get(3 * hint, (0, []))[1][: len(present)]) if it != present[n]]
        follows = all(present[n] == hint for n in places) and all(
            probe == (kinds, [value if n in places else it for n, it in enumerate(present)])
            for value, probe in probes.items()
        )
        # Comparing symbols, or reading one as a number, makes torch check that again at every call. Equal extents
        # were changed together, so nothing is known of a call in which they differ.
        if probes and follows and all(it == alike[0] for it in alike):
            extents = [alike[0] if n in places else it for n, it in enumerate(extents)]
        else:
            list(map(int, alike))
    remaining = iter(extents)
    return graph, [[next(remaining) for _ in it.shape] for it in graph.results]
