"""From a formula to its arithmetic for one element."""

from .arithmetic import Arithmetic, Assertion, Factor, Pass, leaves
from .elements import bits_type, converted_without_f16c, float8_chip, narrow, narrow_word, ptx, value_type, widen
from .maths import expand
from .maths.basics import obeys_no_contraction
from .maths.strict import after
from .reducers import Kind, Masks, Over, Reducer, State, accumulated, combine, identity
from .values import (
    Operand,
    Value,
    bit_width,
    broadcast,
    call,
    constant,
    elementwise,
    maximum,
    minimum,
    pack,
    parameter,
    postorder,
    select,
    substitute,
    typed,
    unpack,
)

__all__ = [
    "Arithmetic",
    "Assertion",
    "Factor",
    "Kind",
    "Masks",
    "Operand",
    "Over",
    "Pass",
    "Reducer",
    "State",
    "Value",
    "accumulated",
    "after",
    "bit_width",
    "bits_type",
    "broadcast",
    "call",
    "combine",
    "constant",
    "converted_without_f16c",
    "elementwise",
    "expand",
    "float8_chip",
    "identity",
    "leaves",
    "maximum",
    "minimum",
    "narrow",
    "narrow_word",
    "obeys_no_contraction",
    "pack",
    "parameter",
    "postorder",
    "ptx",
    "select",
    "substitute",
    "typed",
    "unpack",
    "value_type",
    "widen",
]
