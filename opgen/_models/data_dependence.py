"""Numbers and branches that depend on data, where tensors of fixed shapes can stand for them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opgen_runtime._errors import Unimplemented
from opgen_runtime._graph import postorder

aten = torch.ops.aten

_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_ON_NUMBERS = {getattr(operator, it) for it in ("add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge")}
_ON_NUMBERS.add(torch.sym_ite)
_READERS = (aten._assert_scalar.default, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def may_stay_a_tensor(node: Node) -> bool:
    """Whether it is an `item()` that goes only into arithmetic and assertions."""
    if node.target not in _ITEMS:
        return False
    numbers = postorder([node], lambda it: [each for each in it.users if each.target in _ON_NUMBERS])
    return all(it.target in _ON_NUMBERS or it.target in _READERS for each in numbers for it in each.users)


def as_number(x: Tensor) -> Tensor:
    """Python's would have 64 bits, which not every device has for floats."""
    return x.reshape(()).to(torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64)


def either(holds: Tensor, first: Sequence[Any], second: Sequence[Any]) -> list[Tensor]:
    """Of the results of both branches."""
    if not all(torch.is_tensor(a) and a.shape == b.shape for a, b in zip(first, second)):
        raise Unimplemented("both branches of a torch.cond must give tensors of the same shapes")
    return [torch.where(holds.reshape(()).bool(), a, b) for a, b in zip(first, second)]
