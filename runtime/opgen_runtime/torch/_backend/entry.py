"""From the graph that Dynamo captured to a function, by way of AOTAutograd."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node

from ..._devices import get_device
from ..._launch import Scheduled
from ..._ops import observers
from ..._revisions import at_own_revision, in_force, planning_as
from .biases import take_out_biases
from .constants import fold_constants
from .decompositions import decompositions
from .embeddings import embedding_gradients, take_apart
from .foreach import order_foreach_writes
from .interpolation import keep_interpolations_whole
from .kinds import Kinds
from .layouts import put_channels_last
from .options import Options, read_options
from .padding import pad_products
from .program import CompiledGraph
from .regions import Region, Remembering
from .report import number_calls, report_of
from .rewrites import merge_repeats, narrow_places, tidy
from .rounding import spare_roundings
from .schedule import schedule
from .transforms import keeping_tangents, taking_any_cotangents
from .unused_results import cotangents_of, filling_cotangents, is_worth_sparing, sparing_zeros
from .updates import set_updates_aside
from .values import storage_of, tensors_of, value_of


class _Heard(Remembering):
    """Stands in for a region during one call of a graph, and tells `record()` of it."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region = region

    def remember(self, key: Any, *arguments: Any) -> Any:
        self.known[key] = self._region.known.get(key) or self._region.remember(key, *arguments)
        self._region.announce(arguments)
        return self.known[key]


def _donated(module: GraphModule) -> set[Node]:
    """The saved tensors that only this backward graph holds.

    torch forgets them here. Otherwise it would refuse `retain_graph`, which the regions allow for themselves.
    """
    context, inputs = torch._guards.TracingContext.try_get(), module.graph.find_nodes(op="placeholder")
    places = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    storages = {it: storage_of(tensor) for it in inputs for tensor in tensors_of(it) if tensor.layout is torch.strided}
    uses = collections.Counter(storages.values())
    donated = {it for it in map(inputs.__getitem__, places) if it in storages and uses[storages[it]] == 1}
    places.clear()
    return donated


class _Compiled:
    """A graph of ATen operators, ready to run. Its first call compiles the kernels of all regions side by side.

    What differs by device stays with torch in a graph that `is_for_a_bundle`, so that any recording serves any device.
    """

    def __init__(self, module: GraphModule, kind: str, options: Options, is_for_a_bundle: bool) -> None:
        self._graph, self._kind, self._options = module.graph, kind, options
        self._revision = options.source.operators._revision
        self._recordable: Callable[[], _Compiled] | None = None
        if not is_for_a_bundle and (gradients := embedding_gradients(module.graph)):
            original = GraphModule(module, copy.deepcopy(module.graph))
            self._recordable = functools.cache(lambda: _Compiled(original, kind, options, True))
            for it in gradients:
                take_apart(module.graph, it)
        if kind != "backward":
            set_updates_aside(module.graph)
        tidy(module.graph)
        self.kinds = Kinds(module.graph)
        donated = _donated(module) if kind == "backward" else set()
        self._is_donated = [it in donated for it in module.graph.find_nodes(op="placeholder")]
        items = schedule(module.graph, self.kinds)
        self._program = CompiledGraph(
            module, self.kinds, items, options.source, () if options.cuda_graphs else donated, kind * options.check
        )
        self._run: Callable[[list], Any] | None = None

    @at_own_revision
    def _prepare(self, inputs: list) -> None:
        launches, provider = self._program.launches, self._options.source
        given = {it: inputs[place] for place, it in cotangents_of(self._graph).items() if self._kind == "backward"}
        broadcast = {
            it: value for it, value in given.items() if isinstance(value, torch.Tensor) and 0 in value.stride()
        }
        plans = [it.region.plan([broadcast.get(node, value_of(node)) for node in it.arguments]) for it in launches]
        source, wanted, missed = provider.operators._source, set(), set()
        for key, (region, plan) in {id(plan): (it.region, plan) for it, plan in zip(launches, plans)}.items():
            if source.serves(plan.problems, targets := get_device(region.device).targets):
                choices = (Scheduled(problem, source, targets).choice for problem in plan.problems)
                wanted |= {(it.kernel, it.target) for it in choices}
            elif provider.may_miss:
                missed.add(key)
        if self._options.report:
            cuts = [(it.cut, None if id(plan) in missed else plan) for it, plan in zip(launches, plans)]
            self._options.report(report_of(self._kind, self._graph, self.kinds, cuts))
        source.prefetch(wanted)

    def __call__(self, inputs: list) -> Any:
        if observers and self._recordable:
            return self._recordable()(inputs)
        if self._run is None:
            self._prepare(inputs)
            self._run = self._program.function()
        return (self._program.function(_Heard) if observers else self._run)(inputs)

    def sparing_inputs(self, inputs: list) -> Any:
        return self([it.clone() if is_donated else it for it, is_donated in zip(inputs, self._is_donated)])


def _split(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    """Into a forward and a backward graph, saving the fewest bytes."""
    number_calls(joint.graph)
    merge_repeats(joint.graph)
    fold_constants(joint)
    pad_products(joint.graph)
    take_out_biases(joint.graph)
    put_channels_last(joint.graph)
    spare_roundings(joint.graph)
    narrow_places(joint.graph)
    with config.patch(cse=False):
        return min_cut_rematerialization_partition(joint, inputs, **keywords)


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile` calls for each graph that it captures."""
    chosen, graphs = read_options(mode, options), None
    revision = chosen.source.operators._revision
    if chosen.cuda_graphs:
        from .cuda_graphs import CudaGraphs  # It imports much of Inductor.

        graphs = CudaGraphs()

    spares_zeros = False

    def split(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
        nonlocal spares_zeros
        spares_zeros = not graphs and is_worth_sparing(module.graph, joint.graph)
        return _split(joint, inputs, **keywords)

    def compile_aten(kind: str, module: GraphModule, inputs: Sequence[Any]) -> Callable[[list], Any]:
        if kind == "inference":
            number_calls(module.graph)
            fold_constants(module)
            pad_products(module.graph)
            take_out_biases(module.graph)
            put_channels_last(module.graph)
        with planning_as(revision):  # A backward graph is compiled at its first use, perhaps in another thread.
            compiled = _Compiled(module, kind, chosen, not chosen.source.operators._source.compiles)
        run: Any = graphs.captured(compiled, module, inputs, kind) if graphs else compiled
        if kind == "backward":
            run = taking_any_cotangents(run, compiled.sparing_inputs, module.graph)
            run = filling_cotangents(run, module.graph, compiled.kinds) if spares_zeros else run
        run._boxed_call = True
        return run

    # Otherwise torch drops a draw whose result is unused, and the later ones differ from eager's.
    with inductor_config.patch(fallback_random=True), planning_as(revision):
        keep_interpolations_whole(module)
        order_foreach_writes(module)
        to_aten = aot_autograd(
            inference_compiler=functools.partial(compile_aten, "inference"),
            fw_compiler=functools.partial(compile_aten, "forward"),
            bw_compiler=functools.partial(compile_aten, "backward"),
            decompositions=decompositions(),
            partition_fn=split,
            keep_inference_input_mutations=in_force("inputs are updated in place") and not graphs,
        )
        whole = to_aten(module, inputs)
        return keeping_tangents(sparing_zeros(whole) if spares_zeros else whole, module)
