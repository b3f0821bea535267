"""Choosing the kernels of a bundle, with the calls that will verify them. Compiles nothing."""

import collections
import contextlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opgen_runtime._bundle import MAX_KERNELS, Entry, formula_key, likeness, problem_key, why_unusable, write_problem
from opgen_runtime._devices import KINDS, Target
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._graph import postorder
from opgen_runtime._launch import KernelSource
from opgen_runtime._ops import Case
from opgen_runtime._partition import STRATEGIES, spare_problems
from opgen_runtime._problems import Problem
from opgen_runtime._schedule import Geometry, Kernel, Spread, check_reach, general_kernel, geometry_of

from . import dynamic, ladder, patterns, resizing
from .recipe import BuildItem, blaming

WITNESSES = 3
WITNESS_ELEMENTS = 2**17
# A fixed shape up to this size is verified as it is.
EXACT_WITNESS_ELEMENTS = 2**22
# Up to this size, on a CPU and on a GPU, a call takes as long as its launch with any of the specialised kernels.
_LAUNCH_ELEMENTS = (2**12, 2**17)


class Call(NamedTuple):
    """One problem of a sample entry."""

    entry: Entry
    weight: float
    problem: Problem
    geometry: Geometry

    @property
    def size(self) -> int:
        return max(self.geometry.reach, math.prod(self.problem.shape))


class Wanted(NamedTuple):
    witnesses: list[Entry]
    pins: dict[str, Spread]


def calls_of(entry: Entry, weight: float = 1.0) -> list[Call]:
    """The problems of an entry. Filling and the like, which come beside its own, get no weight."""
    case = Case.from_entry(entry)
    problems = case.planned()[0].problems
    return [Call(entry, weight * (it.formula.op != "fill"), it, geometry_of(it)) for it in problems]


def _alone(problem: Problem, weight: float | None = None) -> Call:
    """A fused problem is its own witness. By default its weight follows from its size."""
    weight = ladder.weight_of(problem.shape) if weight is None else weight
    return Call(write_problem(problem), weight, problem, geometry_of(problem))


def _smaller(call: Call) -> list[Call]:
    """The call as a witness, and then smaller ones until one is small enough."""
    if call.problem.formula.is_fused:
        found, others = [_alone(call.problem)], map(_alone, resizing.shrinking(call.problem))
        while found[-1].size > WITNESS_ELEMENTS and (other := next(others, None)):
            found.append(other)
        return found
    found = [call]
    for entry in patterns.shrinking(call.entry):
        if found[-1].size <= EXACT_WITNESS_ELEMENTS:
            break
        with contextlib.suppress(InvalidArgument, Unimplemented):
            found += [it for it in calls_of(entry) if it.problem.formula == call.problem.formula]
    return found


def _sample_calls(entry: Entry) -> list[Call]:
    flat, calls, errors, valid = False, [], [], False
    with contextlib.suppress(InvalidArgument, Unimplemented):
        geometries = [call.geometry for call in calls_of(ladder.typical(entry))]
        flat = entry.get("axis") != patterns.ANY and all(it.rows == 1 == len(it.swept) for it in geometries)
    for sample in ladder.samples(entry, flat):
        try:
            calls += calls_of(*sample)
            valid = True
        except (InvalidArgument, Unimplemented) as error:
            errors.append(error)
    if not valid:
        raise errors[-1]
    return calls


