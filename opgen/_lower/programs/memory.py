"""Moving bits."""

from ..program import Program


def copy(program: Program) -> None:
    program.store("target", program.element("source"))


def fill(program: Program) -> None:
    program.store("target", program.scalar("bits"))
