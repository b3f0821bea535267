"""transform and transform_reduce: the steps of a traced function, one after the other."""

from opgen_runtime._graph import APPROXIMATE

from ..arithmetic import Arithmetic, leaves
from ..elements import value_type
from ..maths.strict import after
from ..values import Value
from . import steps as lowered
from . import ufuncs


def _leaf(arithmetic: Arithmetic, op: str, dtype: str, name: str) -> Value:
    if op == "constant":
        return lowered.number(dtype, name)
    if op == "scalar":
        return arithmetic.scalar(name)
    counts = f"{name}_start" in arithmetic
    return (
        arithmetic.element(name).to(dtype) + arithmetic.scalar(f"{name}_start") if counts else arithmetic.element(name)
    )


def _values(arithmetic: Arithmetic) -> list[Value]:
    steps = arithmetic.options.steps
    values: list[Value] = []
    approximate: set[int] = set()
    for number, (op, dtype, *args) in enumerate(steps):
        if isinstance(args[0], str):
            values.append(_leaf(arithmetic, op, dtype, args[0]))
            continue
        rounds = op in APPROXIMATE and not lowered.is_fixed_power(steps, steps[number])
        if op != "astype" and (rounds or approximate.intersection(args)):
            approximate.add(number)
        is_quick = op == "divide" and number in approximate  # It has no exact result to keep.
        values.append(lowered.operation(steps, ("quick_divide" if is_quick else op, dtype, *args), values))
    return values


def each(arithmetic: Arithmetic) -> None:
    values, numbers = _values(arithmetic), arithmetic.options.results
    results = [lowered.stored(arithmetic, place, number, values) for place, number in enumerate(numbers)]
    if len(results) > 1:  # One output may be an input of another.
        results = after([leaf for leaf in leaves(results) if leaf.op == "element"], results)
    for place, value in enumerate(results):
        arithmetic.store(f"y{place}", value)


def reduce(arithmetic: Arithmetic) -> None:
    (number,), op = arithmetic.options.results, arithmetic.options.reduction
    dtype = arithmetic.dtype("y0")
    term = ufuncs.held(_values(arithmetic)[number], dtype).to(value_type(dtype))
    if term.type == "bool":
        op = "min" if op in ("all", "min") else "max"
    (total,) = arithmetic.reduce(*lowered.plain_reduction(op, term))
    arithmetic.store("y0", lowered.reduced_value(total, term.type))
