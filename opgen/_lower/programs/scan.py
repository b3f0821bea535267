"""Scans. In this family an output sees the reduction of its row up to and including its own element."""

from ..program import Program
from ..reducers import Plain


def cumsum(program: Program) -> None:
    y = program.element("y")
    # Integers wrap, so the low bits of a wider sum are those of a narrow one.
    type = program.computing_type if y.is_float else "s64" if y.bits == 64 else "s32"
    (total,) = program.reduce(Plain(), program.element("x").to(type))
    program.store("y", total)
