"""Scans, top-k and attention, which have kernels of their own and read whole arrays."""

from collections.abc import Callable, Sequence

from .._arrays import View, dense, dtype_name
from .._graph import VIEWS, Node, constant_value, is_narrow_float, node, shapes
from .._problems import Operand, Problem, Scalar, attention_problem, cumsum_problems, top_k_problems
from .groups import Unit
from .strides import Move, NoStrides, Walk, moved, strides_over, walk_of
from .tasks import NUMBERS, Unaligned

# A stored node or an input, and how an operand runs through it.
Read = tuple[Node, Walk]


class Standalone(Unit):
    def __init__(self, operation: Node, reads: Sequence[Read]) -> None:
        super().__init__()
        self.operation, self.reads = operation, reads

    @property
    def sources(self) -> list[Node]:
        return [source for source, _ in self.reads]


def made_with(it: Node) -> tuple[Node, ...]:
    """A top-k gives its values and their indices together."""
    return shapes.top_k(it.args[0], it.shape[it.detail[0]], *it.detail) if it.op.startswith("top_k") else (it,)


def has_whole_strides(view: View) -> bool:
    return not any(it % view.dtype.itemsize for it in (view.offset, *view.strides))


def _arrays(it: Node) -> list[Node]:
    """The arguments but for attention's scale."""
    return [*it.args[:3], *it.args[4:]]


def _walk(x: Node, view_of: Callable[[Node], View]) -> Walk:
    if x.op not in VIEWS:
        return walk_of(view_of(x))
    walk = _walk(x.args[0], view_of)
    return walk if x.op == "reshape" else moved(walk, Move(x.op, x.args[0].shape, x.shape, x.detail))


def _read(x: Node, view_of: Callable[[Node], View]) -> Read:
    """What its views show is stored, if strides then reach it; or else a copy."""
    source = shapes.viewed(x)
    if source.op == "input" and not has_whole_strides(view_of(source)):
        raise Unaligned(source)
    try:
        if source.op not in NUMBERS and has_whole_strides(view_of(source)):
            strides_over(walk := _walk(x, view_of), x.shape)
            return source, walk
    except NoStrides:
        pass
    copy = node("astype" if is_narrow_float(x.dtype) else "positive", x.dtype, x)
    return copy, walk_of(view_of(copy))


def attention_unit(it: Node, view_of: Callable[[Node], View]) -> Standalone:
    return Standalone(it, [_read(x, view_of) for x in _arrays(it)])


def attention_view(it: Node) -> View:
    """A query's heads lie side by side, since the next step nearly always joins them."""
    rank = len(it.shape)
    return dense(it.shape, it.dtype, (*range(rank - 3), rank - 2, rank - 3, rank - 1) if rank > 2 else None)


def _scale(it: Node) -> Scalar:
    if it.op == "scalar":
        return Scalar("scale", dtype_name(it.dtype), argument=it.detail)
    return Scalar("scale", dtype_name(it.dtype), constant_value(it).item() if it.op == "constant" else it.detail)


def standalone_problems(unit: Standalone, array_of: Callable[[Node], tuple[int | None, View]]) -> list[Problem]:
    it, inputs = unit.operation, []
    for name, x, (source, walk) in zip(("q", "k", "v", "mask"), _arrays(it), unit.reads):
        array, view = array_of(source)
        inputs.append(
            Operand(name, "input", View(x.shape, view.dtype, strides_over(walk, x.shape), (), walk.offset), array)
        )
    outputs = [Operand("y", "output", view, array) for array, view in map(array_of, made_with(it))]
    if it.op == "attention":
        return [attention_problem([*inputs[:3], *outputs, *inputs[3:]], _scale(it.args[3]), it.detail)]
    if it.op == "cumsum":
        return cumsum_problems(inputs[0], outputs[0], it.detail)
    return top_k_problems(inputs[0], outputs[0], outputs[1], *it.detail)
