"""Operators without a translation, in terms of those that have one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgen_runtime.torch._backend import hint

aten = torch.ops.aten

_MEAN, _MAX = 1, 2


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Any:
    """Of a tensor without gaps, and within it."""
    shift = 0 if storage_offset is None else storage_offset - x.storage_offset()
    in_memory = x.permute(sorted(range(x.dim()), key=lambda axis: -hint(x.stride(axis))))
    last = shift + sum((extent - 1) * step for extent, step in zip(size, stride))
    if not in_memory.is_contiguous() or shift < 0 or last >= x.numel():
        return NotImplemented
    order = sorted(range(len(size)), key=lambda axis: -hint(stride[axis]))
    flat, count = in_memory.reshape(-1), 1
    for axis in reversed(order):
        if not statically_known_true(size[axis] == 1) and not statically_known_true(stride[axis] == count):
            places = (
                torch.arange(it).view(-1, *[1] * at) * step
                for at, (it, step) in enumerate(zip(size[::-1], stride[::-1]))
            )
            return flat[sum(places, shift)]
        count *= size[axis]
    return flat[shift : shift + count].view([size[it] for it in order]).permute([*map(order.index, range(len(size)))])


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:
        return NotImplemented
    values = x.reshape(-1).to(torch.promote_types(x.dtype, torch.float32))
    places = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)[:, None]) & (values <= max)).sum(1).to(x.dtype)


def _search(
    bounds: Tensor, x: Tensor, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Tensor:
    """Counted from the end, where a NaN belongs."""
    bounds, values = bounds.unsqueeze(-2) if bounds.dim() > 1 else bounds, x.unsqueeze(-1)
    above = bounds > values if right or side == "right" else bounds >= values
    return (bounds.shape[-1] - above.sum(-1)).to(torch.int32 if out_int32 else torch.int64)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """As where an image's tokens go into a text."""
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).view(x.shape)
    return torch.where(mask, source.reshape(-1)[torch.where(mask, places, 0)], x) if source.numel() else x


def _distances(a: Tensor, b: Tensor, p: float, mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = torch.arange(torch.sym_min(*rows.shape[-2:]))
    return rows[..., places, places]


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """Each bag looks at every index. Only a gradient needs the results after the first."""
    bounds = torch.cat([offsets, offsets.new_full((1,), indices.shape[0])])
    aten._assert_async.msg((bounds[0] == 0) & (bounds[:-1] <= bounds[1:]).all(), "the offsets must rise from 0")
    owners = _search(offsets, torch.arange(indices.shape[0]), right=True) - 1
    members = (owners == torch.arange(offsets.shape[0] - include_last_offset)[:, None]) & (indices != padding_idx)
    rows, members = aten.embedding(weight, indices), members[..., None]
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    if mode == _MAX:
        y = torch.where(members.any(1), torch.where(members, rows, -torch.inf).amax(1), 0)
    else:
        y = torch.where(members, rows, 0).sum(1) / (members.sum(1).clamp(min=1) if mode == _MEAN else 1)
    return y, *(indices.new_zeros(()) for _ in range(3))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([aten.grid_sampler_2d]),
    aten.as_strided.default: _as_strided,
    aten._is_all_true.default: torch.all,
    aten.histc.default: _histogram,
    aten.searchsorted.Tensor: _search,
    aten.bucketize.Tensor: lambda x, boundaries, **options: _search(boundaries, x, **options),
    aten.masked_scatter.default: _masked_scatter,
    aten._cdist_forward.default: _distances,
    aten.diagonal.default: _diagonal,
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
}
