"""What a translation knows of its node, and torch's rules for types."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...._arrays import is_float, parse_dtype
from ...._extents import is_symbolic
from ...._graph import constant, held_as, is_traced, unrounded

Translation = Callable[..., Any]

# torch rounds to its 8-bit floats otherwise than opgen does, so they stay with it.
_NAMES = ("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
_OURS = {getattr(torch, name): parse_dtype(getattr(torch, name)) for name in _NAMES}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
element_type, is_supported = _OURS.__getitem__, _OURS.__contains__

RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Declined(Exception):
    """The operator is translated, but not with these arguments. The message says why."""


class Table(dict[object, Translation]):
    def add(self, *names: str) -> Callable[[Translation], Translation]:
        """Register a translation for overloads such as `add.Tensor`. Without a dot, the name means the default."""

        def register(function: Translation) -> Translation:
            for name in names:
                self[operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)] = function
            return function

        return register


class Site(NamedTuple):
    """`dtype` is the type of the node's first result. `is_written` says that no decomposition made the node.

    `may_add_atomically` allows sums at indices whose order changes from call to call on a GPU. `last_wins` asks
    that of several writes to one place only the last counts.
    """

    trace: Any
    dtype: np.dtype
    is_written: bool
    may_add_atomically: bool = False
    last_wins: bool = False

    def fixed(self, value: Any, dtype: np.dtype) -> Any:
        """A number that is part of the kernel. All others are given at run time."""
        return self.trace.wrap(constant(value, dtype))

    def exact(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """A tensor or number as a stored element of a type would hold it."""
        dtype = self.dtype if dtype is None else dtype
        if is_traced(value):
            return value.astype(dtype)
        if is_symbolic(value):
            return self.trace.value(value, held_as(dtype)).astype(dtype)
        with np.errstate(all="ignore"):  # An integer wraps.
            return self.trace.value(np.asarray(value).astype(dtype)[()], dtype)

    def wide(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """In the type that arithmetic of a type is done in."""
        dtype = held_as(self.dtype if dtype is None else dtype)
        return value if is_traced(value) and value.dtype == dtype else self.exact(value, dtype)

    def loose(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """As a type, but an intermediate of f16 or bf16 keeps the bits of f32."""
        dtype = self.dtype if dtype is None else dtype
        if not is_traced(value):
            return self.exact(value, dtype)
        if value.dtype == dtype:
            return value
        return unrounded(value, dtype) if is_float(dtype) else value.astype(dtype)


@functools.cache
def _promoted(*operands: Any) -> np.dtype:
    stand_ins = [
        it(1) if isinstance(it, type) else torch.empty((1,) * it[1], dtype=_THEIRS[it[0]], device="meta")
        for it in operands
    ]
    return _OURS[torch.result_type(*stand_ins)]


def common_type(a: Any, b: Any) -> np.dtype:
    """In torch, tensors of rank 0 and Python's numbers count for less than other tensors."""
    kinds: list[Any] = [(it.dtype, min(it.ndim, 1)) if is_traced(it) else type(it) for it in (a, b)]
    return _promoted(*kinds)


def working_type(target: Any, args: Sequence[Any], result: torch.dtype) -> torch.dtype:
    """That of the result, except for a comparison."""
    return _THEIRS[common_type(*args)] if getattr(target, "_opname", None) in RELATIONS else result


def axis_of(x: Any, dim: int) -> int:
    return dim % max(x.ndim, 1)
