"""A model as the subject of an export."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node as Call
from torch.utils import _pytree as pytree

from opgen_runtime._arrays import DTYPES, View, dense, parse_dtype
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._extents import Point, decided, example
from opgen_runtime._program import Input, Nesting, input_view
from opgen_runtime.torch._backend import element_type, value_of

from .._export import Buffer, Declarations, Exported, PlannedCall, Subject, specs_by_input
from .arrays import as_numpy, memory_of
from .cases import stored_cases
from .folding import fold
from .graph_building import Translation
from .lowering import AtenGraph, lowered, used_tensors
from .numbers import evaluated
from .planning import planned_model
from .repeated_indices import mark_repeated_indices
from .results import results_of
from .sources import Capture, Limits, ModuleSource, ProgramSource, Source
from .whole_operators import FACTORS

_NARROW = {DTYPES["f16"]: torch.float16, DTYPES["bf16"]: torch.bfloat16}

Written = Sequence[tuple[str, Buffer]]


class _Lowered(NamedTuple):
    capture: Capture
    graph: AtenGraph
    narrowed: dict[Call, torch.Tensor]
    results: Nesting


def _narrowed(graph: AtenGraph, dtype: torch.dtype | None) -> dict[Call, torch.Tensor]:
    """The matrices and the embeddings' tables. Other tables that are indexed hold masks or rotations."""
    found: dict[Call, torch.Tensor] = {}
    for call in graph.graph.nodes if dtype else ():
        for place in FACTORS.get(call.target, (0,) * (call.target is torch.ops.aten.embedding.default)):
            weight = graph.constants.get(leaf := call.args[place])
            if weight is not None and weight.is_floating_point() and weight.dim() > 1 and leaf not in found:
                found[leaf] = weight.to(dtype)
                if (found[leaf].isinf() != weight.isinf()).any():
                    raise InvalidArgument(f"a weight in {call.meta.get('place')} does not fit {dtype}; try bf16")
    return found


class Model(Subject):
    """`written` has the buffers that other programs write, with their names."""

    # A model has many steps, and few of their extents are open.
    kernels, tiled_kernels, plans = 3, 6, 3

    def __init__(
        self, source: Source, inputs: Sequence[Input], limits: Limits, dtype: torch.dtype | None, written: Written
    ) -> None:
        self.name, self.parameters, self.stars = source.name, source.parameters, source.stars
        self.source, self.dtype, self._inputs, self._limits, self._written = source, dtype, inputs, limits, written
        self.buffers: dict[str, Buffer] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._lowered: list[_Lowered] = []

    def is_among(self, written: Written, name: str, tensor: torch.Tensor) -> bool:
        return any(
            it.memory == memory_of(tensor)
            or (it.is_loaded and self.source.is_loaded and (other, it.initial.shape) == (name, tensor.shape))
            for other, it in written
        )

    def _lower(self, capture: Capture, point: Point) -> _Lowered:
        def is_state(name: str, tensor: torch.Tensor) -> bool:
            return self.is_among([*self._written, *self.buffers.items()], name, tensor)

        graph = lowered(capture.program, self._inputs, self._limits, point, self.dtype, is_state)
        if not graph.results and not graph.updates:
            raise InvalidArgument("the model returns no tensor, and writes no buffer")
        fold(graph)
        mark_repeated_indices(graph)
        for call, (name, tensor) in graph.buffers.items():
            initial = np.array(as_numpy(tensor.to(value_of(call).dtype)), order="C")
            self.buffers.setdefault(name, Buffer(initial, memory_of(tensor), self.source.is_loaded))
            self.tensors[name] = tensor
        return _Lowered(capture, graph, _narrowed(graph, self.dtype), results_of(capture.program))

    def lowered_for(self, extents: Mapping[str, Any]) -> _Lowered:
        """The extents may be open."""
        shapes = [input_view(it, extents).shape for it in self._inputs]
        capture = self.source.capture_for(shapes, self._inputs, self._limits)

        def serves(graph: AtenGraph) -> bool:
            symbols = {symbol: extents[name] for name, symbol in graph.symbols.items()}
            return decided(lambda: all(evaluated(it, symbols) for it in graph.guards))

        while not (found := next((it for it in self._lowered if it.capture is capture and serves(it.graph)), None)):
            self._lowered.append(self._lower(capture, {name: example(it) for name, it in extents.items()}))
            assert serves(self._lowered[-1].graph)
        return found

    def planned(self, views: Sequence[View], extents: Mapping[str, Any], spares_launches: bool) -> PlannedCall:
        _, graph, narrowed, results = self.lowered_for(extents)
        translation = Translation(graph, views, extents, self.dtype, narrowed, spares_launches)
        return planned_model(graph, translation, len(views), results)

    def reads(self, written: Written) -> bool:
        """Whether it has taken one of these buffers for a constant."""
        for capture, graph, _, _ in self._lowered:
            constants = dict(used_tensors(capture.program).values()).items()
            known = {name for name, _ in graph.buffers.values()}
            if any(name not in known and self.is_among(written, name, it) for name, it in constants):
                return True
        return False


class ExportedModel(Exported):
    subject: Model

    def __init__(
        self,
        source: Source,
        specs: Mapping[int, Any],
        kernels: Mapping[str, int],
        dtype: torch.dtype | None,
        cases: Sequence[Any],
        written: Written = (),
    ) -> None:
        self._arguments = source, specs, kernels, dtype, cases
        declarations = Declarations(least=1)
        views = {name: dense(tuple(it.shape), element_type(it.dtype)) for name, it in source.examples.items()}
        inputs = declarations.inputs(views, specs)
        model = Model(source, inputs, declarations.limits, dtype, written)
        super().__init__(model, inputs, declarations, kernels)
        if model.reads(written := [*written, *model.buffers.items()]):  # It writes them only at some extents.
            super().__init__(
                model := Model(source, inputs, declarations.limits, dtype, written), inputs, declarations, kernels
            )
        self.source = stored_cases(self, model, cases)

    def reading(self, written: Written) -> Exported:
        return ExportedModel(*self._arguments, written) if self.subject.reads(written) else self


def _is_torchs_to_decide(dynamic_shapes: Any) -> bool:
    """As with `Dim.AUTO`, or a `ShapesCollection`."""
    leaves = pytree.tree_leaves(dynamic_shapes)
    return any(type(it).__module__.startswith("torch.") and not hasattr(it, "__name__") for it in leaves)


def export_model(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    variants: Mapping[str, int],
    dtype: Any,
    cases: Sequence[Any],
) -> Exported:
    if dtype is not None and (dtype := _NARROW.get(parse_dtype(dtype))) is None:
        raise InvalidArgument("dtype= converts a model to f16 or bf16; leave it out to keep the model's own types")
    source: Source
    if isinstance(model, ExportedProgram):
        if len(args) or kwargs:
            raise InvalidArgument("an ExportedProgram has its example already, so it takes no arguments here")
        source = ProgramSource(model)
    else:
        source = ModuleSource(model, args, kwargs)
        if _is_torchs_to_decide(dynamic_shapes):
            program = source.traced([*source.examples.values()], dynamic_shapes, is_generic=False)
            source, dynamic_shapes = ProgramSource(program, source.name, is_loaded=False), None
    if isinstance(source, ProgramSource) and dynamic_shapes is None:
        specs: Mapping[int, Any] = source.specs()
    else:
        specs = specs_by_input(dynamic_shapes, source.parameters, source.stars)
    return ExportedModel(source, specs, variants, dtype, cases)
