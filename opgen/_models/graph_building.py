"""From a model's ATen graph to opgen's Graph, for inputs whose extents may be open."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.fx import Node as Call
from torch.fx.node import map_arg

from opgen_runtime._arrays import DTYPES, Shape, View, dense
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._extents import is_symbolic, stored
from opgen_runtime._graph import (
    Node,
    Trace,
    Traced,
    guarded,
    input_node,
    is_narrow_float,
    is_traced,
    postorder,
    shapes,
)
from opgen_runtime.torch._backend import (
    VIEWS,
    Declined,
    element_type,
    hint,
    is_supported,
    tensors_of,
    value_of,
)

from .._export import Refused
from .arrays import as_numpy
from .calls import NO_EFFECT, is_number, refusal, translated
from .complex_numbers import Complex
from .folding import has_channels_last
from .lowering import AtenGraph
from .numbers import Numbers
from .single_rows import SingleRows
from .state import PARTIAL_WRITES, Commit, base_of
from .storing import computed_factors, finished_sums, of_weights_alone, outlasting_products, shared_factors
from .translations import ALWAYS, as_type
from .whole_operators import CONVOLUTION, FACTORS

aten = torch.ops.aten

_BOOL = DTYPES["bool"]


def _is_stored_soon(call: Call) -> bool:
    """Whether it is a product, or anything but one map reads it."""
    readers = [torch.Tag.pointwise in getattr(it.target, "tags", ()) for it in call.users]
    return call.target in FACTORS or readers != [True]


def _padded(convolution: Node, image: Node) -> list[Node]:
    nodes = postorder([convolution], lambda it: it.args if it.depth > image.depth else ())
    return [it for it in nodes if it.op == "concatenate" and len(it.shape) == len(image.shape)]


class Translation:
    """The Graph's inputs are the program's, and then `sources`: constants, and the names of buffers.

    Its `results` end with the new values of the buffers that are `updated`. `landmarks` has the node of each call that
    computes something, by the call's number. With `dtype`, products take their factors in that type. `narrowed` keeps
    the weights so, from one translation to the next.
    """

    def __init__(
        self,
        graph: AtenGraph,
        views: Sequence[View],
        extents: Mapping[str, Any],
        dtype: torch.dtype | None,
        narrowed: dict[Call, torch.Tensor],
        spares_launches: bool,
    ) -> None:
        self.spares_launches = spares_launches
        self._graph, self._dtype, self._narrowed, self._first = graph, dtype, narrowed, len(views)
        self._numbers = Numbers({symbol: extents[name] for name, symbol in graph.symbols.items()})
        self._trace = trace = Trace(Traced, [], len(views))
        self._values = {
            call: trace.wrap(input_node(number, it.dtype, it.shape))
            for number, (call, it) in enumerate(zip(graph.inputs, views))
        }
        self._inputs = [it.node for it in self._values.values()]
        self.sources: list[np.ndarray | str] = []
        self.views = list(views)
        for call, (name, _) in graph.buffers.items():
            self._values[call] = self._source(
                name, dense(tuple(value_of(call).shape), element_type(value_of(call).dtype))
            )
        self._buffers = {self._values[it].node for it in graph.buffers}
        self._images: set[Shape] = set()
        self._unrounded: dict[Call, Any] = {}
        self.landmarks: dict[int, Node] = {}
        for number, call in enumerate(graph.graph.nodes):
            try:
                self._add(number, call)
            except Declined as reason:
                raise refusal(graph, call, str(reason)) from None
            except (InvalidArgument, Unimplemented) as error:
                error.args = (f"{error}\n  in {call.meta.get('place')}",)
                raise
        self.updated = tuple(graph.buffers[it][0] for it in graph.updates)
        self._finish()

    def _source(self, source: np.ndarray | str, view: View) -> Any:
        self.sources.append(source)
        self.views.append(view)
        return self._trace.wrap(input_node(len(self.views) - 1, view.dtype, view.shape))

    def _constant(self, call: Call) -> Any:
        if (tensor := self._graph.constants.get(call)) is None:
            raise Declined("control flow that depends on data")
        if tensor.dtype in (torch.complex64, torch.complex128):
            parts = self._weight(torch.view_as_real(tensor.resolve_conj()))
            return Complex(parts[..., 0], parts[..., 1])
        if not is_supported(tensor.dtype):
            raise Declined(f"the type {tensor.dtype}")
        dtype = element_type(tensor.dtype)
        if dtype == _BOOL and tensor.all():
            return self._trace.wrap(shapes.broadcast(ALWAYS, tuple(tensor.shape)))
        if tensor.numel() == 1:
            return np.broadcast_to(self._trace.value(as_numpy(tensor).reshape(())[()], dtype), tuple(tensor.shape))
        return self._weight(self._narrowed.get(call, tensor)).astype(dtype)

    def _weight(self, tensor: torch.Tensor) -> Any:
        array = as_numpy(tensor)
        return self._source(array, View(array.shape, array.dtype, array.strides))

    def _value(self, call: Call) -> Any:
        if call not in self._values and is_number(call):
            number = value_of(call)
            if hint(number) is None:
                raise Declined("a number that depends on data")
            self._values[call] = self._numbers.value(number)
        elif call not in self._values:
            self._values[call] = self._constant(call)
        return self._values[call]

    def _with_narrow_factors(self, call: Call, args: list) -> list:
        if not self._dtype or call.target not in FACTORS or not value_of(call).is_floating_point():
            return args
        for place in FACTORS[call.target]:
            factor, wide = cast(Call, call.args[place]), args[place].dtype
            args[place] = self._trace.wrap(as_type(args[place].node, element_type(self._dtype)))
            if factor in shared_factors(call):
                self._unrounded.setdefault(factor, self._values[factor])
                self._values[factor] = args[place].astype(wide)
        return args

    def _add(self, number: int, call: Call) -> None:
        if call.op != "call_function" or is_number(call) or call.target in NO_EFFECT:
            return
        args, kwargs = map_arg((call.args, call.kwargs), self._value)
        if call.target is aten._assert_scalar.default:
            if not args[0]:
                raise Refused(f"the model asserts what does not hold for these extents: {args[1]}")
            return
        args = self._with_narrow_factors(call, [*args])
        if call.target in PARTIAL_WRITES and base_of(args[0].node) in self._buffers:
            result = PARTIAL_WRITES[call.target](*args, **kwargs)
        else:
            result = translated(self._trace, call, args, kwargs)
        if is_traced(result) and call.target not in VIEWS:
            if is_narrow_float(result.dtype) and _is_stored_soon(call):  # As in torch, which halves its bytes.
                result = self._trace.wrap(shapes.rounded(result.node))
            self.landmarks[number] = result.node
        if call.target is CONVOLUTION or "pool" in call.name:
            self._numbers.learn(tensors_of(call)[0].shape, (result if is_traced(result) else result[0]).shape)
        if call.target is CONVOLUTION:
            self._images.add(result.shape)
            if has_channels_last(self._graph, call):
                self._images |= {args[0].shape, *(it.shape for it in _padded(result.node, args[0].node))}
        self._values[call] = result

    def _finish(self) -> None:
        """Equal numbers become one, so that equal work is done once."""
        graph, trace, first = self._graph, self._trace, dict[tuple, Node]()
        # State keeps all its bits, or a running sum would stall.
        exact = {it: self._unrounded.get(it, self._value(it)).node for it in graph.updates.values()}
        updates = {self._values[old].node: exact[new] for old, new in graph.updates.items()}
        results = guarded([self._value(it).node for it in graph.results], trace.checks)
        commit, restated = Commit(trace, updates), dict[Node, Node]()
        values = [*commit.conditions, *results, *updates.values()]
        single_rows = SingleRows(values if self.spares_launches else ())
        for it in postorder(values):
            is_scalar = it.op == "scalar"
            key = is_scalar and (it.dtype, value if is_symbolic(value := trace.scalars[it.detail]) else repr(value))
            new = first.setdefault((key[0], stored(key[1])), it) if key else commit.guarded(it, restated)
            restated[it] = single_rows.restated(it, new)
        self.results = (*map(restated.__getitem__, results), *(commit.final(*it, restated) for it in updates.items()))
        reached = set(postorder(self.results))
        self.landmarks = {number: restated[it] for number, it in self.landmarks.items() if restated.get(it) in reached}
        outlasting = (self._values[it].node for it in outlasting_products(graph) if it in self._values)
        kept = {*(restated.get(shapes.before_widening(it)) for it in outlasting), *computed_factors(self.results)}
        kept -= of_weights_alone(self.results, {*self._buffers, *self._inputs})
        kept.update(finished_sums(self.results, kept, single_rows.scaled))
        self.kept = tuple(it for it in postorder(self.results) if it in kept and it.args)
        self.scalars = trace.scalars
        self.images = tuple(dense(it, _BOOL, (0, *range(2, len(it)), 1)) for it in self._images)
