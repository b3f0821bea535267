"""The graph that a trace builds, and the plain tuples that name it in a formula."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, dtype_name, is_float
from .._errors import InvalidArgument, Unimplemented

MAX_OPERATIONS = 1000
LEAVES = ("input", "scalar", "constant")


class Node:
    """One operation, named as in NumPy, on arguments that already have the types it works in.

    A leaf has a `detail`: an `input` its (position, field or None), a `scalar` its place among the
    trace's run-time numbers, a `constant` its value as text. A `record` holds one node for each field.
    """

    __slots__ = ("args", "depth", "detail", "dtype", "op")

    def __init__(self, op: str, dtype: np.dtype, args: tuple["Node", ...], detail: Any) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        self.depth: int = 1 + max((arg.depth for arg in args), default=-1)


def _too_long() -> Unimplemented:
    return Unimplemented(f"a function has at most {MAX_OPERATIONS:,} operations; split it into several calls")


@functools.lru_cache(maxsize=2**14)
def node(op: str, dtype: np.dtype, *args: Node, detail: Any = None) -> Node:
    """Equal nodes are one object, so that a repeated call is recognised by the identity of its results."""
    made = Node(op, dtype, args, detail)
    if made.depth > MAX_OPERATIONS:
        raise _too_long()
    return made


def is_narrow_float(dtype: np.dtype) -> bool:
    """Whether values of the type are held in f32 until they are stored or converted."""
    return dtype.itemsize < 4 and is_float(dtype)


def held_as(dtype: np.dtype) -> np.dtype:
    return DTYPES["f32"] if is_narrow_float(dtype) else dtype


def fields(dtype: np.dtype) -> list[tuple[np.dtype, int]]:
    """The type and offset of each field. A plain type is its own only field."""
    return [dtype.fields[name][:2] for name in dtype.names] if dtype.names else [(dtype, 0)]  # type: ignore[index, misc]


def check_element_type(what: str, dtype: np.dtype) -> np.dtype:
    for part, _ in fields(dtype):
        if dtype_name(part) not in DTYPES:
            error = Unimplemented if part.kind in "fcV" else InvalidArgument
            kinds = f"{', '.join(DTYPES)}, or a flat record of those"
            raise error(f"{what} has type {dtype_name(dtype)}, but must be one of {kinds}")
    return dtype


def input_name(position: int, field: int | None) -> str:
    """Fields go by number, so that no name of the user's reaches the IR."""
    return f"x{position}" if field is None else f"x{position}_{field}"


class Expression(NamedTuple):
    """Each step is (operation, type, *arguments), where an argument is the number of an earlier step.

    The argument of an `input` is its operand's name, of a `scalar` its own name, and of a `constant` its
    text. `leaves` has the nodes behind the inputs and scalars, by those names.
    """

    steps: tuple[tuple, ...]
    results: tuple[int, ...]
    leaves: dict[str, Node]


def flatten(results: Sequence[Node]) -> Expression:
    """The same for equal graphs, whatever order they were built in and whatever else was computed."""
    numbers: dict[Node, int] = {}
    steps: dict[tuple, int] = {}
    leaves: dict[str, Node] = {}
    scalars: dict[int, str] = {}
    stack, operations = list(reversed(results)), 0
    while stack:
        top = stack[-1]
        if missing := [arg for arg in top.args if arg not in numbers]:
            stack += reversed(missing)
            continue
        if stack.pop() in numbers:
            continue
        args: list[Any] = [numbers[arg] for arg in top.args] or [top.detail]
        if top.op in ("input", "scalar"):
            name = input_name(*top.detail) if top.op == "input" else scalars.setdefault(top.detail, f"k{len(scalars)}")
            args, leaves[name] = [name], top
        numbers[top] = steps.setdefault((top.op, dtype_name(top.dtype), *args), len(steps))
        operations += bool(top.args)
        if operations > MAX_OPERATIONS:
            raise _too_long()
    return Expression(tuple(steps), tuple(numbers[result] for result in results), leaves)
