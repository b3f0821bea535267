"""Operators of single elements."""

import functools
from typing import Any

import numpy as np
import torch

from ...._arrays import DTYPES, is_float
from ...._graph import OPERATIONS, Node, checked, held_as, is_traced
from ...._revisions import in_force
from .site import RELATIONS, Declined, Site, Table, common_type

TABLE = Table()
BOOL, F32 = DTYPES["bool"], DTYPES["f32"]

_SMOOTH = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "reciprocal", "erf")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "logaddexp")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "sigmoid": "expit",
}
_ARITHMETIC = {
    np.multiply: ("mul.Tensor", "mul.Scalar"),
    np.negative: ("neg",),
    np.absolute: ("abs",),
    np.maximum: ("maximum",),
    np.minimum: ("minimum",),
    np.fmax: ("fmax",),
    np.fmin: ("fmin",),
    np.copysign: ("copysign.Tensor", "copysign.Scalar"),
    np.invert: ("bitwise_not",),
    **{getattr(np, f"bitwise_{it}"): (f"bitwise_{it}.Tensor", f"bitwise_{it}.Scalar") for it in ("and", "or", "xor")},
}
# A step in the result would magnify the bits that an unrounded operand has too many.
_STEPPED = {
    np.remainder: ("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"),
    np.fmod: ("fmod.Tensor", "fmod.Scalar"),
}
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
# Worth storing, rather than computing again for each element that they are broadcast to.
COSTLY = {getattr(torch.ops.aten, name).default for name, op in _SMOOTH.items() if OPERATIONS[op].cost > 3}
COSTLY |= {torch.ops.aten.pow.Scalar, torch.ops.aten.pow.Tensor_Tensor, torch.ops.aten.binary_cross_entropy.default}


def _smooth(op: str, site: Site, *operands: Any) -> Any:
    return site.trace.apply(np.tanh if len(operands) == 1 else np.hypot, *map(site.wide, operands), op=op)


def _arithmetic(ufunc: np.ufunc, site: Site, *operands: Any) -> Any:
    return ufunc(*map(site.wide, operands))


def _stepped(ufunc: np.ufunc, site: Site, *operands: Any) -> Any:
    return ufunc(*(site.wide(site.exact(it)) for it in operands))


def _divisor(site: Site, b: Any) -> Any:
    """Of integers, zero is an error."""
    if is_float(site.dtype):
        return b
    if not is_traced(b):
        if b % 2 ** (8 * site.dtype.itemsize) == 0 and in_force("kernels check their data"):
            raise Declined("an integer divided by zero")
        return b
    b = site.exact(b)
    return checked("check_divisor", b, b != site.fixed(0, b.dtype))


def _division(ufunc: np.ufunc, site: Site, a: Any, b: Any) -> Any:
    return _stepped(ufunc, site, a, _divisor(site, b))


def _rounding(ufunc: np.ufunc, site: Site, x: Any) -> Any:
    return _stepped(ufunc, site, x) if is_float(x.dtype) else x


def _relation(ufunc: np.ufunc, site: Site, a: Any, b: Any) -> Any:
    dtype = common_type(a, b)
    return ufunc(*(site.wide(site.exact(it, dtype), dtype) for it in (a, b)))


def _truth(ufunc: np.ufunc, site: Site, *operands: Any) -> Any:
    return ufunc(*(it.astype(it.dtype).astype(BOOL) for it in operands))


def _test(ufunc: np.ufunc, site: Site, x: Any) -> Any:
    if is_float(x.dtype):
        return ufunc(site.wide(x.astype(x.dtype), x.dtype))
    return x < 0 if ufunc is np.signbit else np.zeros_like(x, BOOL)


for _name, _op in _SMOOTH.items():
    TABLE.add(_name)(functools.partial(_smooth, _op))
for _translation, _ufuncs in ((_arithmetic, _ARITHMETIC), (_division, _STEPPED)):
    for _ufunc, _names in _ufuncs.items():
        TABLE.add(*_names)(functools.partial(_translation, _ufunc))
for _name, _ufunc in _ROUNDINGS.items():
    TABLE.add(_name)(functools.partial(_rounding, _ufunc))
for _name, _ufunc in RELATIONS.items():
    TABLE.add(f"{_name}.Tensor", f"{_name}.Scalar")(functools.partial(_relation, _ufunc))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    TABLE.add(_name)(functools.partial(_truth, getattr(np, _name)))
for _name in ("isnan", "isinf", "signbit"):
    TABLE.add(_name)(functools.partial(_test, getattr(np, _name)))


def _scaled(site: Site, x: Any, alpha: Any) -> Any:
    return site.wide(x) if alpha == 1 else site.wide(x) * site.wide(alpha)


def _plain(it: Node) -> Node:
    """Without the changes of type that change no bit."""
    while it.op == "positive" or (it.op == "astype" and it.dtype == F32 == held_as(it.args[0].dtype)):
        it = it.args[0]
    return it


def _logistic(site: Site, tanh: Node) -> Any:
    """(1 + tanh) / 2, from its argument. This is far quicker than tanh itself."""
    x = site.trace.wrap(tanh.args[0])
    return _smooth("expit", site, x * site.fixed(2, x.dtype))


