"""Writes into a function's arguments. They never reach the caller's arrays, so one that matters there is refused."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import InvalidArgument
from .._tensors import Array, is_same_array
from .nodes import VIEWS, Node, postorder
from .recorder import StandIn
from .tracer import Argument
from .trees import leaves_of

_MOVES = (*VIEWS, "concatenate", "record")

# Positions of inputs: the first is written, and the second is read afterwards.
Hazards = tuple[tuple[int, int], ...]


def _pieces(array: Node) -> set[Node]:
    """What an array is put together from."""
    return {it for it in postorder([array], lambda it: it.args if it.op in _MOVES else ()) if it.op not in _MOVES}


def _position(argument: Argument) -> int | None:
    return next((it.detail[0] for it in _pieces(argument.given) if it.op == "input"), None)


def checked_writes(arguments: Sequence[Argument], returned: Any) -> Hazards:
    """Refuse a write on which no result depends."""
    written = [it for it in arguments if it.latest is not it.given]
    if not written:
        return ()
    used = set(postorder([it.node for it in leaves_of(returned) if isinstance(it, StandIn)]))
    for argument in written:
        new = _pieces(argument.latest) - _pieces(argument.given)
        if argument.last_read < argument.last_write or (new and used.isdisjoint(new)):
            raise InvalidArgument(
                "the function writes into one of its arguments, and no result depends on that; but the caller's arrays "
                "are never changed. Return the new value and store it with out=, as in step(w, g, out=w)"
            )
    pairs = [(a, b) for a in written for b in arguments if a is not b and b.last_read > a.first_write]
    return tuple(pair for a, b in pairs if None not in (pair := (_position(a), _position(b))))  # type: ignore[misc]


def check_apart(hazards: Hazards, arrays: Any) -> None:
    """`arrays` has one for each position. In NumPy a write into one would show in another that shares its memory."""
    for pair in hazards:
        a, b = (arrays[it] for it in pair)
        if _overlap(a, b):
            raise InvalidArgument(
                "the function writes into an argument that shares memory with another, which it reads afterwards; "
                "write into a .copy(), or pass one"
            )


def _overlap(a: Array | None, b: Array | None) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.shares_memory(a, b)
    return a is not None and b is not None and is_same_array(a, b)
