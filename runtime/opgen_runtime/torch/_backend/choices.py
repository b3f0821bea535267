"""Which of the translated operators torch.compile takes from torch. Export takes them all.

A choice never depends on the device, so that a recording on the CPU serves a GPU.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from ..._revisions import in_force
from .aten import TRANSLATIONS, pooling, pooling_gradients, runs, upsampling, writes
from .values import hints, identity, value_of

aten = torch.ops.aten

_SCATTERS = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_POOLS = (aten.max_pool2d_with_indices.default, aten.avg_pool2d.default)
_POOLS_BACKWARD = (aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default)
_UPSAMPLINGS = (torch.ops.opgen.upsample.default, torch.ops.opgen.upsample_backward.default)
# The change that brought each later translation, or None if torch's own kernels are quicker.
_CHANGES: dict[Any, str | None] = dict.fromkeys([*pooling.TABLE, *pooling_gradients.TABLE, *upsampling.TABLE])
_CHANGES |= dict.fromkeys([*_POOLS, *_POOLS_BACKWARD, *_UPSAMPLINGS], "pooling and upsampling")
_CHANGES |= dict.fromkeys(writes.TABLE.keys() - _SCATTERS, "writes at indices")
_CHANGES[aten.index_add.default] = "sums at indices"
_SMALL_WINDOW, _LARGEST_WINDOW = 4, 9
_TERMS_TO_WIDEN = 4  # For each element of the array.


def is_translated(target: Any) -> bool:
    if target not in _CHANGES:
        return target in TRANSLATIONS
    return (change := _CHANGES[target]) is not None and in_force(change)


def may_add_atomically() -> bool:
    """As torch's own `index_add` and `scatter_add` do on a GPU. Its other sums at indices sort them first."""
    return in_force("sums at indices") and not torch.are_deterministic_algorithms_enabled()


def _area(setting: Any) -> int:
    return math.prod(setting * (2 // len(setting))) if isinstance(setting, list | tuple) else setting**2


def reads_repeatedly(node: Node) -> bool:
    """Whether a kernel would compute each element of an operand several times."""
    if node.target in _POOLS:
        return _area(node.args[1]) > _SMALL_WINDOW
    return node.target in (*_POOLS_BACKWARD, *_UPSAMPLINGS, *runs.TABLE)


def is_written_in_parts(node: Node) -> bool:
    """A kernel that computed it along the way would work out every part for each element."""
    return node.target in _POOLS_BACKWARD


def _why_pooling_left(node: Node) -> str | None:
    arguments: list[Any] = [*node.args[node.target in _POOLS_BACKWARD :], ()]
    x, window, stride = arguments[:3]
    if any(not isinstance(value_of(it), torch.Tensor) for it in node.all_input_nodes):
        return "a window that changes from call to call"
    if _area(window) > _LARGEST_WINDOW or _area(stride or window) > _LARGEST_WINDOW:
        return "a large window"
    if node.target in _POOLS_BACKWARD and any(type(it) is not int for it in identity(value_of(x).shape[-2:])):
        return "the gradient of a pooling over images of changing size"
    if node.target is _POOLS_BACKWARD[0] and _area(window) > _SMALL_WINDOW * _area(stride or window):
        return "the gradient of maxima whose windows mostly overlap"
    return None


def _widens_much(node: Node) -> bool:
    """Whether a sum at indices would spend more on a copy of its array in 32 bits than on its terms."""
    x, dim, index, terms = (value_of(it) if isinstance(it, Node) else it for it in node.args[:4])
    if node.target is aten.index_add.default and writes.adds_rows(hints(x.shape), dim):
        return False
    count = math.prod(hints((terms if node.target is aten.index_add.default else index).shape))
    return x.element_size() < 4 and _TERMS_TO_WIDEN * math.prod(hints(x.shape)) > count


def why_left(node: Node) -> str | None:
    """Why torch is to run it, though it has a translation."""
    if node.target in _POOLS + _POOLS_BACKWARD:
        return _why_pooling_left(node)
    if node.target in _PUTS and any([*node.args[3:], node.kwargs.get("accumulate")]):
        return "a sum at indices in a fixed order"
    if node.target is aten.scatter_add.default and may_add_atomically() and not _widens_much(node):
        return None
    if node.target is aten.index_add.default and _widens_much(node):
        return "few narrow numbers that are added to many"
    if node.target in writes.TABLE and node.target not in _SCATTERS and torch.are_deterministic_algorithms_enabled():
        return "writes that may collide, under deterministic algorithms"
    if node.target in _SCATTERS:
        x, dim, index = (value_of(it) if isinstance(it, Node) else it for it in node.args[:3])
        if not writes.has_one_index_to_a_row(hints(x.shape), dim, hints(index.shape)):
            return "a scatter with other than one index to each row"
    return None
