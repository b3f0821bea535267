"""Soft margin loss, forward and backward."""

import math

from ..program import Program
from ..reducers import Plain
from ..values import Value, call, select

# More than the number of elements that any array has.
_HEADROOM = 2.0**64


def _loss(program: Program) -> Value:
    return call("softplus", -(program.load("x") * program.load("target")))


def each(program: Program) -> None:
    program.store("loss", _loss(program))


def total(program: Program) -> None:
    """A mean may be finite where the sum overflows, so a scaled sum runs beside the plain one."""
    loss, count = _loss(program), program.scalar("count")
    plain, scaled = program.reduce(Plain(), loss, call("opaque", loss * (1 / _HEADROOM)))
    program.store("loss", select(plain.eq(math.inf), call("opaque", scaled / count) * _HEADROOM, plain / count))


def backward(program: Program) -> None:
    x, target = program.load("x"), program.load("target")
    share = program.load("dy") * (1 / program.scalar("count"))
    program.store("dx", -target * call("sigmoid", -(x * target)) * share)
