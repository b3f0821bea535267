"""transform and transform_reduce: the steps of a traced function, one after the other."""

from opgen_runtime._graph import APPROXIMATE

from ..elements import value_type
from ..maths.strict import after
from ..program import Program, leaves
from ..values import Value
from . import steps as lowered
from . import ufuncs


def _leaf(program: Program, op: str, dtype: str, name: str) -> Value:
    if op == "constant":
        return lowered.number(dtype, name)
    if op == "scalar":
        return program.scalar(name)
    counts = f"{name}_start" in program
    return program.element(name).to(dtype) + program.scalar(f"{name}_start") if counts else program.element(name)


def _values(program: Program) -> list[Value]:
    steps = program.options[0]
    values: list[Value] = []
    approximate: set[int] = set()
    for number, (op, dtype, *args) in enumerate(steps):
        if isinstance(args[0], str):
            values.append(_leaf(program, op, dtype, args[0]))
            continue
        rounds = op in APPROXIMATE and not lowered.is_fixed_power(steps, steps[number])
        if op != "astype" and (rounds or approximate.intersection(args)):
            approximate.add(number)
        is_quick = op == "divide" and number in approximate  # It has no exact result to keep.
        values.append(lowered.operation(steps, ("quick_divide" if is_quick else op, dtype, *args), values))
    return values


def each(program: Program) -> None:
    values = _values(program)
    results = [lowered.stored(program, place, number, values) for place, number in enumerate(program.options[1])]
    if len(results) > 1:  # One output may be an input of another.
        results = after([leaf for leaf in leaves(results) if leaf.op == "element"], results)
    for place, value in enumerate(results):
        program.store(f"y{place}", value)


def reduce(program: Program) -> None:
    _, (number,), op = program.options
    dtype = program.dtype("y0")
    term = ufuncs.held(_values(program)[number], dtype).to(value_type(dtype))
    if term.type == "bool":
        op = "min" if op in ("all", "min") else "max"
    (total,) = program.reduce(*lowered.plain_reduction(op, term))
    program.store("y0", lowered.reduced_value(total, term.type))
