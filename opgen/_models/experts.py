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


def translate_experts(site: Site, x: Any, weights: Any, ends: Any) -> Any:
    rows, experts, wrap = x.shape[0], weights.shape[0], site.trace.wrap

    def taken(array: Any, at: Any) -> Any:
        """From the first axis. A place beyond it belongs to padding, which repeats the last."""
        at = np.clip(at, 0, array.shape[0] - 1).reshape(at.size, *[1] * (array.ndim - 1))
        # A gather would test its index for each element.
        return wrap(node("pick", array.dtype, shapes.rounded(array.node), at.node, detail=0, shape=(at.size, *array.shape[1:])))

    def group_of(places: Any, limits: Any) -> Any:
        return (limits <= places[:, None]).sum(1)

    ends, numbers = ends.astype(shapes.INDEX), wrap(shapes.iota(rows))
    owners = group_of(numbers, ends)
    if (size := ceil_div(rows, experts)) == 1:
        y = np.einsum("rk,rnk->rn", wrap(shapes.rounded(x.node)), taken(weights, owners))
    else:
        starts = np.pad(ends[:-1], (1, 0))
        counts = (ends - starts + (size - 1)) // size
        tile_ends, tiles = np.cumsum(counts), wrap(shapes.iota(smallest(rows, 2 * experts)))
        shifts = (tile_ends - counts) * size - starts  # The padding before each expert's rows.
        tile_owners = group_of(tiles, tile_ends)
        places = (tiles * size - taken(shifts, tile_owners))[:, None] + wrap(shapes.iota(size))
        y = np.einsum("trk,tnk->trn", taken(x, places).reshape(*places.shape, x.shape[1]), taken(weights, tile_owners))
        y = taken(y.reshape(places.size, weights.shape[1]), numbers + taken(shifts, owners))
    return np.where(owners[:, None] < experts, y, site.fixed(0, y.dtype))
