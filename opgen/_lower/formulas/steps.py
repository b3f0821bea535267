"""One step of a formula that a traced function became."""

from collections.abc import Sequence

from ..arithmetic import Arithmetic
from ..elements import value_type
from ..maths.extremes import flip_negatives
from ..reducers import Kind, Plain, Reducer, accumulated
from ..values import Value, call, constant, is_nan, select
from . import ufuncs

_DIVISIONS = {"quick_divide": "quick_quotient", "divide_by": "quotient_by", "quick_divide_by": "quick_quotient_by"}


def number(dtype: str, text: str) -> Value:
    value = constant(int(text) if dtype[0] in "su" or dtype == "bool" else float(text), value_type(dtype))
    # Vulkan's drivers take `0 * x` and `0 / x` for 0, and a NaN for any number.
    return call("opaque", value) if value.is_float and not abs(float(text)) > 0 else value


def operation(steps: Sequence[tuple], step: tuple, values: Sequence[Value]) -> Value:
    """`values` has those of the earlier steps."""
    op, dtype, *args = step
    operands = [values[arg] for arg in args]
    if op == "astype":
        return ufuncs.astype(operands[0], dtype)
    if op == "view":
        return ufuncs.view(operands[0], steps[args[0]][1], dtype)
    if op == "where":
        return select(*operands)
    if op == "scale":
        use = [it for it in steps if it[:3] == step[:3]].index(step)
        return call("scale", *operands, use + 1)
    if op == "weigh":
        return ufuncs.apply("multiply", *operands)
    if op == "add" and (scaled := [n for n, arg in enumerate(args) if steps[arg][0] in ("scale", "weigh")]):
        return accumulated(operands[1 - scaled[-1]], operands[scaled[-1]])
    if op == "logaddexp" and steps[args[0]][::2] == ("constant", "0.0"):  # No difference has to be rounded.
        return call("softplus", operands[1])
    if is_fixed_power(steps, step):
        return ufuncs.fixed_power(operands[0], (int if dtype[0] in "su" else float)(steps[args[1]][2]))
    return call(_DIVISIONS[op], *operands) if op in _DIVISIONS else ufuncs.apply(op, *operands)


def is_fixed_power(steps: Sequence[tuple], step: tuple) -> bool:
    if step[0] != "power" or steps[step[3]][0] != "constant":
        return False
    exponent = float(steps[step[3]][2])
    return exponent == 0.5 or (exponent.is_integer() and (-4 <= exponent <= 8 or step[1][0] in "su"))


def stored(arithmetic: Arithmetic, place: int, number: int, values: Sequence[Value]) -> Value:
    """In the type of output `place`, but not yet rounded if that is a narrow float, since the store rounds."""
    (op, kind, *args), dtype = arithmetic.options.steps[number], arithmetic.dtype(f"y{place}")
    return ufuncs.held(values[args[0] if op == "astype" and kind == dtype else number], dtype)


def plain_reduction(op: str, term: Value) -> tuple[Reducer, Value]:
    """The reducer and the term of a sum, prod, min or max. `reduced_value` reads its result."""
    kind: Kind = {"sum": "add", "prod": "mul"}.get(op, op)  # type: ignore[assignment]
    if term.is_float and op in ("min", "max"):
        # As integers, in which both ends stand for a NaN.
        bits, highest = term.reinterpret(f"s{term.bits}"), 2 ** (term.bits - 1) - 1
        if op == "max" and term.op == "abs":  # The bits of magnitudes are in order as they are, with NaN last.
            return Plain(kind), term.args[0].reinterpret(bits.type) & highest
        return Plain(kind), select(is_nan(term), highest + (op == "min"), flip_negatives(bits))
    return Plain(kind), term.to("s32") if term.bits < 32 else term


def reduced_value(total: Value, type: str) -> Value:
    return flip_negatives(total).reinterpret(type) if type[0] == "f" and not total.is_float else total.to(type)
