"""Results that the caller does not differentiate, as a language model's logits beside its loss.

Autograd would fill a tensor with zeros for each, and the backward pass would read them. Told not to, it passes None,
and regions are given one zero that is broadcast.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from ..._revisions import in_force
from .kinds import Kinds
from .values import identity, nominal_bytes, value_of

# Smaller zeros cost less than the host's work to avoid them.
LEAST_SPARED_BYTES = 4 << 20


def cotangents_of(graph: Graph) -> dict[int, Node]:
    """By their places among the inputs."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return {place: it for place, it in inputs if it.name.startswith("tangents")}


def _is_fixed(value: Any) -> bool:
    """An empty one may stand for an effect, and is then None anyway."""
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return is_plain and all(type(it) is int for it in identity([*value.shape, *value.stride()])) and value.numel() > 0


def is_worth_sparing(captured: Graph, joint: Graph) -> bool:
    """None has no shape, so all must be fixed. Compiled autograd and subclasses of Tensor cannot take it."""
    nodes = cotangents_of(joint).values()
    if not in_force("unused results get one zero") or torch._dynamo.config.compiled_autograd or len(nodes) < 2:
        return False
    if any(map(is_traceable_wrapper_subclass, tree_leaves([it.meta.get("example_value") for it in captured.nodes]))):
        return False
    return all(_is_fixed(value_of(it)) for it in nodes) and max(map(nominal_bytes, nodes)) >= LEAST_SPARED_BYTES


def sparing_zeros(compiled: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """For the whole function. Its own node is the only compiled one that a call makes."""

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        first, results = torch.autograd._get_sequence_nr(), compiled(*inputs)
        for node in (getattr(it, "grad_fn", None) for it in results):
            if type(node).__name__ == "CompiledFunctionBackward" and node._sequence_nr() >= first:  # type: ignore[union-attr]
                node.set_materialize_grads(False)  # type: ignore[union-attr]
                break
        return results

    return run


def _only_regions_read(node: Node, kinds: Kinds) -> bool:
    return all(it in kinds.fused or (it in kinds.views and _only_regions_read(it, kinds)) for it in node.users)


def _zeros(like: Tensor, is_broadcast: bool) -> Callable[[], Tensor]:
    shape, strides, kind = tuple(like.shape), like.stride(), {"dtype": like.dtype, "device": like.device}
    if is_broadcast:
        return lambda: torch.zeros((), **kind).expand(shape)
    return lambda: torch.empty_strided(shape, strides, **kind).zero_()


def filling_cotangents(run: Callable[[list], Any], graph: Graph, kinds: Kinds) -> Callable[[list], Any]:
    """For the backward pass."""
    makers = {at: _zeros(value_of(it), _only_regions_read(it, kinds)) for at, it in cotangents_of(graph).items()}

    def filled(inputs: list) -> Any:
        for place, zeros in makers.items():
            if inputs[place] is None:
                inputs[place] = zeros()
        return run(inputs)

    return filled
