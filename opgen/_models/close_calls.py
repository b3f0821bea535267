"""Choices that hang on roundings, such as the greatest of two logits that are all but equal.

One noisy run seldom happens to make the other choice, though a right program may. So here it is made to.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from opgen_runtime.torch._backend import arguments_by_name

aten = torch.ops.aten

# Two values may change places if they are closer than so many times their typical error.
_MARGIN = 8
_GREATEST, _LEAST = (aten.argmax.default, aten.max.dim), (aten.argmin.default, aten.min.dim)
_SORTS = (aten.topk.default, aten.sort.default, aten.sort.stable)
_COMPARISONS = (aten.gt, aten.ge, aten.lt, aten.le)


def _margin(plain: torch.Tensor, noisy: torch.Tensor) -> torch.Tensor:
    """For each element: of its own error, or of the typical one, which small values such as probabilities lack."""
    errors, sizes = (it.nan_to_num(0, 0, 0).abs() for it in (noisy - plain, plain))
    relative = (errors / sizes).nanmedian().nan_to_num(0, 0, 0)
    return _MARGIN * torch.maximum(errors, 1.5 * torch.maximum(errors.median(), relative * sizes))


def _neighbours(node: Node, plain: torch.Tensor, noisy: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The places that a search or a sort gave, each replaced by that of a close neighbour in the order."""
    given = arguments_by_name(node.target, node.args, node.kwargs)
    if (axis := given["dim"]) is None or not plain.dim():
        plain, noisy, axis = plain.flatten(), noisy.flatten(), 0
    descending = given.get("largest", given.get("descending", node.target in _GREATEST))
    values, order = plain.sort(dim=axis, descending=descending, stable=True)
    margins = _margin(plain, noisy).gather(axis, order)
    chosen = order
    for shift in (1, -1):
        is_close = (values - values.roll(shift, axis)).abs() < margins
        is_close.select(axis, min(shift, 0)).fill_(False)
        chosen = torch.where(is_close, order.roll(shift, axis), chosen)
    count = places.shape[axis] if node.target in _SORTS else 1
    chosen, order = (it.narrow(axis, 0, count).reshape(places.shape) for it in (chosen, order))
    return torch.where(chosen != order, chosen, places)


def lost_if_close(node: Node, plain_args: Sequence[Any], noisy_args: Sequence[Any], plain: Any, noisy: Any) -> Any:
    """The `noisy` run's result of a call, with another choice than the `plain` run's wherever it was close."""
    is_comparison = getattr(node.target, "overloadpacket", None) in _COMPARISONS
    if not is_comparison and node.target not in (*_GREATEST, *_LEAST, *_SORTS):
        return noisy
    x, disturbed = plain_args[0], noisy_args[0]
    if is_comparison and x.is_floating_point():
        x, disturbed = x - plain_args[1], disturbed - noisy_args[1]
    if not x.is_floating_point() or not x.numel():
        return noisy
    if is_comparison:
        return torch.where(x.abs() < _margin(x, disturbed), ~plain, noisy)
    if isinstance(noisy, torch.Tensor):
        return _neighbours(node, x, disturbed, noisy)
    return [noisy[0], _neighbours(node, x, disturbed, noisy[1])]
