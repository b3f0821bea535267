"""What is exported: a fused function or an operator, with its arguments."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._arrays import View
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._graph import Counting, check_plain
from opgen_runtime._ops import Fused, Planner, run_graph, split_arguments
from opgen_runtime._problems import Plan
from opgen_runtime._program import Nesting, nesting_of
from opgen_runtime._tensors import Array, Tensor, as_array, library_of, view_of_array

from .._jit import operators


class PlannedCall(NamedTuple):
    """`sources` has, for each input of the plan, the number of the program's input or else a captured array.

    `apart` has the pairs of inputs that must not share memory.
    """

    plan: Plan
    scalars: Sequence[Any]
    sources: list[int | Array]
    results: Nesting
    apart: tuple[tuple[int, int], ...] = ()


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) or library_of(type(value)) is not None  # type: ignore[arg-type]


def _names(function: Callable, count: int) -> tuple[list[str], dict[str, list[str]]]:
    """Those of so many positional arguments, and which of them each starred parameter takes."""
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except ValueError:  # NumPy's ufuncs have none.
        parameters = []
    names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)][:count]
    star = next((it.name for it in parameters if it.kind is it.VAR_POSITIONAL), "args")
    rest = [f"{star}[{place}]" for place in range(count - len(names))]
    return names + rest, {star: rest} if rest else {}


def _replaced(tree: Any, replace: Callable[[Any], Any]) -> Any:
    if _is_array(tree):
        return replace(tree)
    if type(tree) is dict:
        return {key: _replaced(it, replace) for key, it in tree.items()}
    if type(tree) in (tuple, list) or (hasattr(tree, "_make") and type(tree) is not Counting):
        return getattr(tree, "_make", type(tree))([_replaced(it, replace) for it in tree])
    return tree


class Subject:
    """`function` is a `Fused`, or an operator that takes its caller first. `arrays` are the example's, by name."""

    def __init__(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if type(function).__module__.partition(".")[0] == "torch" or hasattr(function, "named_parameters"):
            raise Unimplemented(
                "export takes an operator, or a function written in NumPy; for a torch model use torch.compile"
            )
        if not isinstance(arguments, tuple | list):
            raise InvalidArgument(
                f"the example's arguments must be a tuple, as in (x,), not {type(arguments).__name__}"
            )
        for name in {"out", "device"} & keywords.keys():
            raise InvalidArgument(f"{name}= belongs to a call of the program, and not to its export")
        self.name = getattr(function, "__name__", "function")
        if isinstance(function, types.MethodType) and isinstance(function.__func__, Fused):
            function, arguments = function.__func__, (function.__self__, *arguments)
        if hasattr(function, "definition"):
            self.function, (names, self.stars) = function.__func__, _names(function, len(arguments))
        else:
            self.function = Fused(operators, function)
            takes_dy = self.function._derivative is not None and not self.function._derivative.with_value
            names, self.stars = _names(self.function.__wrapped__, len(arguments) - takes_dy)
            names = ["dy" + "_" * ("dy" in names)] * takes_dy + names
        self._arguments, self._keywords = tuple(arguments), dict(keywords)
        self.arrays: dict[str, Array] = {}
        named = (*zip(names, arguments), *keywords.items())
        self.parameters = tuple((name, nesting_of(it, self._leaf, name)) for name, it in named)

    def _leaf(self, value: Any, path: str) -> Nesting | None:
        if not _is_array(value):
            return ["fixed", None, []] if type(value) is Counting else None
        if isinstance(self.function, Fused):
            check_plain(path, value)
        self.arrays[path] = as_array(path, value)
        return ["array", len(self.arrays) - 1, []]

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """The positional arguments and the keywords, with these in place of the example's arrays."""
        remaining = iter(arrays)
        return _replaced((self._arguments, self._keywords), lambda _: next(remaining))

    def planned(self, views: Sequence[View]) -> PlannedCall:
        """For inputs with these views, whose extents may be open."""
        given = [Tensor(it, types.SimpleNamespace(address=None), "nowhere") for it in views]
        arguments, keywords = self.with_arrays(given)
        numbers = {id(it): number for number, it in enumerate(given)}
        planner = _Planner()
        apart: Sequence[tuple[int, int]] = ()
        if isinstance(self.function, Fused):
            graph, arrays = self.function._traced(*split_arguments(arguments, keywords))
            returned = graph.nest(run_graph(planner, graph, arrays, (None,) * len(graph.results), None))
            apart = graph.hazards
        else:
            returned = self.function(planner, *arguments, **keywords)
            if not hasattr(planner, "plan"):
                raise InvalidArgument("the call has no result")
        sources = [numbers.get(id(it), it) for it in planner.arrays]
        pairs = ((sources[a], sources[b]) for a, b in apart)
        both_inputs = tuple((a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int))
        return PlannedCall(
            planner.plan, planner.scalars, sources, nesting_of(returned, _result_leaf, "the result"), both_inputs
        )


class _Output(int):
    """The number of an output."""


def _result_leaf(value: Any, path: str) -> Nesting | None:
    return ["none", None, []] if value is None else ["array", int(value), []] if type(value) is _Output else None


def without_gaps(array: Array) -> Array:
    """A captured array goes to the host, and is packed if it has gaps that the bundle would store."""
    if isinstance(array, Tensor) and array._device == "nowhere":
        return array
    if isinstance(array, Tensor):
        array = array.settled().numpy() if hasattr(array, "settled") else array.numpy()
    return np.array(array) if view_of_array(array).nbytes > array.nbytes else array


class _Planner(Planner):
    def call(self, rule: Any, options: Any, inputs: Sequence[Array], outs: Sequence, *others: Any) -> list:  # type: ignore[override]
        self.arrays = [without_gaps(it) for it in inputs]
        super().call(rule, options, self.arrays, outs, *others)
        return [*map(_Output, range(len(outs)))]
