"""What the fake tensors and symbols on an FX graph's nodes tell."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What a symbol counts as where sizes are compared, so that no choice depends on the first call's extents.
_NOMINAL_EXTENT = 256


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    return [it for it in (value if isinstance(value, tuple | list) else [value]) if isinstance(it, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for views of one storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def arguments_by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Of a call of an ATen operator, with its defaults."""
    defaults = {it.name: it.default_value for it in target._schema.arguments}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def hint(number: Any) -> Any:
    """Its value in the call that was traced, or None if it depends on data. This adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLS) else number


def hints(numbers: Any) -> tuple:
    return tuple(map(hint, numbers))


def is_static(tensor: torch.Tensor) -> bool:
    return all(type(it) is int for it in tensor.shape)


@functools.lru_cache(2**12)
def _nominal(expression: Any) -> int:
    value = expression.subs(dict.fromkeys(expression.free_symbols, _NOMINAL_EXTENT))
    return int(value) if value.is_Integer and value > 0 else _NOMINAL_EXTENT


def nominal(extent: Any) -> int:
    return extent if type(extent) is int else _nominal(extent.node.expr)


def nominal_size(node: Node) -> int:
    return max((math.prod(map(nominal, it.shape)) for it in tensors_of(node)), default=0)


def nominal_bytes(node: Node) -> int:
    return sum(math.prod(map(nominal, it.shape)) * it.element_size() for it in tensors_of(node))


def identity(numbers: Any) -> tuple:
    """Equal for extents or strides that are equal in every call."""
    return tuple(it.node.expr if isinstance(it, SYMBOLS) else it for it in numbers)


def is_mutating(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def operator_of(node: Node) -> Any:
    """A checkpoint wraps a random operator in one that saves or restores the generator's state."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) and "rng_state" in node.target.name():
        return next(it for it in node.args if isinstance(it, torch._ops.OpOverload))
    return node.target


def name_of(target: Any) -> str:
    return getattr(target, "_opname", None) or getattr(target, "__name__", str(target))


def origin(node: Node) -> str:
    """The name of the operator that the model called, of whose decomposition the node may be a part."""
    return name_of(node.meta.get("original_aten") or node.target)


def is_written(node: Node) -> bool:
    """Whether the model called the node's own operator."""
    return origin(node) in (name_of(node.target), "to", "type_as")
