"""The Graph: typed, shaped nodes, and the plain tuples that name an expression in a formula."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import DTYPES, Shape, computing_dtype, dtype_name, is_float, shape_text
from .._errors import InvalidArgument, Unimplemented
from .._extents import retrace_if_equal

MAX_OPERATIONS = 1000
MAX_FUSED_OPERATIONS = 20_000

LEAVES = ("input", "scalar", "constant", "iota")
VIEWS = ("broadcast", "reshape", "transpose", "slice", "window")
# Sums of the products of two arguments that broadcast. The second relates to the first as `scale` does to `multiply`.
PRODUCTS = ("dot", "scaled_dot")
# Each keeps its axes, with extent 1.
REDUCERS = ("sum", "prod", "mean", "max", "min", "argmax", "argmin", "logsumexp", *PRODUCTS)
# Each gives its first argument, with the values of its third written at the indices of its second.
SCATTERS = ("scatter", "scatter_add")

Item = TypeVar("Item")


class Node:
    """One operation, named as in NumPy, on arguments that already have the types it works in.

    Scalar operations broadcast. The `detail` of an `input` is its (position, field or None), of a `scalar` its
    place among the trace's run-time numbers, of a `constant` its value as text, and of the others their axes.
    A `record` holds one node for each field.
    """

    __slots__ = ("__weakref__", "args", "depth", "detail", "dtype", "op", "shape")

    def __init__(self, op: str, dtype: np.dtype, args: tuple["Node", ...], detail: Any, shape: Shape) -> None:
        self.op, self.dtype, self.args, self.detail, self.shape = op, dtype, args, detail, shape
        self.depth: int = 1 + max((arg.depth for arg in args), default=-1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_args(self, args: Iterable["Node"]) -> "Node":
        return node(self.op, self.dtype, *args, detail=self.detail, shape=self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {shape_text(self.shape)} {dtype_name(self.dtype)}>"


def too_long() -> Unimplemented:
    return Unimplemented(
        f"a function has at most {MAX_OPERATIONS:,} operations in transform, and {MAX_FUSED_OPERATIONS:,} in fuse; "
        "split it into several calls"
    )


def common_shape(shapes: Iterable[Shape]) -> Shape:
    distinct = [shape for shape in dict.fromkeys(shapes) if shape]
    if len(distinct) <= 1:
        return distinct[0] if distinct else ()
    common = []
    for extents in itertools.zip_longest(*map(reversed, distinct), fillvalue=1):
        first, *others = dict.fromkeys(it for it in extents if it != 1) or (1,)
        if others:
            retrace_if_equal(*((first, it) for it in others), *((it, 1) for it in (first, *others)))
            raise InvalidArgument(f"the shapes {', '.join(map(shape_text, distinct))} do not broadcast together")
        common.append(first)
    return tuple(reversed(common))


_nodes: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()


def node(op: str, dtype: np.dtype, *args: Node, detail: Any = None, shape: Shape | None = None) -> Node:
    """Equal nodes are one object, so that equal graphs are recognised by the identity of their results."""
    shape = common_shape([arg.shape for arg in args]) if shape is None else shape
    key = (op, dtype, args, detail, shape)
    if (made := _nodes.get(key)) is None:
        made = _nodes[key] = Node(op, dtype, args, detail, shape)
    return made


def constant(value: Any, dtype: np.dtype) -> Node:
    """A number that is part of the kernel."""
    return node("constant", dtype, detail=repr(float(value)) if is_float(dtype) else str(int(value)))


def constant_value(leaf: Node) -> Any:
    return held_as(leaf.dtype).type(float(leaf.detail) if is_float(leaf.dtype) else int(leaf.detail))


def postorder(roots: Iterable[Item], children: Callable[[Item], Sequence[Item]] = lambda it: it.args) -> Iterator[Item]:  # type: ignore[attr-defined]
    """Each item once, after its children, the first child first. A long chain does not exhaust Python's stack."""
    done: set[Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        top, expanded = stack.pop()
        if top in done:
            continue
        if expanded:
            done.add(top)
            yield top
        else:
            stack += [(top, True), *((child, False) for child in reversed(children(top)))]


def in_pairs(combine: Callable[[Item, Item], Item], terms: Sequence[Item]) -> Item:
    """All the terms combined as a tree."""
    half = len(terms) // 2
    return combine(in_pairs(combine, terms[:half]), in_pairs(combine, terms[half:])) if half else terms[0]


def rebuilt(roots: Sequence[Node], replace: Callable[[Node], Node]) -> list[Node]:
    """The graph with `replace(it)` for each node, whose arguments have been replaced already."""
    new: dict[Node, Node] = {}
    for old in postorder(roots):
        args = tuple(new[arg] for arg in old.args)
        new[old] = replace(old if args == old.args else old.with_args(args))
    return [new[root] for root in roots]


@functools.cache
def held_as(dtype: np.dtype) -> np.dtype:
    """The type that holds a value until it is stored or converted."""
    return computing_dtype(dtype) if is_float(dtype) else dtype


def is_narrow_float(dtype: np.dtype) -> bool:
    return held_as(dtype) != dtype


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


class ElementSteps(NamedTuple):
    """Each step is (operation, type, *arguments), where an argument is the number of an earlier step.

    The argument of an `input` is its operand's name, of a `scalar` its own name, and of a `constant` its
    text. `leaves` has the nodes behind the inputs and scalars, by those names.
    """

    steps: tuple[tuple, ...]
    results: tuple[int, ...]
    leaves: dict[str, Node]


def flatten(results: Sequence[Node]) -> ElementSteps:
    """For a function of single elements. Equal graphs give equal steps, whatever order they were built in."""
    numbers: dict[Node, int] = {}
    steps: list[tuple] = []
    leaves: dict[str, Node] = {}
    scalars: dict[int, str] = {}
    for it in postorder(results):
        args: list[Any] = [numbers[arg] for arg in it.args] or [it.detail]
        if it.op in ("input", "scalar"):
            name = input_name(*it.detail) if it.op == "input" else scalars.setdefault(it.detail, f"k{len(scalars)}")
            args, leaves[name] = [name], it
        numbers[it] = len(steps)
        steps.append((it.op, dtype_name(it.dtype), *args))
    if sum(bool(it.args) for it in numbers) > MAX_OPERATIONS:
        raise too_long()
    return ElementSteps(tuple(steps), tuple(numbers[result] for result in results), leaves)
