"""The three ways in which a call is stated to the compiler."""

import functools
from collections.abc import Sequence
from typing import Any

from opgen_runtime._devices import UNNAMED_ROCM_CHIPS, Device, Launcher, Run, Target
from opgen_runtime._errors import Unimplemented, check_choice
from opgen_runtime._graph import rebuilt, spelt_out
from opgen_runtime._launch import Scheduled, make_plan
from opgen_runtime._ops import Case, Operators
from opgen_runtime._problems import K, Plan, Problem, traits_of
from opgen_runtime._schedule import MAX_TURNS, check_reach, geometry_of

from .._codegen import Statement, TopKStatement, linalg_form, stablehlo_form, top_k_form
from ..compile import Source, target_flags
from .cache import cached_module
from .compiler import Compiler, kernel_source, operators
from .plain_step import PlainStep, in_turn

FORMS = ("scheduled", "linalg", "stablehlo")

_PLAIN_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-opt-const-eval=false")
# NumPy's memory is not aligned as IREE's own is.
_HOST_FLAGS = ("--iree-stream-resource-min-offset-alignment=1",)


def _statements(plan: Plan) -> list[Statement]:
    arrays = plan.inputs + plan.outputs + plan.temporaries
    return [(TopKStatement if traits_of(it.formula).kind == "top_k" else Statement)(it, arrays) for it in plan.problems]


def _plain_form(statement: Statement, form: str, target: Target, launcher: str | None) -> str:
    if isinstance(statement, TopKStatement):
        return top_k_form(statement, form, launcher)
    if form == "stablehlo":
        return stablehlo_form(statement, launcher)
    return linalg_form(statement, launcher, unrolled=target.kind == "vulkan")


def _plain_sources(plan: Plan, form: str, target: Target) -> list[tuple[Statement, Source]]:
    if form == "stablehlo" and target.kind == "vulkan":
        raise Unimplemented("the StableHLO form is not accurate on Vulkan, whose own exp and log it would use")
    if target.arch in ("subgroup16", *UNNAMED_ROCM_CHIPS):
        raise Unimplemented(f"IREE's own scheduling, which the {form} form gets, has no full target for {target}")
    for problem in plan.problems:
        check_reach(problem.formula, geometry := geometry_of(problem), target)
        is_limited = target.arch == "llvmpipe" and traits_of(problem.formula).kind == "top_k"
        if is_limited and geometry.length * (geometry.offsets[K] + 1) > 8 * MAX_TURNS:
            raise Unimplemented(
                "linalg's top-k would loop over this row for longer than Mesa's software driver lets it"
            )
    flags = target_flags(target) + _PLAIN_FLAGS + _HOST_FLAGS * (not target.is_gpu)
    launcher = "gpu" if target.is_gpu else "cpu"
    return [(it, Source(_plain_form(it, form, target, launcher), flags)) for it in _statements(plan)]


class _WithoutTallies(Compiler):
    """A tally is a matter of scheduling, which the plain forms leave to the compiler."""

    def serves(self, problems: Sequence[Problem], targets: Sequence[Target] = ()) -> bool:
        return not any(it.formula.tallies for it in problems)


def _without_attention(plan: Plan) -> Plan:
    """Its online softmax is a matter of scheduling too."""
    if not any(traits_of(it.formula).kind == "attention" for it in plan.problems):
        return plan
    assert plan.fallback is not None
    request = plan.fallback.options._replace(results=tuple(rebuilt(plan.results, spelt_out)), strategy="unchained")
    return make_plan(plan.fallback.rule, request, plan.inputs, plan.outputs)


def _plain_plan(case: Case) -> Plan:
    return _without_attention(next(plan for plan in case.plans() if _WithoutTallies().serves(plan.problems)))


class _PlainOperators(Operators):
    is_scheduled = False

    def __init__(self, form: str) -> None:
        super().__init__(_WithoutTallies())
        self._form = form

    def plan_for(self, *call: Any) -> Plan:
        return _without_attention(super().plan_for(*call))

    def ready(self, planned: Plan, device: Device, launcher: Launcher) -> Run:
        steps = [
            PlainStep(statement.ports, device.load_main(cached_module(source)))
            for statement, source in _plain_sources(planned, self._form, device.targets[0])
        ]
        return in_turn(planned, steps, device)


@functools.cache
def operators_for(form: str) -> Operators:
    """An engine whose calls run through the form. What the form cannot express raises `Unimplemented`."""
    form = check_choice("form", form, FORMS)
    return operators if form == "scheduled" else _PlainOperators(form)


def sources(case: Case, form: str, target: Target) -> list[Source]:
    """What is compiled when the case runs through the form: one source for each launch."""
    form = check_choice("form", form, FORMS)
    if form != "scheduled":
        return [source for _, source in _plain_sources(_plain_plan(case), form, target)]
    choices = (Scheduled(problem, Compiler(), [target]).choice for problem in case.planned()[0].problems)
    return [kernel_source(choice.kernel, choice.target) for choice in choices]


def modules(case: Case, form: str, target: Target) -> list[str]:
    """The MLIR of each launch. A plain form is the same for all targets, and comes without opgen's launcher."""
    form = check_choice("form", form, FORMS)
    if form == "scheduled":
        return [source.ir for source in sources(case, form, target)]
    return [_plain_form(statement, form, target, None) for statement in _statements(_plain_plan(case))]
