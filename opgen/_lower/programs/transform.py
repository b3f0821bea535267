"""transform and transform_reduce: the steps of a traced function, one after the other."""

from opgen_runtime._graph import APPROXIMATE

from ..elements import value_type
from ..maths.strict import after
from ..program import Program, leaves
from ..reducers import Kind, Plain
from ..values import Value, call, constant, is_nan, select
from . import ufuncs


def _leaf(program: Program, op: str, dtype: str, name: str) -> Value:
    if op == "constant":
        return constant(int(name) if dtype[0] in "su" else float(name), value_type(dtype))
    if op == "scalar":
        return program.scalar(name)
    counts = f"{name}_start" in program
    return program.element(name).to(dtype) + program.scalar(f"{name}_start") if counts else program.element(name)


def _results(program: Program) -> list[Value]:
    """Each in the type of its output, but not yet rounded if that is a narrow float."""
    steps, results = program.options[:2]
    values: list[Value] = []
    approximate: set[int] = set()
    for number, (op, dtype, *args) in enumerate(steps):
        if isinstance(args[0], str):
            values.append(_leaf(program, op, dtype, args[0]))
            continue
        operands = [values[arg] for arg in args]
        fixed = op == "power" and steps[args[1]][0] == "constant"
        if op != "astype" and ((op in APPROXIMATE and not fixed) or approximate.intersection(args)):
            approximate.add(number)
        if op == "astype":
            value = ufuncs.astype(operands[0], dtype)
        elif op == "view":
            value = ufuncs.view(operands[0], steps[args[0]][1], dtype)
        elif op == "where":
            value = select(*operands)
        elif fixed:
            value = ufuncs.fixed_power(operands[0], (int if dtype[0] in "su" else float)(steps[args[1]][2]))
        elif op == "divide" and number in approximate:  # It has no exact result to keep.
            value = call("quick_quotient", *operands)
        else:
            value = ufuncs.apply(op, *operands)
        values.append(value)

    def stored(place: int, number: int) -> Value:
        (op, kind, *args), dtype = steps[number], program.dtype(f"y{place}")
        repeated = op == "astype" and kind == dtype and not program.formula.reduces  # The store rounds anyway.
        return ufuncs.held(values[args[0] if repeated else number], dtype)

    return [stored(place, number) for place, number in enumerate(results)]


def each(program: Program) -> None:
    results = _results(program)
    if len(results) > 1:  # One output may be an input of another.
        results = after([leaf for leaf in leaves(results) if leaf.op == "element"], results)
    for place, value in enumerate(results):
        program.store(f"y{place}", value)


def reduce(program: Program) -> None:
    (term,), op = _results(program), program.options[2]
    term = term.to(value_type(program.dtype("y0")))
    if term.type == "bool":
        kind: Kind = "min" if op in ("all", "min") else "max"
    else:
        kind = "add" if op == "sum" else op
    if term.is_float and kind != "add":
        # As integers, in which both ends stand for a NaN.
        bits, highest = term.reinterpret(f"s{term.bits}"), 2 ** (term.bits - 1) - 1
        key = select(is_nan(term), highest + (kind == "min"), ufuncs.flip_negatives(bits))
        total = ufuncs.flip_negatives(*program.reduce(Plain(kind), key)).reinterpret(term.type)
    else:
        (total,) = program.reduce(Plain(kind), term.to("s32") if term.bits < 32 else term)
    program.store("y0", total)
