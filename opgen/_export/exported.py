"""What `opgen.export` gives: the plans for all extents, and from them a Program for any target."""

import hashlib
import itertools
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgen_runtime._archive import StoredCases
from opgen_runtime._arrays import host_bytes
from opgen_runtime._devices import FEWEST_LAUNCHES, Device, Target
from opgen_runtime._errors import InvalidArgument, OpgenError
from opgen_runtime._extents import Facts, Trial, all_of, every_one, stored
from opgen_runtime._launch import stored_view, variant_of
from opgen_runtime._problems import Binding, Plan, Problem
from opgen_runtime._program import (
    STATUS,
    Input,
    Program,
    Refusal,
    Runnable,
    Signature,
    State,
    StateArray,
    Step,
    Transfer,
    Variant,
    Weights,
)
from opgen_runtime._schedule import geometry_of
from opgen_runtime._tensors import Array, Tensor, view_of_array

from .._jit import operators
from .alternatives import Alternatives, OpenStep, fixed_alternatives, is_open, starting_early
from .dims import Declarations, specs_by_input
from .regions import Region, Regions, point_text
from .relayouts import relayouts_for
from .snapshot import Snapshot
from .subject import Buffer, Function, PlannedCall, Provenance, Subject

# Programs that share a weight share its copy.
_copies: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def _renumbered(plan: Plan, arrays: Sequence[int], inputs: int, outputs: int) -> Plan:
    """With so many inputs and outputs. `arrays` has the new numbers of the plan's own."""

    def number(array: int) -> int:
        if array == STATUS:
            return array
        return arrays[array] if array < len(arrays) else array - len(arrays) + inputs + outputs

    def binding(it: Binding) -> Binding:
        packed = tuple((number(array), *place) for array, *place in it.packed)
        return Binding(it.array if it.array is None else number(it.array), packed)  # type: ignore[arg-type]

    problems = tuple(it._replace(bindings=tuple(map(binding, it.bindings))) for it in plan.problems)
    return plan._replace(problems=problems, inputs=(plan.outputs[0],) * inputs, outputs=plan.outputs[:outputs])


def _described(steps: Sequence[Step | Transfer], planned: PlannedCall) -> Iterator[Step | Transfer]:
    """With what reports say of them."""
    problems = zip(planned.plan.problems, planned.provenance or itertools.repeat(Provenance("", ())))
    for step in steps:
        if isinstance(step, Step):
            problem, (origin, landmarks) = next(problems)
            homes = {it.array: home for it, home in zip(problem.bindings, step.bindings)}
            landmarks = tuple(it._replace(array=homes[it.array], view=stored_view(it.view)) for it in landmarks)
            work = {"traffic": stored(problem.traffic), "terms": stored(problem.terms)}
            step = step._replace(**work, origin=origin, landmarks=landmarks)
        yield step


