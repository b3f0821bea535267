"""`opgen.export`."""

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opgen_runtime._arrays import host_bytes
from opgen_runtime._devices import Device, Target
from opgen_runtime._errors import InvalidArgument, OpgenError
from opgen_runtime._extents import Facts, Trial, all_of, every_one
from opgen_runtime._launch import variant_of
from opgen_runtime._problems import Binding, Plan, Problem
from opgen_runtime._program import STATUS, Program, Refusal, Runnable, Signature, Variant, Weights
from opgen_runtime._schedule import geometry_of
from opgen_runtime._tensors import Array, Tensor, view_of_array

from .._jit import operators
from .alternatives import DEFAULT_KERNELS, Alternatives, OpenStep, fixed_alternatives, is_open
from .dims import Declarations, specs_by_input
from .regions import Region, Regions, point_text
from .relayouts import relayouts_for
from .snapshot import Snapshot
from .subject import PlannedCall, Subject


def _renumbered(plan: Plan, inputs: Sequence[int], count: int) -> Plan:
    """With `count` inputs, of which those of the plan are the ones that `inputs` numbers."""

    def number(array: int) -> int:
        return array if array == STATUS else inputs[array] if array < len(inputs) else array - len(inputs) + count

    def binding(it: Binding) -> Binding:
        packed = tuple((number(array), *place) for array, *place in it.packed)
        return Binding(it.array if it.array is None else number(it.array), packed)  # type: ignore[arg-type]

    problems = tuple(it._replace(bindings=tuple(map(binding, it.bindings))) for it in plan.problems)
    return plan._replace(problems=problems, inputs=(plan.outputs[0],) * count)


class Exported(Runnable):
    """A function that is planned for all the extents in its ranges. `opgen.save` stores it.

    It can be called too, and then compiles each kernel when a call first needs it.
    """

    def __init__(
        self, subject: Subject, declarations: Declarations, specs: Mapping[int, Any], kernels: Mapping[str, int]
    ) -> None:
        examples = enumerate(subject.arrays.items())
        inputs = tuple(declarations.input(name, view_of_array(it), specs.get(n)) for n, (name, it) in examples)
        self.subject, self._kernels = subject, kernels
        self.regions = Regions(subject, inputs, declarations.limits, declarations.example)
        self.plans = [(it, it.outcome) for it in self.regions.found if isinstance(it.outcome, PlannedCall)]
        self._check_alike()
        self.captured: dict[str, np.ndarray] = {}
        known: dict[tuple, str] = {}
        self._weights_of = {
            id(it): [self._keep(array, known) for array in it.sources if not isinstance(array, int)]
            for _, it in self.plans
        }
        self.source = Snapshot(subject, inputs, self.regions, {place: self.captured[it] for place, it in known.items()})
        apart = tuple(sorted({pair for _, it in self.plans for pair in it.apart}))
        signature = Signature(declarations.limits, inputs, subject.parameters, self.plans[0][1].results, apart)
        super().__init__(subject.name, signature, Weights(lambda name: self.captured[name].view(np.uint8)), "cpu")
        self._programs: dict[Target, Program] = {}

    def _check_alike(self) -> None:
        def outline(it: PlannedCall) -> tuple:
            return it.results, [(view.dtype, len(view.shape)) for view in it.plan.outputs]

        (first, model), *others = self.plans
        for region, it in others:
            if outline(it) != outline(model):
                raise InvalidArgument(
                    f"the function's results differ in number, type or rank between {point_text(first.point)} and "
                    f"{point_text(region.point)}, but a program has one signature; narrow the ranges{region.place}"
                )

    def _keep(self, array: Array, known: dict[tuple, str]) -> str:
        """A copy of a captured array's memory as it is now, under a name that follows from its contents."""
        data = array._memory if isinstance(array, Tensor) else host_bytes(array)
        if (place := (data.ctypes.data, data.nbytes)) not in known:
            name = known[place] = hashlib.sha256(data.data).hexdigest()[:24]
            is_whole = not array.dtype.names and not data.nbytes % array.dtype.itemsize
            self.captured.setdefault(name, data.copy().view(array.dtype if is_whole else np.uint8))
        return known[place]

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
        for region, planned in self.plans:
            with Trial(self._facts([region]), region.point, is_generic=True).running():
                geometries = [*map(geometry_of, planned.plan.problems)]
            for it, geometry in zip(planned.plan.problems, geometries):
                problems, regions = alike.setdefault((repr(it.formula), geometry, it.size_limit), ([], {}))
                problems.append(it)
                regions[id(region)] = region
        chosen = [(point, self.regions.at(point)) for point in self.regions.points]
        steps: dict[int, Alternatives] = {}
        for (_, geometry, _), (problems, regions) in alike.items():
            if is_open(geometry):
                points = [point for point, region in chosen if id(region) in regions] + [
                    it.point for it in regions.values()
                ]
                step = OpenStep(problems[0], geometry, self._facts([*regions.values()]), target)
                alternatives = step.alternatives(points, self._kernels.get(target.kind, DEFAULT_KERNELS))
            else:
                alternatives = fixed_alternatives(problems[0], target)
            steps |= {id(it): alternatives for it in problems}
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
        plan = _renumbered(it.plan, inputs, count + len(weights))
        alternatives = {id(new): steps[id(old)] for new, old in zip(plan.problems, it.plan.problems)}
        with Trial(self._facts([region]), region.point, is_generic=True).running():
            variant = variant_of(plan, lambda problem: alternatives[id(problem)], guard, weights, it.scalars)
        return variant._replace(preferred=every_one(region.preferences))

    def program_on(self, target: Target) -> Program:
        """Its modules are named by a kernel and the target. Nothing is compiled."""
        if target not in self._programs:
            steps = self._steps(target)
            arrays = [(len(it.shape), it.dtype) for it in self.signature.inputs]
            arrays += [(len(it.shape), it.dtype) for it in self.plans[0][1].plan.outputs]
            variants = tuple(self._variant(it, steps) for it in self.regions.found)
            self._programs[target] = Program(variants, relayouts_for(arrays, target))
        return self._programs[target]

    def program_for(self, device: Device) -> Program:
        return self.program_on(device.targets[0].as_built())

    def _modules(self, keys: Collection[Any]) -> dict[Hashable, bytes]:
        return operators._modules(keys)


def export(
    function: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    variants: Mapping[str, int] | None = None,
) -> Exported:
    """Plan a call of a NumPy function, a gradient or an operator once, for all the extents that `dynamic_shapes` opens.

    `args` and `kwargs` are an example. Its arrays become the program's inputs, and its other arguments are fixed.
    Arrays that the function captures become weights. `variants` limits a step's kernels, by kind of device.
    """
    subject = Subject(function, args, kwargs or {})
    return Exported(
        subject, Declarations(), specs_by_input(dynamic_shapes, subject.parameters, subject.stars), variants or {}
    )
