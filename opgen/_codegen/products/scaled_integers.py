"""Weights that are small integers, less an offset, times a scale of 16 bits. CUDA works out two of them at once.

The difference is exact in 16 bits and the product in f32, so the weight is rounded once and has the same bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen_runtime._devices import Target

from ..._lower import Value, constant, leaves, maximum, narrow_word, ptx
from .unpacking import byte_places, is_whole_within, permuted

_LARGEST = 127
# The float whose last place is 1, and its bits. An integer up to the largest can stand in its lowest byte.
_SHIFTERS = {"bf16": (128, 0x4300), "f16": (1024, 0x6400)}
_ONES = {"bf16": 0x3F803F80, "f16": 0x3C003C00}
_NEGATIVE_ZEROS = 0x80008000


def _bare(value: Value) -> Value:
    return _bare(value.args[0]) if (value.op, value.attr) == ("call", "opaque") else value


def _is_fixed(value: Value) -> bool:
    return all(it.op in ("parameter", "constant") for it in leaves([value]))


def _highest(integer: Value) -> Value | None:
    """A bound on the bits of every element, as a run-time number, if a mask or a shift gives one."""
    if integer.op == "constant" and 0 <= integer.attr <= _LARGEST:
        return constant(integer.attr, "u32")
    if integer.op == "and" and integer.bits <= 32 and (mask := next(filter(_is_fixed, integer.args), None)) is not None:
        return mask.reinterpret(f"u{mask.bits}").to("u32")
    if (integer.op, integer.type) == ("shr", "u8") and _is_fixed(integer.args[1]):
        return constant(255, "u32") >> integer.args[1].to("u32")
    if integer.op == "select":
        first, second = map(_highest, integer.args[1:])
        return None if first is None or second is None else maximum(first, second)
    return None


class ScaledIntegers(NamedTuple):
    integer: Value
    offset: Value
    scale: Value
    # Whether the run-time masks and the offset are such that `pairs` is right.
    are_small: Value

    @classmethod
    def of(cls, weight: Value, is_narrow: Callable[[Value], bool]) -> "ScaledIntegers | None":
        """`is_narrow` says whether a value is an element of the weights' own type."""
        if (weight.op, weight.attr) != ("call", "product"):
            return None
        for number, scale in (map(_bare, it) for it in (weight.args, weight.args[::-1])):
            offset = constant(0, "f32")
            if number.op == "sub" and number.args[1].op == "parameter":
                number, offset = _bare(number.args[0]), number.args[1]
            is_converted = (number.op, number.type) == ("convert", "f32") and not number.args[0].is_float
            if is_converted and is_narrow(scale) and (highest := _highest(number.args[0])) is not None:
                return cls(number.args[0], offset, scale, (highest <= _LARGEST) & is_whole_within(offset, _LARGEST))
        return None

    def pairs(self, integers: Sequence[Value], scales: Sequence[Value], dtype: str, target: Target) -> list[Value]:
        """The weights' words."""

        def fma(*args: Value) -> Value:
            return ptx(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", "=r,r,r,r", "u32", *args)

        (shifter, bits), places, words = _SHIFTERS[dtype], byte_places(integers), []
        one, nothing = constant(_ONES[dtype], "u32"), constant(_NEGATIVE_ZEROS, "u32")
        lowering = narrow_word((-(self.offset + shifter),) * 2, dtype, target)
        for (low, first), (high, second), own in zip(places[::2], places[1::2], zip(scales[::2], scales[1::2])):
            # A selector from 8 on spreads a byte's sign, which is 0.
            shifted = permuted(low, high, first | 8 + first << 4 | 4 + second << 8 | 12 + second << 12) + bits * 0x10001
            words.append(fma(fma(shifted, one, lowering), narrow_word(own, dtype, target), nothing))
        return words
