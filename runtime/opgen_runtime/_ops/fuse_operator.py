"""A fused call as an operator, which is how recipes, recordings and the command line see one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import View, is_float
from .._errors import Unimplemented
from .._graph import VIEWS, Expected, Graph, Node, evaluate, fields, first_fault, graph_of, postorder, shapes
from .._launch import Caller
from .._partition import partition
from .._tensors import as_array
from . import function_entries as entries
from .definition import Definition, operator
from .fuse import Fused, outputs_of, request_of
from .samples import sprinkle, stored_as
from .transform_reference import expected_values

_NEED_POSITIVE = ("sqrt", "log", "log2", "log10", "log1p", "arccosh")
_KEEP_SIGN = (*VIEWS, "astype", "positive", "add", "multiply", "divide", "sum", "mean", "max", "min", "concatenate")


def reference(
    function: Callable, inputs: Sequence[Any], *, dtypes: Sequence[np.dtype], **others: Any
) -> list[Expected]:
    """It evaluates the trace, not the Python."""
    graph = graph_of(entries.undecorated(function), inputs)
    arrays = [it for it in inputs if isinstance(it, np.ndarray)]
    arrays += [np.asarray(as_array("a captured array", it)) for it in graph.captured]
    nodes = [part for it in graph.results for part in (it.args if it.op == "record" else [it])]
    if fault := first_fault(nodes, arrays, graph.scalars):
        raise Unimplemented(f"the made-up data gives no result to compare: {fault.message}")
    return expected_values(evaluate(nodes, arrays, graph.scalars), dtypes, [it.shape for it in graph.results])


def _inputs_behind(roots: Sequence[Node], passes: Callable[[Node], bool]) -> set[int]:
    return {it.detail[0] for it in postorder(roots, lambda it: it.args if passes(it) else ()) if it.op == "input"}


def _index_range(graph: Graph, place: int) -> tuple[int, int] | None:
    """The values with which an input names an element, if it is gathered with or compared with positions."""
    ranges = []
    for it in postorder(graph.results):
        if it.op in ("gather", "is_index"):
            indices, extent = it.args[-1], it.args[0].shape[it.detail] if it.op == "gather" else it.detail
            uses = [(indices, -extent * (indices.dtype.kind == "i"), extent)]
        else:
            counts = [shapes.viewed(arg).size for arg in it.args if shapes.viewed(arg).op == "iota"]
            uses = [(arg, 0, count) for count in counts for arg in it.args]
        ranges += [use[1:] for use in uses if place in _inputs_behind(use[:1], lambda it: it.dtype.kind in "iu")]
    return (max(low for low, _ in ranges), max(1, min(high for _, high in ranges))) if ranges else None


def _is_checked(graph: Graph, place: int, op: str) -> bool:
    return place in _inputs_behind([it for it in postorder(graph.results) if it.op == op], lambda it: True)


def _must_be_positive(graph: Graph, place: int) -> bool:
    def is_root(it: Node) -> bool:
        whole = it.args[-1].op == "constant" and float(it.args[-1].detail).is_integer() if it.op == "power" else True
        return it.op in _NEED_POSITIVE or not whole

    def keeps_sign(it: Node) -> bool:
        return it.op in _KEEP_SIGN and not (it.op == "multiply" and it.args[0] is it.args[1])

    return place in _inputs_behind([it.args[0] for it in postorder(graph.results) if is_root(it)], keeps_sign)


def moderate_values(
    shape: tuple[int, ...], dtype: np.dtype, random: "np.random.Generator", positive: bool = False
) -> np.ndarray:
    """Moderate and finite, since one NaN or overflow would hide every other element of a reduction."""
    if dtype.names:
        parts = [moderate_values(shape, kind, random, positive) for kind, _ in fields(dtype)]
        return np.rec.fromarrays(parts, dtype).view(np.ndarray)
    if dtype == np.bool_:
        return np.asarray(random.random(shape) < 0.7)
    values = random.standard_normal(shape) * random.choice([0.3, 1, 3] if is_float(dtype) else [3, 30], shape)
    values = sprinkle(values, [1, -1, 2, 0.5, 0], 0.05, random)
    return stored_as(abs(values) + 0.125 if positive or dtype.kind == "u" else values, dtype)


def data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    inputs = arguments["inputs"]
    graph = graph_of(entries.undecorated(arguments["function"]), inputs)
    place = sum(isinstance(it, View) for it in inputs[: int(name[1:])]) if name != "out" else -1
    return input_data(graph, place, view, random)


def input_data(graph: Graph, place: int, view: View, random: "np.random.Generator") -> np.ndarray:
    """Indices, divisors and probabilities are in range, and what goes into a root or a logarithm is positive."""
    if view.dtype.kind in "iu" and (span := _index_range(graph, place)):
        limits = np.iinfo(view.dtype)
        return random.integers(max(span[0], limits.min), min(span[1], limits.max), view.shape).astype(view.dtype)
    if view.dtype.kind in "iu" and _is_checked(graph, place, "check_divisor"):
        return random.integers(1, 40, view.shape).astype(view.dtype)
    if is_float(view.dtype) and _is_checked(graph, place, "check_probability"):
        return stored_as(random.uniform(0.05, 0.95, view.shape), view.dtype)
    return moderate_values(view.shape, view.dtype, random, _must_be_positive(graph, place))


@operator(
    Definition(
        arrays=entries.default_inputs,
        reference=reference,
        data=data,
        examples=[
            {
                "shape": "37x1000",
                "inputs": [{}, "1000"],
                "function": "t = x0 - x0.mean(-1, keepdims=True); t / sqrt((t * t).mean(-1)[:, None] + 1e-5) * x1",
            },
            {
                "shape": "19x130",
                "dtype": "bf16",
                "inputs": [{}, {"shape": "19x1", "dtype": "s64"}],
                "function": "logsumexp(x0, -1) - take_along_axis(x0, x1, -1)[:, 0]",
            },
        ],
    )
)
def fuse(caller: Caller, function: Callable, *inputs: Any, out: Any = None, device: str | None = None) -> Any:
    """`opgen.fuse(function)(*inputs)`, with several results as one flat tuple."""
    graph, arrays = Fused(caller, function)._traced(len(inputs), inputs)
    outs = outputs_of(out, len(graph.results))
    results = caller.call(partition, request_of(graph, arrays, outs), arrays, outs, device, graph.scalars)
    return tuple(results) if len(results) > 1 else results[0]
