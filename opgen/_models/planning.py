"""Planning a translated model, and telling for each step which part of the model it computes."""

from collections.abc import Sequence

from opgen_runtime._arrays import dense, is_float
from opgen_runtime._graph import SCATTERS, VIEWS, Node, postorder
from opgen_runtime._launch import make_plan
from opgen_runtime._partition import Request, partition, restated
from opgen_runtime._problems import Plan, Problem
from opgen_runtime._program import Landmark, Nesting

from .._export import PlannedCall, Provenance
from .graph_building import Translation
from .lowering import AtenGraph
from .whole_operators import FACTORS


def _core(it: Node) -> Node:
    """Nodes with one core have the same elements in the same order, but for a rounding."""
    while it.op in ("reshape", "positive") or (it.op == "astype" and is_float(it.dtype) and is_float(it.args[0].dtype)):
        it = it.args[0]
    return it


def _written(problem: Problem) -> list[int]:
    slots = (it for it in problem.formula.slots if it.role != "input" and it.binding is not None)
    return [*dict.fromkeys(problem.bindings[it.binding].array for it in slots)]  # type: ignore[index, list-item]


def _provenance(graph: AtenGraph, translation: Translation, plan: Plan) -> list[Provenance]:
    """A step is named after its product, if it has one, and else after the last call that it computes."""
    calls, numbers = [*graph.graph.nodes], [*translation.landmarks]
    nodes = restated(translation.results, [*translation.landmarks.values(), *translation.results])
    owners: dict[Node, int] = {}
    for number, top in zip(numbers, nodes):
        for it in [*postorder([top], lambda it: () if it in owners else it.args)]:
            owners.setdefault(it, number)
    first, views = len(plan.inputs), (*plan.inputs, *plan.outputs, *plan.temporaries)
    contents = dict(enumerate(nodes[len(numbers) :], first)) | dict(plan.contents)
    cores = {_core(it): number for number, it in reversed([*zip(numbers, nodes)]) if _core(it).op not in SCATTERS}
    last_writers = {array: place for place, it in enumerate(plan.problems) for array in _written(it)}
    stored, found = set(contents.values()), []
    for place, problem in enumerate(plan.problems):
        arrays = [it for it in _written(problem) if it in contents]
        tops = [contents[it] for it in arrays]
        inside = postorder(tops, lambda it, tops=tops: it.args if it in tops or it not in stored else ())  # type: ignore[misc]
        computed = [it for it in inside if it in owners and it.op not in VIEWS and (it in tops or it not in stored)]
        # The rounding of a factor belongs to the next product, but happens in this step.
        telling = [it for it in computed if _core(it) is it] or computed
        own = [calls[it] for it in sorted({*map(owners.__getitem__, telling)})]
        named = [it for it in own if it.target in FACTORS] or own or [None]
        landmarks = tuple(
            Landmark(cores[_core(contents[it])], it, views[it])
            for it in arrays
            if last_writers[it] == place and _core(contents[it]) in cores and views[it].shape == contents[it].shape
        )
        found.append(Provenance((named[-1] and named[-1].meta.get("place")) or "", landmarks))
    return found


def planned_model(graph: AtenGraph, translation: Translation, inputs: int, results: Nesting) -> PlannedCall:
    nodes, sources = translation.results, translation.sources
    first = len(nodes) - len(translation.updated)
    places: Sequence[str | None] = [None] * inputs + [it if isinstance(it, str) else None for it in sources]
    aliases = tuple((output, places.index(name)) for output, name in enumerate(translation.updated, first))
    layouts = tuple(dense(it.shape, it.dtype) for it in nodes)
    request = Request(
        nodes,
        aliases,
        layouts=layouts,
        images=translation.images,
        kept=translation.kept,
        spares_launches=translation.spares_launches,
    )
    plan = make_plan(partition, request, tuple(translation.views), (None,) * len(nodes))
    provenance = _provenance(graph, translation, plan)
    return PlannedCall(
        plan, translation.scalars, [*range(inputs), *sources], results, (), translation.updated, provenance
    )
