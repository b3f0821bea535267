"""Top-k ranks a row by the term that this program reduces; the outputs are the schedule's affair."""

import ml_dtypes
import numpy as np

from opgen_runtime._arrays import DTYPES, is_float

from ..program import Program
from ..reducers import Plain
from ..values import Value, select


def _key(bits: Value, dtype: str) -> Value:
    """A signed integer in the element's order. Both zeros have one key, and all NaNs have the highest."""
    type, sign, stored = f"s{max(32, bits.bits)}", 2 ** (bits.bits - 1), DTYPES[dtype]
    if dtype == "bool":
        return bits.ne(0).to(type)
    if not is_float(stored):
        return (bits ^ sign if stored.kind == "u" else bits).reinterpret(f"s{bits.bits}").to(type)
    has_infinity = dtype != "f8_e4m3"
    largest = int(np.array(ml_dtypes.finfo(stored).max, stored).view(f"u{stored.itemsize}")) + has_infinity
    signed = bits.reinterpret(f"s{bits.bits}").to(type)
    magnitude = signed & sign - 1
    return select(magnitude > largest, largest + 1, select(signed < 0, -magnitude, magnitude))


def top_k(program: Program) -> None:
    key = _key(program.element("x"), *program.options)
    program.reduce(Plain("max"), key ^ program.scalar("flip").to(key.type))
