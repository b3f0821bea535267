"""Arithmetic on the bytes of packed weights, restated on the words in which they were loaded.

Masks, shifts and offsets are run-time numbers, so no compiler can do this.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._devices import Target

from ..._lower import Value, constant, minimum, postorder, ptx, select

_BYTES = ("u8", "s8")
# The last place of this float is 1.
_SHIFTER, _SHIFTER_BITS = 2**23, 0x4B000000


class _Field(NamedTuple):
    """The byte in this `place` of a word, shifted right and masked."""

    word: Value
    place: int
    shift: Value
    mask: Value

    def of_all_bytes(self) -> Value:
        """The four get equal expressions, which are emitted once."""
        return self.word >> self.shift.to("u32") & self.mask.to("u32") * 0x01010101


def _whole(word: Value, place: int) -> _Field:
    return _Field(word, place, constant(0, "u8"), constant(255, "u8"))


def _chosen(byte: Value, first: _Field | None, second: _Field | None) -> _Field | None:
    condition, _, otherwise = byte.args
    if first and (otherwise.op, otherwise.attr) == ("constant", 0):
        return first._replace(mask=select(condition, first.mask, 0))
    if not (first and second and first[:2] == second[:2]):
        return None
    return _Field(*first[:2], select(condition, first.shift, second.shift), select(condition, first.mask, second.mask))


def _field(byte: Value, known: dict[Value, _Field | None]) -> _Field | None:
    fields = [known.get(it) for it in byte.args]
    if byte.op == "convert" and (word := byte.args[0]).type == "u32":
        is_shifted = word.op == "shr" and word.args[1].op == "constant" and word.args[1].attr in (8, 16, 24)
        return _whole(word.args[0], word.args[1].attr // 8) if is_shifted else _whole(word, 0)
    if byte.op == "select":
        return _chosen(byte, *fields[1:])
    if not fields or not (first := fields[0]):
        return None
    if byte.op == "and":
        return first._replace(mask=first.mask & byte.args[1].reinterpret("u8"))
    if (byte.op, byte.type) == ("shr", "u8"):
        return first._replace(shift=minimum(first.shift + byte.args[1], 7), mask=first.mask >> byte.args[1])
    return first if byte.op in ("convert", "bitcast") else None


def _word_and_place(integer: Value, field: _Field | None) -> tuple[Value, int]:
    return (field.of_all_bytes(), field.place) if field else (integer.to("u32"), 0)


def byte_places(integers: Sequence[Value]) -> list[tuple[Value, int]]:
    """For each, a word and the place in it that has its lowest byte."""
    fields: dict[Value, _Field | None] = {}
    for it in postorder(integers, fields.__contains__):
        fields[it] = _field(it, fields) if it.type in _BYTES else None
    return [_word_and_place(it, fields[it]) for it in integers]


def permuted(first: Value, second: Value, selectors: int) -> Value:
    """Four of the words' eight bytes, on CUDA."""
    return ptx(f"prmt.b32 $0, $1, $2, {selectors};", "=r,r,r", "u32", first, second)


def _as_float(byte: Value, field: _Field | None, target: Target) -> Value:
    """NVIDIA's chips subtract twice as fast as they convert, so there the byte becomes a float's last places."""
    word, place = _word_and_place(byte, field)
    if target.kind != "cuda":
        return (word >> 8 * place).to(byte.type).to("f32")
    bits = permuted(word ^ 0x80808080 if byte.is_signed else word, constant(_SHIFTER_BITS, "u32"), 0x7650 + place)
    return bits.reinterpret("f32") - (_SHIFTER + 128 * byte.is_signed)


def _is_converted_byte(value: Value) -> bool:
    return (value.op, value.type) == ("convert", "f32") and value.args[0].type in _BYTES


def _offset_byte(value: Value) -> Value | None:
    """If the value is a byte as a float less a run-time number, that float."""
    if value.op != "sub" or value.args[1].op != "parameter":
        return None
    first = value.args[0].args[0] if value.args[0].attr == "opaque" else value.args[0]
    return first if _is_converted_byte(first) else None


def is_whole_within(number: Value, most: int) -> Value:
    return (number + _SHIFTER - _SHIFTER).eq(number) & (number >= 0) & (number <= most)


def has_whole_offsets(value: Value) -> Value:
    """Whether each number that is subtracted from a byte is small and whole."""
    seen: dict[Value, None] = {}
    for it in postorder([value], seen.__contains__):
        seen[it] = None
    offsets = (it.args[1] for it in seen if _offset_byte(it) is not None)
    return functools.reduce(operator.and_, (is_whole_within(it, 256) for it in offsets), constant(1, "bool"))


def by_words(values: Sequence[Value], target: Target, whole_offsets: bool = False) -> list[Value]:
    """The same values, to the bit. With `whole_offsets`, one subtraction removes both the shifter and the offset."""
    new, fields = dict[Value, Value](), dict[Value, _Field | None]()
    for it in postorder(values, new.__contains__):
        args = tuple(new[arg] for arg in it.args)
        if _is_converted_byte(it):
            new[it] = _as_float(args[0], fields[args[0]], target)
        elif whole_offsets and target.kind == "cuda" and (converted := _offset_byte(it)) is not None:
            shifted, shifter = new[converted].args
            new[it] = shifted - (shifter + args[1])
        else:
            new[it] = it if args == it.args else Value(it.op, args, it.type, it.attr, it.lanes)
            if it.type in _BYTES:
                fields[new[it]] = _field(new[it], fields)
    return [new[it] for it in values]
