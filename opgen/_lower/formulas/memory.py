"""Moving bits."""

from ..arithmetic import Arithmetic


def copy(arithmetic: Arithmetic) -> None:
    arithmetic.store("target", arithmetic.element("source"))


def fill(arithmetic: Arithmetic) -> None:
    arithmetic.store("target", arithmetic.scalar("bits"))
