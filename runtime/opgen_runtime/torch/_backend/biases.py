"""Taking the bias out of a convolution, and its gradient too, so that both join the regions beside them.

On a GPU torch spends a kernel on each, which sweeps the whole image.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._revisions import in_force
from .aten import VIEWS, is_supported
from .choices import is_translated
from .rewrites import added
from .values import hints, identity, value_of

aten = torch.ops.aten


def _is_plain(image: Node) -> bool:
    x = value_of(image)
    is_float = x.is_floating_point() and is_supported(x.dtype)
    return is_float and x.layout is torch.strided and x.device.type in ("cpu", "cuda") and all(hints(x.shape))


def _meets_a_region(node: Node) -> bool:
    return any(_meets_a_region(it) if it.target in VIEWS else is_translated(it.target) for it in node.users)


def _add_afterwards(graph: Graph, convolution: Node) -> None:
    (x, weights, bias, *settings), add = convolution.args, functools.partial(added, graph, convolution)
    result = value_of(convolution)
    by_channel = add(aten.view.default, bias, [-1, *[1] * (result.dim() - 2)])
    whole = add(aten.add.Tensor, add(aten.convolution.default, x, weights, None, *settings), by_channel)
    if (value_of(whole).dtype, identity(value_of(whole).stride())) == (result.dtype, identity(result.stride())):
        convolution.replace_all_uses_with(whole)
        graph.erase_node(convolution)
    else:
        for it in (whole, *whole.all_input_nodes):
            graph.erase_node(it)


def _sum_apart(graph: Graph, gradients: Node) -> None:
    dy: Any = gradients.args[0]
    wanted: Any = gradients.args[-1]
    for item in [it for it in gradients.users if it.args[1] == 2]:
        # A norm of the channels can tally this sum, if they are its last axis.
        by_channel = added(graph, gradients, aten.permute.default, dy, [0, *range(2, rank := value_of(dy).dim()), 1])
        total = added(graph, gradients, aten.sum.dim_IntList, by_channel, [*range(rank - 1)])
        item.replace_all_uses_with(total)
        graph.erase_node(item)
    if any(wanted[:2]):
        gradients.update_arg(len(gradients.args) - 1, [*wanted[:2], False])
        gradients.meta["val"] = (*value_of(gradients)[:2], None)
    elif not any(it.users for it in gradients.users):
        for it in (*gradients.users, gradients):
            graph.erase_node(it)


def take_out_biases(graph: Graph) -> None:
    if not in_force("a convolution's bias joins the regions"):
        return
    for it in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if it.args[2] is not None and _is_plain(it) and _meets_a_region(it):
            _add_afterwards(graph, it)
    for it in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        if it.args[-1][2] and _is_plain(it.args[0]):
            _sum_apart(graph, it)
