"""Top-k ranks a row by the term that this arithmetic reduces; the outputs are the schedule's affair."""

import ml_dtypes
import numpy as np

from opgen_runtime._arrays import DTYPES, is_float

from ..arithmetic import Arithmetic
from ..reducers import Plain
from ..values import Value, minimum, select


def _key(bits: Value, dtype: str, flip: Value) -> Value:
    """A signed integer in the element's order, reversed if `flip` is -1. Both zeros have one key, as have all NaNs."""
    type, sign, stored = f"s{max(32, bits.bits)}", 2 ** (bits.bits - 1), DTYPES[dtype]
    if dtype == "bool":
        return bits.ne(0).to(type) ^ flip
    signed = (bits ^ sign if stored.kind == "u" else bits).reinterpret(f"s{bits.bits}").to(type)
    if not is_float(stored):
        return signed ^ flip.to(type)
    has_infinity = dtype != "f8_e4m3"
    largest = int(np.array(ml_dtypes.finfo(stored).max, stored).view(f"u{stored.itemsize}")) + has_infinity
    magnitude, is_negative_number = minimum(signed & sign - 1, largest + 1), signed <= largest - sign
    return select(is_negative_number ^ flip.ne(0), -magnitude, magnitude)


def top_k(arithmetic: Arithmetic) -> None:
    dtype = arithmetic.options.dtype
    arithmetic.reduce(Plain("max"), _key(arithmetic.element("x"), dtype, arithmetic.scalar("flip")))
