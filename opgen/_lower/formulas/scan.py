"""Scans. In this family an output sees the reduction of its row up to and including its own element."""

from ..arithmetic import Arithmetic
from ..reducers import Plain


def cumsum(arithmetic: Arithmetic) -> None:
    y = arithmetic.element("y")
    # Integers wrap, so the low bits of a wider sum are those of a narrow one.
    type = arithmetic.computing_type if y.is_float else "s64" if y.bits == 64 else "s32"
    (total,) = arithmetic.reduce(Plain(), arithmetic.element("x").to(type))
    arithmetic.store("y", total)
