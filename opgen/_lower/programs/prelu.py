"""PReLU, forward and backward."""

from ..program import Program
from ..reducers import Plain
from ..values import Value, select


def _load(program: Program, *names: str) -> list[Value]:
    return [program.element(name).to(program.computing_type_of("x", "w")) for name in names]


def forward(program: Program) -> None:
    x, w = _load(program, "x", "w")
    program.store("y", select(x > 0, x, w * x))


def backward(program: Program) -> None:
    x, w, dy = _load(program, "x", "w", "dy")
    program.store("dx", select(x > 0, dy, w * dy))
    program.store("dw", *program.reduce(Plain(), select(x > 0, 0, x * dy)))