def _is_one(value: Any) -> bool:
    return not is_traced(value) and value == 1


def _is_tanh(site: Site, it: Node) -> bool:
    return it.op == "tanh" and it.dtype == held_as(site.dtype)


@TABLE.add("add.Tensor", "add.Scalar")
def _add(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    for one, x in ((a, b), (b, a)) if alpha == 1 else ():
        if _is_one(one) and is_traced(x) and _is_tanh(site, tanh := _plain(x.node)):  # As in GELU.
            return _logistic(site, tanh) * site.fixed(2, tanh.dtype)
    return site.wide(a) + _scaled(site, b, alpha)


@TABLE.add("sub.Tensor", "sub.Scalar")
def _subtract(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    if _is_one(a) and alpha == 1 and is_traced(b) and (square := _plain(b.node)).op == "multiply":
        tanh, other = map(_plain, square.args)
        if tanh is other and _is_tanh(site, tanh):  # Its derivative.
            half = _logistic(site, tanh)
            return half * (site.fixed(1, tanh.dtype) - half) * site.fixed(4, tanh.dtype)
    return site.wide(a) - _scaled(site, b, alpha)


@TABLE.add("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return site.wide(a) / site.wide(b)
    if held_as(site.dtype) != site.dtype and in_force("a whole quotient's divisor is not rounded"):
        if not is_traced(b):  # torch rounds neither the number nor the quotient to f16 or bf16.
            a, b = site.wide(site.exact(a)), site.wide(b)
            return a // b if rounding_mode == "floor" else np.trunc(a / b)
        if b.size == 1:
            raise Declined("a divisor of one element, which the CPU takes for a number and a GPU does not")
    if rounding_mode == "floor":
        return _division(np.floor_divide, site, a, b)
    if is_float(site.dtype):
        return _rounding(np.trunc, site, _stepped(np.divide, site, a, b))
    a, b = site.wide(a), site.wide(_divisor(site, b))
    return (a - np.fmod(a, b)) // b


TABLE.add("floor_divide")(functools.partial(_divide, rounding_mode="floor"))


@TABLE.add("rsqrt")
def _inverse_root(site: Site, x: Any) -> Any:
    root = np.sqrt(site.wide(x))
    return site.fixed(1, root.dtype) / root


@TABLE.add("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(site: Site, base: Any, exponent: Any) -> Any:
    if not is_float(site.dtype) and (is_traced(exponent) or site.dtype == BOOL or exponent < 0):
        raise Declined("a power of integers whose exponent may be negative")
    if is_traced(exponent):
        return np.power(site.wide(base), site.wide(exponent))
    if exponent == -0.5:
        return _inverse_root(site, base)
    return site.wide(base) if exponent == 1 else np.power(site.wide(base), exponent)


def _probability(site: Site, x: Any) -> Any:
    x = site.wide(x)
    stored = site.wide(site.exact(x))  # Unrounded, a narrow 1 may be a little more.
    is_inside = (stored >= site.fixed(0, x.dtype)) & (stored <= site.fixed(1, x.dtype))
    return checked("check_probability", stored, is_inside)


@TABLE.add("binary_cross_entropy")
def _binary_cross_entropy(site: Site, x: Any, target: Any, weight: Any = None, reduction: int = 1) -> Any:
    if weight is not None or reduction or x.shape != target.shape:
        raise Declined("a loss that was not taken apart")
    x, target = _probability(site, x), _probability(site, target)
    floor, one = site.fixed(-100, x.dtype), site.fixed(1, x.dtype)
    return (target - one) * np.maximum(np.log1p(-x), floor) - target * np.maximum(np.log(x), floor)


@TABLE.add("sign")
def _sign(site: Site, x: Any) -> Any:
    """That of NaN is 0."""
    if x.dtype == BOOL:
        return x
    x = site.wide(x)
    zero = site.fixed(0, x.dtype)
    return (x > zero).astype(x.dtype) - (x < zero).astype(x.dtype)


@TABLE.add("relu")
def _relu(site: Site, x: Any) -> Any:
    x = site.wide(x)
    return np.maximum(x, site.fixed(0, x.dtype))


@TABLE.add("clamp", "clamp.Tensor")
def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    x = site.wide(x)
    x = x if min is None else np.maximum(x, site.wide(site.loose(min)))
    return x if max is None else np.minimum(x, site.wide(site.loose(max)))


@TABLE.add("where.self")
def _where(site: Site, condition: Any, if_true: Any, if_false: Any) -> Any:
    return np.where(condition, site.loose(if_true), site.loose(if_false))


@TABLE.add("_to_copy")
def _convert(site: Site, x: Any, dtype: Any = None, **placement: Any) -> Any:
    """A conversion that the model asks for rounds. One that a decomposition makes need not."""
    if not is_float(site.dtype):
        return x.astype(x.dtype).astype(site.dtype)
    return x.astype(site.dtype) if site.is_written and x.dtype != site.dtype else x


TABLE[torch.ops.prims.convert_element_type.default] = _convert
