"""oneDNN's eltwise and binary post-ops."""

import math
from collections.abc import Callable, Sequence

from ..program import Program
from ..values import Value, call, is_nan, rint, select, sqrt


def _at_least(v: Value, bound: Value | float) -> Value:
    """Keeps a NaN in `v`."""
    return select(v < bound, bound, v)


def _at_most(v: Value, bound: Value | float) -> Value:
    return select(v > bound, bound, v)


def _hardsigmoid(v: Value, a: Value, b: Value) -> Value:
    return _at_most(_at_least(a * v + b, 0), 1)


_ELTWISE: dict[str, Callable[..., Value]] = {
    "abs": abs,
    "exp": lambda v: call("exp", v),
    "log": lambda v: call("log", v),
    "sqrt": sqrt,
    "tanh": lambda v: call("tanh", v),
    "square": lambda v: v * v,
    "round": rint,
    "logistic": lambda v: call("sigmoid", v),
    "mish": lambda v: v * call("tanh", call("softplus", v)),
    "gelu_erf": lambda v: v * 0.5 * (1 + call("erf", v * math.sqrt(0.5))),
    "gelu_tanh": lambda v: v * call("sigmoid", 2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)),
    "relu": lambda v, a: select(v > 0, v, a * v),
    "elu": lambda v, a: select(v > 0, v, a * call("expm1", v)),
    "swish": lambda v, a: v * call("sigmoid", a * v),
    "soft_relu": lambda v, a: select(a * v >= 88.72, v, call("softplus", a * v) / a),
    "linear": lambda v, a, b: a * v + b,
    "pow": lambda v, a, b: a * call("pow", v, b),
    "clip": lambda v, a, b: _at_most(_at_least(v, a), b),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v, a, b: v * _hardsigmoid(v, a, b),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda v, u: v + u,
    "sub": lambda v, u: v - u,
    "mul": lambda v, u: v * u,
    "div": lambda v, u: v / u,
    "min": lambda v, u: select(is_nan(u), u, _at_most(v, u)),
    "max": lambda v, u: select(is_nan(u), u, _at_least(v, u)),
    "eq": Value.eq,
    "ne": Value.ne,
    "ge": lambda v, u: v >= u,
    "gt": lambda v, u: v > u,
    "le": lambda v, u: v <= u,
    "lt": lambda v, u: v < u,
}


def apply_post_ops(program: Program, names: Sequence[str], v: Value) -> Value:
    for place, name in enumerate(names):
        if name == "select":
            v = select(program.element(f"condition{place}").to("bool"), v, program.load(f"operand{place}"))
        elif name in _BINARY:
            v = _BINARY[name](v, program.load(f"operand{place}")).to(v.type)
        else:
            constants = [program.scalar(it) for it in (f"alpha{place}", f"beta{place}") if it in program]
            v = _ELTWISE[name](v, *constants)
    return v
