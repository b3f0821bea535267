"""RMS normalisation, forward and backward.

The inverse of a row's root may itself be out of range, so it is kept as two factors: `shift`, a power of two
that is 1 for ordinary rows, and `inverse`. `opaque` keeps Vulkan's drivers from multiplying them together.
"""

from ..program import Program
from ..reducers import Plain
from ..values import Value, call, constant, select, sqrt

# A mean square beyond `limit` or its inverse is taken from elements divided or multiplied by `scale`.
# These (limit, scale, shift) leave room for rows of 2^48 elements.
_POWERS = {"f32": (2.0**100, 2.0**90, 2.0**48), "f64": (2.0**960, 2.0**600, 2.0**128)}


def _times(value: Value, power: Value | float) -> Value:
    return call("opaque", value * power)


def _square(x: Value) -> Value:
    return call("product", x, x)


def _factors(program: Program, x: Value) -> tuple[Value, Value]:
    """Squares may overflow or underflow, so two scaled sums run beside the plain one."""
    count, eps, one = program.scalar("count"), program.scalar("eps"), constant(1, x.type)
    if program.dtype("x") == "f16" or (x.type == "f64" and program.dtype("x") != "f64"):  # Every square fits.
        (plain,) = program.reduce(Plain(), _square(x))
        return one, 1 / sqrt(plain / count + eps)
    limit, scale, shift = _POWERS[x.type]
    shrunk, grown = _times(x, 1 / scale), _times(x, scale)
    plain, of_shrunk, of_grown = program.reduce(Plain(), *map(_square, (x, shrunk, grown)))
    rough = plain / count + eps

    def by_size(huge: Value | float, ordinary: Value, tiny: Value | float) -> Value:
        return call("opaque", select(rough > limit, huge, select(rough < 1 / limit, tiny, ordinary)))

    used = by_size(1 / scale, one, scale)
    root = sqrt(by_size(of_shrunk, plain, of_grown) / count + _times(_times(eps, used), used))
    return by_size(1 / shift, one, shift), call("opaque", by_size(shift / scale, one, scale / shift) / root)


def _unit(x: Value, shift: Value, inverse: Value) -> Value:
    return _times(_times(x, shift), inverse)


def _load(program: Program, like: Value, *names: str) -> list[Value]:
    """f64 weights make the computing type f64, whatever x is."""
    return [program.element(name).to(like.type) for name in names]


def forward(program: Program) -> None:
    x, w = _load(program, program.scalar("eps"), "x", "w")
    program.store("y", _unit(x, *_factors(program, x)) * w)


def factors(program: Program) -> None:
    shift, inverse = _factors(program, program.load("x"))
    program.store("shift", shift)
    program.store("inverse", inverse)


def dw(program: Program) -> None:
    x, dy, shift, inverse = _load(program, program.element("inverse"), "x", "dy", "shift", "inverse")
    program.store("dw", *program.reduce(Plain(), dy * _unit(x, shift, inverse)))


def _store_dx(program: Program, unit: Value, gradient: Value, shift: Value, inverse: Value) -> None:
    (total,) = program.reduce(Plain(), call("product", gradient, unit))
    program.store("dx", _times(call("fma", unit, -total / program.scalar("count"), gradient), inverse) * shift)


def dx(program: Program) -> None:
    x, w, dy, shift, inverse = _load(program, program.element("inverse"), "x", "w", "dy", "shift", "inverse")
    _store_dx(program, _unit(x, shift, inverse), dy * w, shift, inverse)


def backward(program: Program) -> None:
    """`factors`, `dw` and `dx` in one kernel, which leaves `bands` to finish dw."""
    x, w, dy = _load(program, program.scalar("eps"), "x", "w", "dy")
    unit = _unit(x, *(both := _factors(program, x)))
    program.store("dw", call("product", dy, unit))
    _store_dx(program, unit, dy * w, *both)


def bands(program: Program) -> None:
    program.store("dw", *program.reduce(Plain(), program.element("bands")))
