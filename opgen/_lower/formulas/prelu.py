"""PReLU, forward and backward."""

from ..arithmetic import Arithmetic
from ..reducers import Plain
from ..values import Value, select


def _load(arithmetic: Arithmetic, *names: str) -> list[Value]:
    return [arithmetic.element(name).to(arithmetic.computing_type_of("x", "w")) for name in names]


def forward(arithmetic: Arithmetic) -> None:
    x, w = _load(arithmetic, "x", "w")
    arithmetic.store("y", select(x > 0, x, w * x))


def backward(arithmetic: Arithmetic) -> None:
    x, w, dy = _load(arithmetic, "x", "w", "dy")
    arithmetic.store("dx", select(x > 0, dy, w * dy))
    arithmetic.store("dw", *arithmetic.reduce(Plain(), select(x > 0, 0, x * dy)))
