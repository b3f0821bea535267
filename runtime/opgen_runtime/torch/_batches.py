"""Tensors that `vmap` has batched. They have no memory of their own, so a kernel takes their rows one by one.

torch has two kinds. `torch.vmap` makes one, and `is_grads_batched` and a vectorized Jacobian make an older one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

_OLDER_LEVELS = range(1, 64)


def is_batched(value: Any) -> bool:
    return isinstance(value, Tensor) and (
        _functorch.is_batchedtensor(value) or _functorch.is_legacy_batchedtensor(value)
    )


def _rows(tensor: Tensor, level: int) -> Sequence[Tensor]:
    """It has none without a batch of that level."""
    if _functorch.is_legacy_batchedtensor(tensor):
        return torch._remove_batch_dim(tensor, level, 0, 0).unbind()
    unwrapped, axis = _functorch._unwrap_batched(tensor, level)
    return () if axis is None else unwrapped.unbind(axis)


def _innermost_level(tensor: Tensor) -> int:
    if _functorch.is_legacy_batchedtensor(tensor):
        return max(level for level in _OLDER_LEVELS if len(torch._remove_batch_dim(tensor, level, 0, 0)))
    return _functorch.maybe_get_level(tensor)


def by_rows(run: Callable[[list], Sequence[Any]], values: Sequence[Any]) -> Sequence[Any]:
    """`run` for each row of the batched values, with the others as they are. Its results are batched in turn."""
    if not (batched := [it for it in values if is_batched(it)]):
        return run(list(values))
    level = max(map(_innermost_level, batched))
    rows = [_rows(it, level) if is_batched(it) else () for it in values]
    results = [
        by_rows(run, [own[row] if own else it for it, own in zip(values, rows)]) for row in range(max(map(len, rows)))
    ]
    add = torch._add_batch_dim if _functorch.is_legacy_batchedtensor(batched[0]) else _functorch._add_batch_dim
    return [add(torch.stack(it), 0, level) if isinstance(it[0], Tensor) else it[0] for it in zip(*results)]
