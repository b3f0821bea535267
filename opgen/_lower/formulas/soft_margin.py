"""Soft margin loss, forward and backward."""

import math

from ..arithmetic import Arithmetic
from ..reducers import Plain
from ..values import Value, call, select

# More than the number of elements that any array has.
_HEADROOM = 2.0**64


def _loss(arithmetic: Arithmetic) -> Value:
    return call("softplus", -(arithmetic.load("x") * arithmetic.load("target")))


def each(arithmetic: Arithmetic) -> None:
    arithmetic.store("loss", _loss(arithmetic))


def total(arithmetic: Arithmetic) -> None:
    """A mean may be finite where the sum overflows, so a scaled sum runs beside the plain one."""
    loss, count = _loss(arithmetic), arithmetic.scalar("count")
    shrunk = call("fma", loss, 1 / _HEADROOM, 1 / _HEADROOM)  # The addend keeps it from being subnormal, and slow.
    plain, scaled = arithmetic.reduce(Plain(), loss, call("opaque", shrunk))
    arithmetic.store("loss", select(plain.eq(math.inf), call("opaque", scaled / count) * _HEADROOM, plain / count))


def backward(arithmetic: Arithmetic) -> None:
    x, target = arithmetic.load("x"), arithmetic.load("target")
    share = arithmetic.load("dy") * (1 / arithmetic.scalar("count"))
    arithmetic.store("dx", -target * call("sigmoid", -(x * target)) * share)
