"""What profilers call a formula's kernels. Names are made of opgen's own words, and never of a user's."""

import functools

from .._graph import OPERATIONS, PRODUCTS
from .options import ExtremeOptions, FormulaStep, TransformReduceOptions, graph_operation
from .problems import Formula

_MOST_WORDS = 6
_REDUCTIONS = ("sum", "prod", "min", "max", "argmin", "argmax")
# The steps that are no row of `OPERATIONS`, or whose own names are long.
_WORDS = {
    **{it: it for it in (*_REDUCTIONS, "where")},
    **dict.fromkeys(PRODUCTS, "dot"),
    **dict.fromkeys(("multiply", "scale", "weigh"), "mul"),
    "divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "expit": "sigmoid",
    "lookup": "gather",
}
_OWN_NAMES = {"attention.run": "attention", "scan.cumsum": "cumsum", "soft_margin.each": "soft_margin"}


def _words(steps: tuple[FormulaStep, ...]) -> list[str]:
    """In the order of the steps. Of too many, the reductions and the costliest operations stay."""
    costs: dict[str, int] = {}
    for op in (graph_operation(step[0]) for step in steps):
        if op in _WORDS or op in OPERATIONS:
            is_structure = op in (*_REDUCTIONS, *PRODUCTS, "lookup")
            costs[_WORDS.get(op, op)] = 1000 if is_structure else OPERATIONS[op].cost if op in OPERATIONS else 1
    kept = sorted(costs, key=lambda it: -costs[it])[:_MOST_WORDS]
    ops = {step[0] for step in steps}
    return [it for it in costs if it in kept] or ["cast" if "astype" in ops else "copy" if "input" in ops else "fill"]


@functools.lru_cache(1024)
def name_of(formula: Formula) -> str:
    """Such as `softmax_backward` or `fused_mul_add_tanh_sum`."""
    family, op, options = formula.family, formula.op, formula.options
    if hasattr(options, "steps"):
        reduction = [options.reduction] if isinstance(options, TransformReduceOptions) else []
        return "_".join([family, *_words((*options.steps, *((it,) for it in reduction)))])
    if isinstance(options, ExtremeOptions):
        return "arg" * all(it.name != "value" for it in formula.slots) + ("max" if options.largest else "min")
    return _OWN_NAMES.get(f"{family}.{op}", op if family in op else f"{family}_{op}")
