"""`vjp` and `value_and_grad` as functions of traced values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._arrays import dtype_name, is_float, shape_text
from .._errors import InvalidArgument, Unimplemented
from .._revisions import revision_cache
from .arguments import integers
from .gradients import gradients
from .nodes import Node, constant, node, postorder, rebuilt
from .recorder import StandIn, Trace, input_node
from .tracer import Traced
from .tracing import Graph, inlined
from .trees import flattened, leaves_of, nested


def _is_float(value: Any) -> bool:
    return isinstance(value, StandIn) and is_float(value.node.dtype)


def _seeds(trace: Trace, dy: Any, results: Sequence[Node | None]) -> list[tuple[Node, Node]]:
    """Each result that has a cotangent, with that."""
    given, floats = leaves_of(dy), [it for it in results if it is not None and is_float(it.dtype)]
    if len(given) not in (len(results), len(floats)):
        raise InvalidArgument(f"dy needs an array for each of the function's {len(results)} results, not {len(given)}")
    pairs = []
    for place, (result, value) in enumerate(zip(results if len(given) == len(results) else floats, given)):
        if result is not None and value is not None and is_float(result.dtype):
            seed, name = trace.node(value), "dy" if len(given) == 1 else f"dy[{place}]"
            if seed.shape != result.shape or seed.op == "record":
                shapes = f"{shape_text(seed.shape)}, but the result has {shape_text(result.shape)}"
                raise InvalidArgument(f"{name} has the shape {shapes}")
            pairs.append((result, seed))
    return pairs


class Derivative(NamedTuple):
    """`argnums` is a position, a tuple of them, or None for each float array. `with_value` needs no `dy`."""

    argnums: int | tuple[int, ...] | None
    with_value: bool

    @classmethod
    def of(cls, argnums: Any, with_value: bool) -> "Derivative":
        places = None if argnums is None else integers("argnums", argnums)
        return cls(places if places is None or isinstance(argnums, Sequence) else places[0], with_value)

    def _places(self, arguments: Sequence[Any]) -> list[int]:
        if self.argnums is None:
            places = [place for place, it in enumerate(arguments) if any(map(_is_float, leaves_of(it)))]
            if not places:
                raise InvalidArgument(
                    "no positional argument is an array of floats, so there is nothing to differentiate"
                )
            return places
        places = list(integers("argnums", self.argnums))
        for place in places:
            if not -len(arguments) <= place < len(arguments):
                raise InvalidArgument(f"argnums names argument {place}, but the call has {len(arguments)}")
            if not any(map(_is_float, leaves_of(value := arguments[place]))):
                kind = f"has type {dtype_name(value.node.dtype)}" if isinstance(value, StandIn) else "is not an array"
                raise InvalidArgument(f"argument {place} {kind}; only an array of floats has a gradient")
        return [place % len(arguments) for place in places]

    def apply(self, function: Callable, /, *given: Any, **keywords: Any) -> Any:
        if not given:
            raise InvalidArgument("the call needs positional arrays" + ", after dy" * (not self.with_value))
        dy, *arguments = (None, *given) if self.with_value else given
        places = self._places(arguments)
        trace: Trace = next(it.trace for it in leaves_of(arguments) if isinstance(it, StandIn))
        # A variable stands apart from every other use of the same array.
        marked = {}
        for place in set(places):
            structure, leaves = flattened(arguments[place], []), leaves_of(arguments[place])
            own = [node("variable", it.dtype, it.node, detail=object()) if _is_float(it) else None for it in leaves]
            arguments[place] = nested(
                structure, (it if new is None else it.with_node(new) for it, new in zip(leaves, own))
            )
            marked[place] = structure, own
        returned = inlined(function, arguments, keywords)
        results = [None if it is None else trace.node(it) for it in leaves_of(returned)]
        if self.with_value:
            value = results[0] if len(results) == 1 else None
            if value is None or value.shape or not is_float(value.dtype):
                found = (
                    f"{len(results)} results"
                    if value is None
                    else f"{shape_text(value.shape)} {dtype_name(value.dtype)}"
                )
                raise InvalidArgument(f"value_and_grad needs a function that returns one scalar float, not {found}")
            pairs = [(value, constant(1, value.dtype))]
        else:
            pairs = _seeds(trace, dy, results)
        variables = [it for place in marked for it in marked[place][1] if it is not None]
        found_nodes = gradients(trace, [result for result, _ in pairs], [seed for _, seed in pairs], variables)
        nodes = [*found_nodes, *(result for result, _ in pairs[: self.with_value])]
        plain = rebuilt([*nodes, *trace.checks], lambda it: it.args[0] if it in variables else it)
        values, trace.checks = [*map(trace.wrap, plain[: len(nodes)])], plain[len(nodes) :]
        by_variable: dict[Node | None, Any] = dict(zip(variables, values))
        each = tuple(nested(marked[place][0], map(by_variable.get, marked[place][1])) for place in places)
        result = each[0] if isinstance(self.argnums, int) else each
        return (values[-1], result) if self.with_value else result


@revision_cache(256)
def _gradient_nodes(results: tuple, scalars: int, variables: tuple, seeds: tuple, order: int) -> tuple[tuple, tuple]:
    if order > 1 and any(it.op == "prod" for it in postorder(results)):  # It would be wrong at a zero.
        raise Unimplemented("a fused function with np.prod has no second derivative")

    def moved(it: Node) -> Node:
        if it.op != "input":
            return it
        return node("input", it.dtype, detail=(it.detail[0] + len(seeds), it.detail[1]), shape=it.shape)

    trace, seeded = Trace(Traced, [None] * scalars, 0), rebuilt([results[place] for place, _ in seeds], moved)
    dys = [input_node(place, dtype, result.shape) for place, ((_, dtype), result) in enumerate(zip(seeds, seeded))]
    found = gradients(trace, seeded, dys, [moved(input_node(*it)) for it in variables])
    return tuple(found), tuple(trace.scalars[scalars:])


def gradient_graph(graph: Graph, variables: tuple, seeds: tuple, order: int) -> Graph:
    """Its inputs are the cotangents and then those of `graph`. `order` counts the derivatives, with this one.

    `variables` has (position, dtype, shape) of inputs, and `seeds` has (place, dtype of the cotangent) of results.
    """
    results, added = _gradient_nodes(graph.results, len(graph.scalars), variables, seeds, order)
    return Graph(results, graph.scalars + added, graph.captured)
