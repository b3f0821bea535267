"""Mixtures of experts: the product of rows that are sorted by expert, each with its own expert's matrix.

How many rows an expert gets depends on data, but shapes must not. So the rows go into tiles of one expert each. A tile
has as many rows as an expert gets on average, which needs at most two tiles for each expert, and one for each row.
Few rows therefore read only the chosen experts, and many cost at most twice the multiplications that are needed.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen_runtime._extents import ceil_div, smallest
from opgen_runtime._graph import node, shapes
from opgen_runtime.torch._backend import Site


@torch.library.custom_op("opgen_export::experts", mutates_args=())
def _experts(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each matrix lies as a linear layer's. Rows after the last of the `ends` give zeros."""
    *groups, rest = x.tensor_split(ends.long())
    return torch.cat([*map(torch.nn.functional.linear, groups, weights), x.new_zeros(len(rest), weights.shape[1])])


@_experts.register_fake
def _(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weights.shape[1]))


EXPERTS = torch.ops.opgen_export.experts.default
# By name, since transformers' exists only once that is imported.
_GROUPED_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def as_experts(target: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call, if it is such a product."""
    if str(target) not in _GROUPED_PRODUCTS:
        return None
    x, weights, ends, *others = *args, *kwargs.values(), None
    is_plain = (x.dim(), weights.dim()) == (2, 3) and ends is not None and all(it in (None, x.dtype) for it in others)
    return EXPERTS(x, weights.transpose(1, 2), ends) if is_plain else None


def _rows_at(x: Any, at: Any) -> Any:
    """A place beyond them is padding, and repeats the last. A gather would test its index for each element."""
    at = np.clip(at, 0, x.shape[0] - 1).reshape(at.size, *[1] * (x.ndim - 1))
    return x.trace.wrap(node("pick", x.dtype, x.node, at.node, detail=0, shape=(at.size, *x.shape[1:])))


def translate_experts(site: Site, x: Any, weights: Any, ends: Any) -> Any:
    (rows, depth), (experts, columns, _), wrap = x.shape, weights.shape, site.trace.wrap
    x, weights, ends = wrap(shapes.rounded(x.node)), wrap(shapes.rounded(weights.node)), ends.astype(shapes.INDEX)
    numbers = wrap(shapes.iota(rows))
    is_past = ends <= numbers[:, None]
    if (size := ceil_div(rows, experts)) == 1:
        y = np.einsum("rk,rnk->rn", x, _rows_at(weights, is_past.sum(1)))
    else:
        counts = ends - np.pad(ends[:-1], (1, 0))
        padding, tiles = -counts % size, wrap(shapes.iota(smallest(rows, 2 * experts))) * size
        is_tile_past = ends + np.cumsum(padding) <= tiles[:, None]
        places = (tiles - (is_tile_past * padding).sum(1))[:, None] + wrap(shapes.iota(size))
        tiled = wrap(shapes.rounded(_rows_at(x, places).node)).reshape(*places.shape, depth)
        y = np.einsum("trk,tnk->trn", tiled, _rows_at(weights, is_tile_past.sum(1)))
        y = _rows_at(y.reshape(places.size, columns), numbers + (is_past * padding).sum(1))
    return np.where(is_past[:, -1:], site.fixed(0, y.dtype), y)