def _spread_out(items: Sequence[Call], count: int) -> list[Call]:
    """The last item, and others evenly spaced before it."""
    return [items[at] for at in sorted({len(items) * (n + 1) // count - 1 for n in range(count)} - {-1})]


def _witnesses(kernel: Kernel, target: Target, own: Sequence[Call], small: Sequence[Call]) -> list[Entry]:
    """Small calls that fit the kernel, at best those that the rules give to it."""
    chosen = _spread_out(sorted((it for it in own if 1 < it.size <= WITNESS_ELEMENTS), key=_size), WITNESSES)
    for call in small:
        if len(chosen) == WITNESSES:
            break
        alike = call.problem.formula == kernel.formula and call.geometry.column == kernel.schedule.column
        if alike and call not in chosen and not why_unusable(kernel, call.geometry, target):
            chosen.append(call)
    return [call.entry for call in chosen or [min(own, key=_size)]]


def _size(call: Call) -> int:
    return call.size


def _small(calls: Sequence[Call]) -> list[Call]:
    """Those that may be witnesses, the longest rows first."""
    return sorted((it for it in calls if it.size <= WITNESS_ELEMENTS), key=lambda it: -it.geometry.length)


def _most_useful(own: Mapping[Kernel, Sequence[Call]], limit: int, target: Target) -> list[Kernel]:
    """Greedily, the kernels that bring the calls closest to the speed of their own."""
    probes = [
        (wanted, call.geometry, sum(it.weight for it in calls) / len(some))
        for wanted, calls in own.items()
        for some in [_spread_out(calls, 6)]
        for call in some
    ]

    def worth(kernel: Kernel, wanted: Kernel, geometry: Geometry) -> float:
        fits = kernel.formula == wanted.formula and not why_unusable(kernel, geometry, target)
        return math.log(max(1, 50 * likeness(kernel, wanted))) if fits else 0

    worths = {it: [weight * worth(it, wanted, geometry) for wanted, geometry, weight in probes] for it in own}
    chosen, best = [], [0.0] * len(probes)
    for _ in range(limit):
        chosen.append(max(worths, key=lambda kernel: math.fsum(map(max, best, worths[kernel]))))
        best = list(map(max, best, worths.pop(chosen[-1])))
    return chosen


def _without_needless(own: Mapping[Kernel, list[Call]], target: Target) -> dict[Kernel, list[Call]]:
    """Without the kernels that only small calls get, or only maps with huge weights, where another fits those."""
    kept: dict[Kernel, list[Call]] = {}
    for kernel, calls in sorted(own.items(), key=lambda it: (it[0].is_crosswise_map, -max(map(_size, it[1])))):
        is_minor = kernel.is_crosswise_map or max(map(_size, calls)) <= _LAUNCH_ELEMENTS[target.is_gpu]
        if not is_minor or any(all(why_unusable(it, call.geometry, target) for it in kept) for call in calls):
            kept[kernel] = calls
    return kept


def _general(call: Call, target: Target) -> Kernel:
    """With a loop for each axis, since strides decide which of them merge."""
    problem = call.problem
    kernel, swept = general_kernel(problem.formula, call.geometry, target, 1), len(problem.reduced)
    return kernel._replace(
        kept_rank=max(kernel.kept_rank, len(problem.shape) - swept), swept_rank=max(kernel.swept_rank, swept)
    )


def _conversions(request: BuildItem) -> Iterable[BuildItem]:
    """What `asarray(x, layout=...)` needs to give an input the layout that the entry names."""
    entry = request.entry
    tables = [it for value in entry.values() for it in (value if isinstance(value, list) else [value])]
    for table in (entry, *(it for it in tables if isinstance(it, Mapping))):
        if table.get("layout", "any") != "any" and (shape := table.get("shape", entry.get("shape"))):
            dtype = table.get("dtype", entry.get("dtype", "f32"))
            conversion = {"op": "reorder", "shape": shape, "dtype": dtype, "out_layout": table["layout"]}
            yield BuildItem(request.where, conversion, dict.fromkeys(KINDS, 2))


class Selection:
    """The kernels of each target. `source` is asked for each, so that tuned choices count."""

    def __init__(self, targets: Sequence[Target], source: KernelSource) -> None:
        self._source, self._seen = source, set[str]()
        self._kernels: dict[Target, dict[Kernel, Wanted]] = {target: {} for target in targets}
        # The general kernel of the highest ranks so far, by what else it fixes.
        self._general: dict[tuple[Target, Kernel], tuple[Kernel, list[Entry]]] = {}
        self.benchmarks: list[Entry] = []

    def add(self, request: BuildItem) -> None:
        with blaming(request.where):
            if self._add(request):
                entry = request.entry
                if not patterns.is_open(entry):
                    self.benchmarks += patterns.fixed_entries(entry)
                else:
                    self.benchmarks.append(
                        dynamic.instances(entry)[0] if dynamic.is_fused(entry) else ladder.typical(entry)
                    )
            for conversion in _conversions(request):
                self._add(conversion)
        if sum(map(len, self._kernels.values())) > MAX_KERNELS:
            raise InvalidArgument(f"{request.where}: the bundle would pass the limit of {MAX_KERNELS:,} kernels")

    def _add(self, request: BuildItem) -> bool:
        """Whether the request is new."""
        key = json.dumps([request.entry, request.dynamic, request.variants], sort_keys=True, default=repr)
        if key in self._seen:
            return False
        self._seen.add(key)
        if patterns.is_open(request.entry) and dynamic.is_fused(request.entry):
            self._add_resized(request, *map(Case.from_entry, dynamic.instances(request.entry)))
        elif patterns.is_open(request.entry):
            self._add_open(_sample_calls(request.entry), request.variants)
        else:
            for entry in patterns.fixed_entries(request.entry):
                for call in calls_of(entry):
                    self._pin(call, self._kernels)
                if request.dynamic and dynamic.is_fused(entry):
                    self._add_resized(request, Case.from_entry(entry))
                elif request.dynamic:
                    self._add(request._replace(entry=dynamic.opened(entry), dynamic=False))
        return True

    def _add_resized(self, request: BuildItem, case: Case, other: Case | None = None) -> None:
        """A fused call at every extent; or, with `other`, at every extent along the axes where that one differs."""
        plans = [*case.plans()]
        nodes = [*postorder(plans[0].results)]
        if any(it.op in ("attention", "window") for it in nodes):
            raise Unimplemented(dynamic.NEEDS_A_PROGRAM)
        rank = max(ladder.ANY_RANK * (request.entry["shape"] == patterns.ANY), *(len(it.shape) for it in nodes))
        twins = {it.formula: it.shape for plan in (other.plans() if other else ()) for it in plan.problems}
        if request.entry["shape"] == patterns.ANY:
            # A built-in operator's formulas change only at an extent of 0 or 1, which saves its many stepwise kernels.
            for shape in ((case.first.shape[0], 1), (1, 1), (0, case.first.shape[-1])):
                *_, unchained, _ = Case.from_entry(patterns.instance(request.entry, shape)).plans()
                for problem in unchained.problems:
                    self._add_fused_general(problem, rank, False)
            plans.pop()
        for strategy, plan in zip(STRATEGIES, plans):
            is_stepwise = plan.fallback is None
            for problem in [*plan.problems, *(spare_problems(nodes, plan.problems) if is_stepwise else ())]:
                for entry, matters in dynamic.built_in_entries(problem):
                    self._add(BuildItem(request.where, entry, request.variants if matters else dict.fromkeys(KINDS, 0)))
                if problem.formula.is_fused and not problem.formula.tallies:
                    self._add_fused_general(problem, rank, is_stepwise)
                if problem.formula.is_fused and not is_stepwise:
                    is_single = not other and case.first.shape[:1] == (1,)
                    problem, twin = resizing.unfolded(problem, is_single), twins.get(problem.formula, ())
                    twin = twin if len(twin) == len(problem.shape) else (0,) * len(problem.shape)
                    free = [axis for axis, extent in enumerate(problem.shape) if extent not in (1, twin[axis])]
                    self._add_fused_ladder(problem, free, strategy != "unchained", is_single, request.variants)

    def _is_new(self, problem: Problem, *facts: object) -> bool:
        """Problems that differ only in their extents count as one."""
        views = resizing.resized(problem, (2,) * len(problem.shape)).views
        key = repr((formula_key(problem.formula), views, problem.reduced, facts))
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_fused_general(self, problem: Problem, rank: int, is_stepwise: bool) -> None:
        """The last plan has loops to spare, since nothing follows it."""
        swept, kept = len(problem.reduced), len(problem.shape) - len(problem.reduced)
        if problem.formula.reduces:
            kept, swept = (max(kept, rank), max(swept, rank)) if is_stepwise else (max(kept, rank - swept), swept)
        else:
            swept = max(swept, rank + is_stepwise)
        if self._is_new(problem, kept, swept):
            problems = [resizing.deepened(problem, kept, swept), *resizing.small_ones(problem)[::2]]
            calls = [_alone(it) for it in problems]
            for target in self._kernels:
                self._add_general(target, calls)

    def _add_fused_ladder(
        self, problem: Problem, free: list[int], is_likely: bool, is_single: bool, variants: Mapping[str, int]
    ) -> None:
        if self._is_new(problem, free, is_single, variants):
            calls = [_alone(it) for it in resizing.samples(problem, free, is_likely, is_single)]
            self._add_specialised(calls + [_alone(it, 0) for it in resizing.small_ones(problem)], variants)

    def add_tuned(self, target_name: object, entry: Entry) -> None:
        """Pin a tuned problem if the recipe has its formula with run-time extents."""
        formulas = {kind.formula for _, kind in self._general}
        with contextlib.suppress(InvalidArgument, Unimplemented):  # The tuning file may be older than the operator.
            for call in calls_of(entry):
                if call.weight and call.problem.formula in formulas:
                    self._pin(call, [target for target in self._kernels if str(target) == target_name])

    def _wanted(self, target: Target, kernel: Kernel, witnesses: Iterable[Entry]) -> Wanted:
        wanted = self._kernels[target].setdefault(kernel, Wanted([], {}))
        wanted.witnesses.extend(it for it in witnesses if len(wanted.witnesses) < WITNESSES)
        return wanted

    def _pin(self, call: Call, targets: Iterable[Target]) -> None:
        smaller = _smaller(call)
        for target in targets:
            check_reach(call.problem.formula, call.geometry, target)
            kernel, spread, _ = self._source.choose(call.problem, call.geometry, [target])
            self._wanted_for(target, kernel, smaller).pins[problem_key(call.problem)] = spread
            if not kernel.runs_on(target.plainest()):
                plain = self._source.choose(call.problem, call.geometry, [target.plainest()])
                self._wanted_for(target, plain.kernel, smaller)

    def _wanted_for(self, target: Target, kernel: Kernel, calls: Sequence[Call]) -> Wanted:
        """With the last of the calls that fits it as its witness."""
        witness = next((it for it in reversed(calls) if not why_unusable(kernel, it.geometry, target)), calls[0])
        return self._wanted(target, kernel, [witness.entry])

    def _add_open(self, calls: Sequence[Call], variants: Mapping[str, int]) -> None:
        self._add_specialised(calls, variants)
        for target in self._kernels:
            self._add_general(target, [it for it in calls if not it.weight] + _small(calls)[:1])

    def _add_specialised(self, calls: Sequence[Call], variants: Mapping[str, int]) -> None:
        small = _small(calls)
        for target in self._kernels:
            own: dict[Kernel, list[Call]] = collections.defaultdict(list)
            for call in calls:
                with contextlib.suppress(Unimplemented):
                    if call.weight:
                        check_reach(call.problem.formula, call.geometry, target)
                        own[self._source.choose(call.problem, call.geometry, [target]).kernel].append(call)
            if all(it.formula.is_fused for it in own):
                own = _without_needless(own, target)
            limit = variants.get(target.kind, len(own))
            for kernel in own if len(own) <= limit else _most_useful(own, limit, target):
                self._wanted(target, kernel, _witnesses(kernel, target, own[kernel], small))

    def _add_general(self, target: Target, calls: Sequence[Call]) -> None:
        groups = collections.defaultdict(list)
        for call in calls:
            kernel = _general(call, target)
            groups[kernel._replace(kept_rank=0, swept_rank=0)].append((kernel, call))
        for kind, members in groups.items():
            before, witnesses = self._general.get((target, kind), (kind, []))
            kernels = [before, *(kernel for kernel, _ in members)]
            widest = kind._replace(
                kept_rank=max(it.kept_rank for it in kernels), swept_rank=max(it.swept_rank for it in kernels)
            )
            by_size = sorted((call for _, call in members), key=_size)
            small = [it for it in by_size if it.size <= WITNESS_ELEMENTS] or by_size[:1]
            deepest = max(small, key=lambda it: len(it.geometry.kept) + len(it.geometry.swept))
            fresh = [it.entry for it in (deepest, *_spread_out(small, WITNESSES))]
            self._general[target, kind] = widest, fresh if widest != before else witnesses

    def kernels(self) -> dict[Target, dict[Kernel, Wanted]]:
        for (target, _), (kernel, witnesses) in self._general.items():
            self._wanted(target, kernel, ()).witnesses[:] = witnesses
        return self._kernels
