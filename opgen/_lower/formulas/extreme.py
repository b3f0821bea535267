"""min, max, argmin and argmax."""

from ..arithmetic import Arithmetic
from ..reducers import Extreme


def extreme(arithmetic: Arithmetic) -> None:
    # Widening has made f16's subnormals normal.
    reducer = Extreme(arithmetic.options.largest, subnormals=arithmetic.dtype("x") != "f16")
    value, index = arithmetic.reduce(reducer, arithmetic.element("x"), arithmetic.element("at"))
    arithmetic.store("index", index)
    if "value" in arithmetic:
        arithmetic.store("value", value)
