"""Which nodes opgen runs, which are only views, and why the others stay with torch."""

import operator
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._arrays import dense
from ..._graph import Trace, Traced, input_node
from .aten import VIEWS, Declined, element_type, is_supported
from .choices import is_translated, why_left
from .decompositions import decompositions, why_kept_whole
from .steps import fault, steps_of
from .values import SYMBOLS, hint, hints, operator_of, tensors_of, value_of

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_int_mm", "_scaled_mm", "_grouped_mm"}
_PRODUCTS |= {"staggered_mm"}
_NOT_TRANSLATED = "opgen has no translation"


def _why_untranslated(node: Node) -> str:
    target = operator_of(node)
    name = getattr(target, "_opname", "")
    if target in decompositions() and (reason := why_kept_whole(target, *map_arg((node.args, node.kwargs), value_of))):
        return reason
    if name == "embedding_dense_backward":
        return "a sum at indices in a fixed order"
    if name in _PRODUCTS:
        return "a matrix product"
    if "convolution" in name:
        return "a convolution"
    if "attention" in name:
        return "attention"
    return "random numbers" if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) else _NOT_TRANSLATED


def is_host_scalar(value: Any, device: torch.device) -> bool:
    """torch lets a CPU tensor of rank 0 stand beside GPU tensors."""
    return isinstance(value, torch.Tensor) and value.device != device and value.is_cpu and not value.dim()


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    return tuple(sorted(range(tensor.dim()), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def is_dense(tensor: torch.Tensor) -> bool:
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    steps = dense(shape, element_type(torch.uint8), memory_order(tensor)).strides
    return all(extent == 1 or stride == step for extent, stride, step in zip(shape, strides, steps))


def _why_not_fused_tensor(tensor: torch.Tensor) -> str | None:
    if not is_supported(tensor.dtype):
        return f"the type {tensor.dtype}"
    if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor():
        return "a tensor that is not plain strided memory"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"the device {tensor.device.type}"
    return "an extent that depends on data" if None in hints([*tensor.shape, *tensor.stride()]) else None


def _extends_a_cache(node: Node) -> bool:
    """Whether it appends a fixed amount to an input of changing length, and the graph returns the result.

    Such a length is new at each step of decoding, and planning for it takes far longer than torch's copy.
    """
    if node.target is not torch.ops.aten.cat.default or all(it.op != "output" for it in node.users):
        return False
    (kept, *added), axis = cast(list[Node], node.args[0]), node.args[1] if len(node.args) > 1 else 0
    if kept.op != "placeholder" or any(value_of(it).dim() != value_of(node).dim() for it in (kept, *added)):
        return False
    return [type(value_of(it).shape[axis]) is int for it in (kept, *added)] == [False, *[True] * len(added)]


def _stand_in(trace: Trace, place: int, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return trace.wrap(input_node(place, element_type(value.dtype), hints(value.shape)))
    return hint(value)


class Kinds:
    """`left` has the reason for each operator on tensors that is neither `fused` nor one of the `views`."""

    def __init__(self, graph: Graph) -> None:
        self.fused: set[Node] = set()
        self.views: set[Node] = set()
        self.left: dict[Node, str] = {}
        self._tried: dict[str, str | None] = {}
        self._has_gpu = any(it.is_cuda for node in graph.nodes for it in tensors_of(node))
        for node in graph.nodes:
            if node.op != "call_function" or not (tensors_of(node) or operator_of(node) is not node.target):
                continue
            if node.target is operator.getitem:
                for kind in (self.fused, self.views):
                    kind.update([node] * (node.args[0] in kind))
            elif reason := self._why_not_fused(node):
                self.left[node] = reason
            else:
                (self.views if node.target in VIEWS else self.fused).add(node)

    def base(self, node: Node) -> Node:
        """Whose memory it shows."""
        while node in self.views:
            node = node.args[0]  # type: ignore[assignment]
        return node

    def _why_not_fused(self, node: Node) -> str | None:
        if not is_translated(node.target):
            return _why_untranslated(node)
        results, values = tensors_of(node), [value_of(it) for it in node.all_input_nodes]
        tensors, device = [it for it in values if isinstance(it, torch.Tensor)], results[0].device
        if reason := next(filter(None, map(_why_not_fused_tensor, results + tensors)), None):
            return reason
        if any(not isinstance(it, (torch.Tensor, *SYMBOLS, int, float)) or hint(it) is None for it in values):
            return "a number that depends on data"
        if any(0 in hints(it.shape) for it in results + tensors * (node.target is not torch.ops.aten.cat.default)):
            return "an empty tensor"
        if node.kwargs.get("pin_memory") or (self._has_gpu and device.type == "cpu"):
            return "work on the CPU beside a GPU's"
        if reason := why_left(node):
            return reason
        if _extends_a_cache(node):
            return "a cache that grows"
        if node.target not in VIEWS:
            if any(it.device != device and not is_host_scalar(it, device) for it in tensors):
                return "a copy between devices"
            if not all(is_dense(it) and hint(it.storage_offset()) == 0 for it in results):
                return "a result with gaps"
        return self._try(node, values)

    def _try(self, node: Node, values: list) -> str | None:
        """Translate the node alone, and check the shapes that this gives."""
        trace, (step,) = Trace(Traced, [], len(values)), steps_of([node], node.all_input_nodes)
        operands = [_stand_in(trace, place, it) for place, it in enumerate(values)]
        if (key := repr((step, operands))) not in self._tried:
            try:
                result = step.translate(trace, operands, node.name)
            except Declined as reason:
                self._tried[key] = str(reason)
            else:
                found = [it.shape for it in (result if type(result) is list else [result])]
                if found != (wanted := [hints(it.shape) for it in tensors_of(node)]):
                    raise fault(node.name, node.target, f"It gave the shapes {found} for {wanted}.")
                self._tried[key] = None
        return self._tried[key]
