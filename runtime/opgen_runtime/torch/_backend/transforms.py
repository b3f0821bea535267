"""Compiled graphs under forward-mode differentiation and `vmap`, whose tensors hold more than a kernel sees."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule

from ..._errors import Unimplemented
from .._batches import by_rows, is_batched
from .unused_results import cotangents_of

Run = Callable[[list], Any]


def keeping_tangents(compiled: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """Within a dual level, torch runs the graph that Dynamo captured."""

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        return (compiled if forward_ad._current_level < 0 else module)(*inputs)

    return run


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def taking_any_cotangents(plain: Run, repeatable: Run, graph: Graph) -> Run:
    """For a backward graph. `repeatable` leaves its inputs as they are, and gives results that no later call reuses."""
    places = [*cotangents_of(graph)]

    def run(inputs: list) -> Any:
        if forward_ad._current_level >= 0 and any(_has_tangent(inputs[it]) for it in places):
            raise Unimplemented(
                "a compiled backward pass has no forward-mode differentiation; run the forward pass within the dual "
                "level too"
            )
        return by_rows(repeatable, inputs) if any(is_batched(inputs[it]) for it in places) else plain(inputs)

    return run
