"""The kernels of RMS normalisation. `RootMeanSquare` has the arithmetic."""

from types import SimpleNamespace

from opgen_runtime._ops import Root, RootMeanSquare

from ..arithmetic import Arithmetic
from ..reducers import Plain
from ..values import Value, call, constant, select, sqrt

# Products and choices are hidden, or Vulkan's drivers would multiply a root's two factors together.
_ON_VALUES = SimpleNamespace(
    multiply=lambda a, b: call("product", a, b),
    square=lambda x: call("product", x, x),
    sqrt=sqrt,
    where=lambda *operands: call("opaque", select(*operands)),
    ones_like=lambda x: constant(1, x.type),
)


def _norm(arithmetic: Arithmetic) -> RootMeanSquare:
    def means(*terms: Value) -> list[Value]:
        return [it * (1 / arithmetic.scalar("count")) for it in arithmetic.reduce(Plain(), *terms)]

    return RootMeanSquare(_ON_VALUES, means)


def _root(arithmetic: Arithmetic, x: Value) -> Root:
    return _norm(arithmetic).root(x, arithmetic.scalar("eps"), arithmetic.dtype("x"), x.type)


def _load(arithmetic: Arithmetic, like: Value, *names: str) -> list[Value]:
    """f64 weights make the computing type f64, whatever x is."""
    return [arithmetic.element(name).to(like.type) for name in names]


def forward(arithmetic: Arithmetic) -> None:
    x, w = _load(arithmetic, arithmetic.scalar("eps"), "x", "w")
    arithmetic.store("y", _norm(arithmetic).divided(x, _root(arithmetic, x)) * w)


def factors(arithmetic: Arithmetic) -> None:
    shift, inverse = _root(arithmetic, arithmetic.load("x"))
    arithmetic.store("shift", constant(1, inverse.type) if shift is None else shift)
    arithmetic.store("inverse", inverse)


def dw(arithmetic: Arithmetic) -> None:
    x, dy, *root = _load(arithmetic, arithmetic.element("inverse"), "x", "dy", "shift", "inverse")
    arithmetic.store("dw", *arithmetic.reduce(Plain(), dy * _norm(arithmetic).divided(x, Root(*root))))


def _store_dx(arithmetic: Arithmetic, x: Value, g: Value, root: Root) -> Value:
    """Gives the normalised x."""
    norm = _norm(arithmetic)
    unit = norm.divided(x, root)
    arithmetic.store("dx", norm.gradient(g, unit, root))
    return unit


def dx(arithmetic: Arithmetic) -> None:
    x, w, dy, *root = _load(arithmetic, arithmetic.element("inverse"), "x", "w", "dy", "shift", "inverse")
    _store_dx(arithmetic, x, dy * w, Root(*root))


def backward(arithmetic: Arithmetic) -> None:
    """`factors`, `dw` and `dx` in one kernel, which leaves `bands` to finish dw."""
    x, w, dy = _load(arithmetic, arithmetic.scalar("eps"), "x", "w", "dy")
    unit = _store_dx(arithmetic, x, dy * w, _root(arithmetic, x))
    arithmetic.store("dw", call("product", dy, unit))


def bands(arithmetic: Arithmetic) -> None:
    arithmetic.store("dw", *arithmetic.reduce(Plain(), arithmetic.element("bands")))
