"""The `_foreach_` operators of single elements, of which optimisers are made, as one operator for each tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .values import origin

aten = torch.ops.aten

_NAMES = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf exp expm1 floor frac lerp log
    log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
_OVERLOADS = ("default", "Scalar", "List", "ScalarList", "Tensor", "ScalarAndTensor")


def _with_value(function: Callable[..., Any], x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    return function(x, a, b, value=value)


# Those whose arguments differ from the plain operator's.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "copy": aten.copy.default,
    **{name: functools.partial(_with_value, getattr(torch, name)) for name in ("addcdiv", "addcmul")},
}


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    count = max(len(it) for it in args if isinstance(it, list | tuple))
    columns = (it if isinstance(it, list | tuple) else [it] * count for it in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name in _NAMES.split():
        packet, function = getattr(aten, f"_foreach_{name}"), _SPECIAL.get(name) or getattr(torch, name)
        # There the tensor holds a number for each of the others, on the host.
        skipped = "Tensor" if name.startswith("addc") else None
        for overload in (it for it in packet.overloads() if it in _OVERLOADS and it != skipped):
            table[getattr(packet, overload)] = functools.partial(_for_each, function)
    return table


def is_from_foreach(node: Node) -> bool:
    return origin(node).startswith("_foreach_")
