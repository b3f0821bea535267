"""min, max, argmin and argmax."""

from ..program import Program
from ..reducers import Extreme


def extreme(program: Program) -> None:
    (largest,) = program.options
    # Widening has made f16's subnormals normal.
    reducer = Extreme(largest, subnormals=program.dtype("x") != "f16")
    value, index = program.reduce(reducer, program.element("x"), program.element("at"))
    program.store("index", index)
    if "value" in program:
        program.store("value", value)
