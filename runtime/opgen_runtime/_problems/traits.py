"""What a formula does, as far as its speed depends on it. Rules read this and never a formula's name, so a function
gets the same schedule whether it is a built-in operator or was written in `fuse`.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._arrays import DTYPES
from .._graph import OPERATIONS
from .options import FormulaStep, FusedOptions, SoftmaxOptions
from .problems import Formula

# nest: a row's elements may be reduced in any order. The others have loops and rules of their own.
KernelKind = Literal["nest", "scan", "top_k", "attention"]

# Of one element, in the units of `Operation.cost`: an exponential and a few additions, or one comparison's operand.
_LIGHT_COST, _LOCATING_COST = 16, 2
# From here on a map is bound by its instructions on a GPU with fast memory.
_HIGH_COST = 24
_EXP_COST, _POST_OP_COST = OPERATIONS["exp"].cost, 8


class Traits(NamedTuple):
    """`passes` counts the sweeps that reduce a row, and `reductions` what they work out, followers included.

    A `cheap` formula makes at most one pass, and has little arithmetic for each element. A `costly` one has much.
    A `light` formula reduces a row in one pass and then writes one output, from one or two inputs and with little
    arithmetic, as RMSNorm does. It is `lean` if it also takes few registers beside those that hold the row, as softmax
    and its gradient do. One that `stores_as_it_sums` writes an output during its one sum, with as little arithmetic.
    One that `locates` only finds where a row's extreme is, and perhaps its value. A `double` one reduces 64-bit values.
    """

    kind: KernelKind
    passes: int
    reductions: int
    has_followers: bool
    is_cheap: bool
    is_costly: bool
    is_light: bool
    is_lean: bool
    stores_as_it_sums: bool
    locates: bool
    is_double: bool

    @property
    def is_simple(self) -> bool:
        """Whether its reductions are in effect a single one, with little work around it."""
        return self.is_lean or self.locates

    @property
    def is_crowded(self) -> bool:
        """Whether several reductions compete for the registers."""
        return self.reductions > 1 and not self.is_simple


class _Work(NamedTuple):
    """The reductions of each pass, how many of those follow another, and the cost of one element."""

    passes: tuple[tuple[str, ...], ...] = ()
    followers: int = 0
    cost: int = 0
    kind: KernelKind = "nest"


_SUM, _THREE_SUMS = (("sum",),), (("sum",) * 3,)
# The formulas that reduce or are costly, and have no steps to read.
_STATED = {
    "softmax.softmax": _Work((("max", "sum"),), 1, _EXP_COST + 2),
    "softmax.log_softmax": _Work((("max", "sum", "sum"),), 2, _EXP_COST + 4),
    "softmax.softmax_backward": _Work(_SUM, cost=3),
    "softmax.log_softmax_backward": _Work(_SUM, cost=_EXP_COST + 2),
    "prelu.backward": _Work(_SUM, cost=5),
    "soft_margin.each": _Work(cost=_HIGH_COST),
    "extreme.extreme": _Work((("argmax",),)),
    "rms_norm.forward": _Work(_THREE_SUMS, cost=8),
    "rms_norm.factors": _Work(_THREE_SUMS, cost=5),
    "rms_norm.backward": _Work((*_THREE_SUMS, *_SUM), cost=13),
    "scan.cumsum": _Work(_SUM, kind="scan"),
    "top_k.top_k": _Work((("max",),), kind="top_k"),
    "attention.run": _Work((("max", "sum"),), 1, kind="attention"),
}


def _cost_of_element(steps: Sequence[FormulaStep], reducing: set[int]) -> int:
    """Steps that need only numbers and reductions are worked out once for each row."""
    varying: set[int] = set()
    cost = 0
    for number, (op, _, *args) in enumerate(steps):
        if op in ("input", "position", "lookup"):
            varying.add(number)
        elif number not in reducing and not varying.isdisjoint(args):
            varying.add(number)
            operation = OPERATIONS.get(op.removesuffix("_nonpositive"))
            cost += operation.cost if operation else 1
    return cost


def _work(formula: Formula) -> _Work:
    options = formula.options
    if isinstance(options, FusedOptions):
        passes = tuple(tuple(options.steps[number][0] for number in numbers) for numbers in options.passes)
        reducing = {number for numbers in options.passes for number in numbers}
        return _Work(passes, len(options.followers), _cost_of_element(options.steps, reducing))
    work = _STATED.get(f"{formula.family}.{formula.op}", _Work(_SUM * formula.reduces))
    post_ops = options.post_ops if isinstance(options, SoftmaxOptions) else ()
    return work._replace(cost=work.cost + _POST_OP_COST * len(post_ops))


def _is_double(formula: Formula) -> bool:
    if not isinstance(options := formula.options, FusedOptions):
        return any(slot.dtype == "f64" for slot in formula.slots)
    return any(DTYPES[options.steps[number][1]].itemsize == 8 for numbers in options.passes for number in numbers)


@functools.lru_cache(1024)
def traits_of(formula: Formula) -> Traits:
    work, roles = _work(formula), [slot.role for slot in formula.slots]
    reductions = sorted(it for this in work.passes for it in this)
    inputs, others = roles.count("input"), [it for it in roles if it != "input"]
    is_cheap = work.kind == "nest" and len(work.passes) <= 1 and work.cost <= _LIGHT_COST
    is_light = is_cheap and formula.revisits and inputs <= 2 and others == ["output"]
    # Beside run-time numbers, a second input is mostly a norm's weights, which are not worth their registers.
    has_weights = inputs == 2 and bool(formula.scalars)
    is_extreme = reductions in (["argmax"], ["argmin"], ["argmax", "max"], ["argmin", "min"])
    return Traits(
        work.kind,
        len(work.passes),
        len(reductions),
        has_followers=work.followers > 0,
        is_cheap=is_cheap,
        is_costly=work.cost >= _HIGH_COST,
        is_light=is_light,
        is_lean=is_light and len(reductions) - work.followers == 1 and not has_weights,
        stores_as_it_sums=is_cheap and reductions == ["sum"] and not formula.revisits and roles.count("output") == 1,
        locates=is_extreme and not formula.revisits and "output" not in roles and work.cost <= _LOCATING_COST,
        is_double=_is_double(formula),
    )