class Exported(Runnable):
    """A function or a model that is planned for all the extents in its ranges. `opgen.save` stores it.

    It can be called too, and then compiles each kernel when a call first needs it. `source` gives its stored cases.
    """

    source: Snapshot | StoredCases

    def __init__(
        self, subject: Subject, inputs: tuple[Input, ...], declarations: Declarations, kernels: Mapping[str, int]
    ) -> None:
        self.subject, self._kernels = subject, kernels
        self.regions = Regions(subject, inputs, declarations.limits, declarations.example)
        regions = {id(it): it for it in (*self.regions.found, *self.regions.for_gpus)}.values()
        self.plans = [(it, it.outcome) for it in regions if isinstance(it.outcome, PlannedCall)]
        self._check_alike()
        self.captured: dict[str, np.ndarray] = {}
        self._places: dict[tuple, str] = {}
        self._weights_of = {
            id(it): [self._keep(array) for array in it.sources if not isinstance(array, int)] for _, it in self.plans
        }
        state = {
            name: StateArray(it.nbytes, self._keep(it) if host_bytes(it).any() else None)
            for name, (it, _, _) in subject.buffers.items()
        }
        apart = tuple(sorted({pair for _, it in self.plans for pair in it.apart}))
        results = self.plans[0][1].results
        signature = Signature(declarations.limits, inputs, subject.parameters, results, apart, tuple(state))
        sizes, captured = {name: it.nbytes for name, it in self.captured.items()}, self.captured
        weights = Weights(sizes, lambda name: captured[name].view(np.uint8))
        super().__init__(subject.name, signature, State(state, weights), "cpu")
        self._programs: dict[Target, Program] = {}

    def reset(self) -> None:
        """Put the state of its own calls back as it was at export."""
        self.state.reset()

    def reading(self, written: Sequence[tuple[str, Buffer]]) -> "Exported":
        """The same program, for a bundle in which others write these buffers."""
        return self

    def _check_alike(self) -> None:
        def outline(it: PlannedCall) -> tuple:
            return it.results, [(view.dtype, len(view.shape)) for view in it.outputs]

        (first, model), *others = self.plans
        for region, it in others:
            if outline(it) != outline(model):
                raise InvalidArgument(
                    f"the function's results differ in number, type or rank between {point_text(first.point)} and "
                    f"{point_text(region.point)}, but a program has one signature; narrow the ranges{region.place}"
                )

    def _keep(self, array: Array | str) -> str:
        """A copy of a captured array's memory as it is now, under a name that follows from its contents."""
        if isinstance(array, str):
            return array
        data = array._memory if isinstance(array, Tensor) else host_bytes(array)
        if (place := (data.ctypes.data, data.nbytes)) not in self._places:
            name = self._places[place] = hashlib.sha256(data.data).hexdigest()[:24]
            is_whole = not array.dtype.names and not data.nbytes % array.dtype.itemsize
            if (copy := _copies.get(name)) is None:
                copy = _copies[name] = data.copy()
            self.captured.setdefault(name, copy.view(array.dtype if is_whole else np.uint8))
        return self._places[place]

    def _facts(self, regions: Sequence[Region]) -> Facts:
        """What holds in all of them."""
        facts = self.regions.premises
        shared = set.intersection(*({all_of([guard]) for guard in it.guards} for it in regions))
        for guard in regions[0].guards:
            facts = facts.given(guard) if all_of([guard]) in shared else facts
        return facts

    def _steps(self, target: Target) -> dict[int, Alternatives]:
        """For each problem, by its identity. Those that are alike share their alternatives, across regions too."""
        alike: dict[tuple, tuple[list[Problem], dict[int, Region]]] = {}
        for region in self.regions.on(target.is_gpu):
            if not isinstance(planned := region.outcome, PlannedCall):
                continue
            with Trial(self._facts([region]), region.point, is_generic=True).running():
                geometries = [*map(geometry_of, planned.plan.problems)]
            for it, geometry in zip(planned.plan.problems, geometries):
                problems, regions = alike.setdefault((repr(it.formula), geometry, it.size_limit), ([], {}))
                problems.append(it)
                regions[id(region)] = region
        chosen = [(point, self.regions.at(point, target.is_gpu)) for point in self.regions.points]
        steps: dict[int, Alternatives] = {}
        plans = (it.outcome.plan for it in self.regions.on(target.is_gpu) if isinstance(it.outcome, PlannedCall))
        overlaps = target.is_hopper_or_later and any(len(it.problems) >= FEWEST_LAUNCHES for it in plans)
        for (_, geometry, _), (problems, regions) in alike.items():
            if is_open(geometry):
                points = [point for point, region in chosen if id(region) in regions] + [
                    it.point for it in regions.values()
                ]
                step = OpenStep(problems[0], geometry, self._facts([*regions.values()]), target)
                is_tiled = target.is_gpu and problems[0].formula.multiplies
                most = self.subject.tiled_kernels if is_tiled else self.subject.kernels
                alternatives = step.alternatives(points, self._kernels.get(target.kind, most))
            else:
                alternatives = fixed_alternatives(problems[0], target)
            steps |= dict.fromkeys(map(id, problems), starting_early(alternatives) if overlaps else alternatives)
        return steps

    def _variant(self, region: Region, steps: Mapping[int, Alternatives]) -> Variant | Refusal:
        guard, it = all_of(region.guards), region.outcome
        if isinstance(it, OpgenError):
            return Refusal(guard, type(it).__name__, str(it).partition("\n")[0])
        names, count = self._weights_of[id(it)], len(self.signature.inputs)
        weights, remaining = [*dict.fromkeys(names)], iter(names)
        inputs = [
            source if isinstance(source, int) else count + weights.index(next(remaining)) for source in it.sources
        ]
        first = count + len(weights)
        outputs = [*range(first, first + len(it.outputs)), *(count + weights.index(name) for name in it.updated)]
        plan = _renumbered(it.plan, inputs + outputs, first, len(it.outputs))
        alternatives = {id(new): steps[id(old)] for new, old in zip(plan.problems, it.plan.problems)}
        with Trial(self._facts([region]), region.point, is_generic=True).running():
            variant = variant_of(plan, lambda problem: alternatives[id(problem)], guard, weights, it.scalars)
            described = tuple(_described(variant.steps, it))
        return variant._replace(steps=described, preferred=every_one(region.preferences))

    def program_on(self, target: Target) -> Program:
        """Its modules are named by a kernel and the target. Nothing is compiled."""
        if target not in self._programs:
            steps = self._steps(target)
            arrays = [(len(it.shape), it.dtype) for it in self.signature.inputs]
            arrays += [(len(it.shape), it.dtype) for it in self.plans[0][1].outputs]
            variants = tuple(self._variant(it, steps) for it in self.regions.on(target.is_gpu))
            self._programs[target] = Program(variants, relayouts_for(arrays, target))
        return self._programs[target]

    def program_for(self, device: Device) -> Program:
        return self.program_on(device.targets[0].as_built())

    def _modules(self, keys: Collection[Any]) -> dict[Hashable, bytes]:
        return operators._modules(keys)


def export_function(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, variants: Mapping[str, int]
) -> Exported:
    subject, declarations = Function(function, args, kwargs), Declarations()
    specs = specs_by_input(dynamic_shapes, subject.parameters, subject.stars)
    inputs = declarations.inputs({name: view_of_array(it) for name, it in subject.arrays.items()}, specs)
    exported = Exported(subject, inputs, declarations, variants)
    kept = {place: exported.captured[name] for place, name in exported._places.items()}
    exported.source = Snapshot(subject, inputs, exported.regions, kept)
    return exported
