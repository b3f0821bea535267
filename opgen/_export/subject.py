"""What is exported. Here that is a fused function or an operator, with its arguments; `_models` adds torch's models."""

import abc
import inspect
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._arrays import View
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._graph import Counting, check_plain
from opgen_runtime._ops import Fused, Planner, run_graph, split_arguments
from opgen_runtime._partition import Request
from opgen_runtime._problems import Plan
from opgen_runtime._program import Landmark, Nesting, nesting_of
from opgen_runtime._tensors import Array, Tensor, as_array, library_of, view_of_array

from .._jit import operators


class Buffer(NamedTuple):
    """An array of state, as it starts. `memory` is equal for those that are one array in the source.

    One that `is_loaded` may come from a file, and so be a copy of another program's.
    """

    initial: np.ndarray
    memory: Hashable
    is_loaded: bool


class Provenance(NamedTuple):
    """What a problem computes: a model's module and line, and the landmarks that it completes in the plan's arrays."""

    origin: str
    landmarks: tuple[Landmark, ...]


class PlannedCall(NamedTuple):
    """`sources` has, for each input of the plan, the number of the program's input, a buffer's name or a weight.

    `apart` has the pairs of inputs that must not share memory. The plan's last outputs are the buffers in `updated`.
    """

    plan: Plan
    scalars: Sequence[Any]
    sources: Sequence[int | str | Array]
    results: Nesting
    apart: tuple[tuple[int, int], ...] = ()
    updated: tuple[str, ...] = ()
    provenance: Sequence[Provenance] = ()

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.plan.outputs[: len(self.plan.outputs) - len(self.updated)]


class Refused(InvalidArgument):
    """The source rules these extents out itself, so the program is to do the same."""


class Subject(abc.ABC):
    """`parameters` nest the inputs, and `stars` has the arguments that a starred parameter takes."""

    name: str
    parameters: tuple[tuple[str, Nesting], ...]
    stars: dict[str, list[str]]
    buffers: Mapping[str, Buffer] = {}
    # The most specialised kernels of a step and of a GPU's product, and the most plans that are merely quicker.
    kernels, tiled_kernels, plans = 12, 12, 12

    @abc.abstractmethod
    def planned(self, views: Sequence[View], extents: Mapping[str, Any], spares_launches: bool) -> PlannedCall:
        """For inputs with these views, whose extents may be open."""


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) or library_of(type(value)) is not None  # type: ignore[arg-type]


def parameter_names(function: Callable, count: int) -> tuple[list[str], dict[str, list[str]]]:
    """Those of so many positional arguments, and which of them each starred parameter takes."""
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except ValueError:  # NumPy's ufuncs have none.
        parameters = []
    names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)][:count]
    star = next((it.name for it in parameters if it.kind is it.VAR_POSITIONAL), "args")
    rest = [f"{star}[{place}]" for place in range(count - len(names))]
    return names + rest, {star: rest} if rest else {}


def with_replaced_arrays(tree: Any, replace: Callable[[Any], Any]) -> Any:
    if is_array(tree):
        return replace(tree)
    if type(tree) is dict:
        return {key: with_replaced_arrays(it, replace) for key, it in tree.items()}
    if type(tree) in (tuple, list) or (hasattr(tree, "_make") and type(tree) is not Counting):
        return getattr(tree, "_make", type(tree))([with_replaced_arrays(it, replace) for it in tree])
    return tree


def check_example(arguments: Any, keywords: Mapping[str, Any]) -> None:
    if not isinstance(arguments, tuple | list):
        raise InvalidArgument(f"the example's arguments must be a tuple, as in (x,), not {type(arguments).__name__}")
    for name in {"out", "device"} & keywords.keys():
        raise InvalidArgument(f"{name}= belongs to a call of the program, and not to its export")


class Function(Subject):
    """`function` is a `Fused`, or an operator that takes its caller first. `arrays` are the example's, by name."""

    def __init__(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        check_example(arguments, keywords)
        self.name = getattr(function, "__name__", "function")
        if isinstance(function, types.MethodType) and isinstance(function.__func__, Fused):
            function, arguments = function.__func__, (function.__self__, *arguments)
        if hasattr(function, "definition"):
            self.function, (names, self.stars) = function.__func__, parameter_names(function, len(arguments))
        else:
            self.function = Fused(operators, function)
            takes_dy = self.function._derivative is not None and not self.function._derivative.with_value
            names, self.stars = parameter_names(self.function.__wrapped__, len(arguments) - takes_dy)
            names = ["dy" + "_" * ("dy" in names)] * takes_dy + names
        self._arguments, self._keywords = tuple(arguments), dict(keywords)
        self.arrays: dict[str, Array] = {}
        named = (*zip(names, arguments), *keywords.items())
        self.parameters = tuple((name, nesting_of(it, self._leaf, name)) for name, it in named)

    def _leaf(self, value: Any, path: str) -> Nesting | None:
        if not is_array(value):
            return ["fixed", None, []] if type(value) is Counting else None
        if isinstance(self.function, Fused):
            check_plain(path, value)
        self.arrays[path] = as_array(path, value)
        return ["array", len(self.arrays) - 1, []]

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """The positional arguments and the keywords, with these in place of the example's arrays."""
        remaining = iter(arrays)
        return with_replaced_arrays((self._arguments, self._keywords), lambda _: next(remaining))

    def planned(self, views: Sequence[View], extents: Mapping[str, Any], spares_launches: bool) -> PlannedCall:
        given = [Tensor(it, types.SimpleNamespace(address=None), "nowhere") for it in views]
        arguments, keywords = self.with_arrays(given)
        numbers = {id(it): number for number, it in enumerate(given)}
        planner = _Planner(spares_launches)
        apart: Sequence[tuple[int, int]] = ()
        if isinstance(self.function, Fused):
            graph, arrays = self.function._traced(*split_arguments(arguments, keywords))
            returned = graph.nest(run_graph(planner, graph, arrays, (None,) * len(graph.results), None))
            apart = graph.hazards
        else:
            returned = self.function(planner, *arguments, **keywords)
            if not hasattr(planner, "plan"):
                raise InvalidArgument("the call has no result")
        if any(it.formula.accumulates for it in planner.plan.problems):
            raise InvalidArgument("a program cannot hold scatter_add, whose sums have no fixed order on a GPU")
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
    def __init__(self, spares_launches: bool) -> None:
        super().__init__()
        self._spares_launches = spares_launches

    def call(self, rule: Any, options: Any, inputs: Sequence[Array], outs: Sequence, *others: Any) -> list:  # type: ignore[override]
        self.arrays = [without_gaps(it) for it in inputs]
        if isinstance(options, Request):
            options = options._replace(spares_launches=self._spares_launches)
        super().call(rule, options, self.arrays, outs, *others)
        return [*map(_Output, range(len(outs)))]
