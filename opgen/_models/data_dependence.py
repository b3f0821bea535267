"""Numbers, shapes and branches that depend on data, where tensors of fixed shapes can stand for them."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opgen_runtime._errors import Unimplemented
from opgen_runtime._graph import postorder
from opgen_runtime.torch._backend import value_of

aten = torch.ops.aten

_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
_ON_NUMBERS = {torch.sym_ite, *(getattr(operator, it) for it in _ARITHMETIC)}
_READERS = (aten._assert_scalar.default, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def _may_be_a_tensor(number: Node) -> bool:
    """Whether it goes only into arithmetic and assertions."""
    numbers = postorder([number], lambda it: [each for each in it.users if each.target in _ON_NUMBERS])
    return all(it.target in _ON_NUMBERS or it.target in _READERS for each in numbers for it in each.users)


def _mask_of(node: Any) -> Node | None:
    """Of `x[mask]`."""
    if node.target is not aten.index.Tensor or len(node.args[1]) != 1:
        return None
    return node.args[1][0] if value_of(node.args[1][0]).dtype is torch.bool else None


def _count(node: Any, values: Mapping[Node, Any]) -> Tensor | None:
    """The length of its first axis, if that depends on data."""
    if mask := _mask_of(node):
        return values[mask].sum()
    is_first = node.target is operator.getitem and not node.args[1]
    if not is_first or node.args[0].target is not aten.unique_consecutive.default:
        return None
    x = values[node.args[0].args[0]]
    places = torch.arange(x.numel())
    return ((x != x[places - 1]) | (places == 0)).sum() if x.dim() == 1 else None


def _last_of_each_group(view: Any, values: Mapping[Node, Any]) -> Tensor | None:
    """For `x[mask].view(groups, -1, width)[:, -1]`, with which classifiers such as BART's find the end of each text."""
    (picked, shape), user = view.args, view
    while len(user.users) == 1 and (user is view or (user.target is aten.slice.Tensor and user.args[1] == 0)):
        (user,) = user.users
    if not (mask := _mask_of(picked)) or user.target is not aten.select.int or user.args[1:] != (1, -1):
        return None
    x, (groups, *rest) = values[picked.args[0]], map_arg(shape, values.__getitem__)
    if rest != [-1, x.shape[-1]] or x.dim() != values[mask].dim() + 1:
        return None
    counts = values[mask].flatten().cumsum(0)
    wanted = torch.arange(1, groups + 1) * (counts[-1] // groups)
    return x.flatten(0, -2)[(counts < wanted[:, None]).sum(1)][:, None]


def stand_in(node: Any, values: Mapping[Node, Any]) -> Tensor | None:
    """What serves its users as well as its value would. Python's floats have 64 bits, which not every device has."""
    if node.target in _ITEMS and _may_be_a_tensor(node):
        x = values[node.args[0]].reshape(())
        return x.to(torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64)
    if node.target is aten.sym_size.int and not node.args[1] and _may_be_a_tensor(node):
        return _count(node.args[0], values)
    return _last_of_each_group(node, values) if node.target in (aten.view.default, aten.reshape.default) else None


def either(holds: Tensor, first: Sequence[Any], second: Sequence[Any]) -> list[Tensor]:
    """Of the results of both branches."""
    if not all(torch.is_tensor(a) and a.shape == b.shape for a, b in zip(first, second)):
        raise Unimplemented("both branches of a torch.cond must give tensors of the same shapes")
    return [torch.where(holds.reshape(()).bool(), a, b) for a, b in zip(first, second)]
