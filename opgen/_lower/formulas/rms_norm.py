"""RMS normalisation, forward and backward.

The inverse of a row's root may itself be out of range, so it is kept as two factors: `shift`, a power of two
that is 1 for ordinary rows, and `inverse`. `opaque` keeps Vulkan's drivers from multiplying them together.
"""

from ..arithmetic import Arithmetic
from ..reducers import Plain
from ..values import Value, call, constant, select, sqrt

# A mean square beyond `limit` or its inverse is taken from elements divided or multiplied by `scale`.
# These (limit, scale, shift) leave room for rows of 2^48 elements.
_POWERS = {"f32": (2.0**100, 2.0**90, 2.0**48), "f64": (2.0**960, 2.0**600, 2.0**128)}


def _times(value: Value, power: Value | float) -> Value:
    return call("opaque", value * power)


def _square(x: Value) -> Value:
    return call("product", x, x)


def _factors(arithmetic: Arithmetic, x: Value) -> tuple[Value, Value]:
    """Squares may overflow or underflow, so two scaled sums run beside the plain one."""
    count, eps, one = arithmetic.scalar("count"), arithmetic.scalar("eps"), constant(1, x.type)
    if arithmetic.dtype("x") == "f16" or (x.type == "f64" and arithmetic.dtype("x") != "f64"):  # Every square fits.
        (plain,) = arithmetic.reduce(Plain(), _square(x))
        return one, 1 / sqrt(plain / count + eps)
    limit, scale, shift = _POWERS[x.type]
    shrunk, grown = _times(x, 1 / scale), _times(x, scale)
    plain, of_shrunk, of_grown = arithmetic.reduce(Plain(), *map(_square, (x, shrunk, grown)))
    rough = plain / count + eps

    def by_size(huge: Value | float, ordinary: Value, tiny: Value | float) -> Value:
        return call("opaque", select(rough > limit, huge, select(rough < 1 / limit, tiny, ordinary)))

    used = by_size(1 / scale, one, scale)
    root = sqrt(by_size(of_shrunk, plain, of_grown) / count + _times(_times(eps, used), used))
    return by_size(1 / shift, one, shift), call("opaque", by_size(shift / scale, one, scale / shift) / root)


def _unit(x: Value, shift: Value, inverse: Value) -> Value:
    return _times(_times(x, shift), inverse)


def _load(arithmetic: Arithmetic, like: Value, *names: str) -> list[Value]:
    """f64 weights make the computing type f64, whatever x is."""
    return [arithmetic.element(name).to(like.type) for name in names]


def forward(arithmetic: Arithmetic) -> None:
    x, w = _load(arithmetic, arithmetic.scalar("eps"), "x", "w")
    arithmetic.store("y", _unit(x, *_factors(arithmetic, x)) * w)


def factors(arithmetic: Arithmetic) -> None:
    shift, inverse = _factors(arithmetic, arithmetic.load("x"))
    arithmetic.store("shift", shift)
    arithmetic.store("inverse", inverse)


def dw(arithmetic: Arithmetic) -> None:
    x, dy, shift, inverse = _load(arithmetic, arithmetic.element("inverse"), "x", "dy", "shift", "inverse")
    arithmetic.store("dw", *arithmetic.reduce(Plain(), dy * _unit(x, shift, inverse)))


def _store_dx(arithmetic: Arithmetic, unit: Value, gradient: Value, shift: Value, inverse: Value) -> None:
    (total,) = arithmetic.reduce(Plain(), call("product", gradient, unit))
    arithmetic.store("dx", _times(call("fma", unit, -total / arithmetic.scalar("count"), gradient), inverse) * shift)


def dx(arithmetic: Arithmetic) -> None:
    x, w, dy, shift, inverse = _load(arithmetic, arithmetic.element("inverse"), "x", "w", "dy", "shift", "inverse")
    _store_dx(arithmetic, _unit(x, shift, inverse), dy * w, shift, inverse)


def backward(arithmetic: Arithmetic) -> None:
    """`factors`, `dw` and `dx` in one kernel, which leaves `bands` to finish dw."""
    x, w, dy = _load(arithmetic, arithmetic.scalar("eps"), "x", "w", "dy")
    unit = _unit(x, *(both := _factors(arithmetic, x)))
    arithmetic.store("dw", call("product", dy, unit))
    _store_dx(arithmetic, unit, dy * w, *both)


def bands(arithmetic: Arithmetic) -> None:
    arithmetic.store("dw", *arithmetic.reduce(Plain(), arithmetic.element("bands")))
