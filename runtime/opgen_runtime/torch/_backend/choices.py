"""Which of the translated operators torch.compile takes from torch. Export takes them all."""

from typing import Any

import torch
from torch.fx import Node

from .aten import TRANSLATIONS, pooling, upsampling, writes
from .values import hints, value_of

aten = torch.ops.aten

_SCATTERS = (aten.scatter.src, aten.scatter.value)
_ONLY_EXPORTED = {*pooling.TABLE, *upsampling.TABLE, *writes.TABLE} - {*_SCATTERS}


def is_translated(target: Any) -> bool:
    return target in TRANSLATIONS and target not in _ONLY_EXPORTED


def why_left(node: Node) -> str | None:
    """Why torch is to run it, though it has a translation."""
    if node.target in _SCATTERS:
        x, dim, index = (value_of(it) if isinstance(it, Node) else it for it in node.args[:3])
        if not writes.has_one_index_to_a_row(hints(x.shape), dim, hints(index.shape)):
            return "a scatter with other than one index to each row"
    return None
