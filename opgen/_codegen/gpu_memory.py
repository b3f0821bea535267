"""A GPU thread's accesses: up to 16 aligned bytes at once, to global or to workgroup memory."""

from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._dtypes import DTYPES
from opgen_runtime._planning.rules import ACCESS_BYTES
from opgen_runtime._targets import Target

from .elements import bits_type, narrow, narrow_word
from .listing import mlir_type
from .nest import Buffer, Place
from .statements import Builder
from .values import Value, pack, unpack


class _Cut(NamedTuple):
    """How adjacent elements are moved: as `pieces` accesses of `words` words of `per_word` elements."""

    pieces: int
    words: int
    per_word: int
    word_type: str

    @classmethod
    def of(cls, dtype: str, width: int) -> "_Cut":
        size = DTYPES[dtype].itemsize
        piece = min(ACCESS_BYTES, width * size)
        word = min(piece, max(4, size))
        return cls(width * size // piece, piece // word, word // size, f"u{word * 8}")


def _index(address: Value) -> Value:
    return Value("index", (address,), "index")


def _global(buffer: Buffer, type: str, lanes: int = 1) -> Value:
    # A memref of vectors, since a vector store into scalars gives SPIR-V that crashes NVIDIA's driver.
    return Value("binding", (), f"memref<?x{mlir_type(type, lanes)}, #hal.descriptor_type<storage_buffer>>", buffer)


def read_global(place: Place, width: int) -> Value:
    type = bits_type(place.dtype)
    if place.lanes != "vector":
        lanes = range(1 if place.lanes == "same" else width)
        return pack([Value("load", (_global(place.buffer, type), _index(place.address(it))), type) for it in lanes])
    cut, elements = _Cut.of(place.dtype, width), []
    memory, first = _global(place.buffer, cut.word_type, cut.words), place.address(0) // (width // cut.pieces)
    for piece in range(cut.pieces):
        loaded = Value("load", (memory, _index(first + piece)), cut.word_type, lanes=cut.words)
        for number in range(cut.words):
            word = loaded if cut.words == 1 else Value("slice", (loaded,), cut.word_type, (number, 1))
            elements += [
                (word >> part * word.bits // cut.per_word if part else word).to(type) for part in range(cut.per_word)
            ]
    return pack(elements)


def write_global(builder: Builder, place: Place, width: int, value: Value, target: Target) -> None:
    values = unpack(value) * (width // value.lanes)
    if place.lanes != "vector":
        memory = _global(place.buffer, bits_type(place.dtype))
        for lane, element in enumerate(values):
            builder.effect("store", narrow(element, place.dtype, target), memory, _index(place.address(lane)))
        return
    cut = _Cut.of(place.dtype, width)
    groups = [values[start : start + cut.per_word] for start in range(0, width, cut.per_word)]
    words = [narrow_word(group, place.dtype, target) for group in groups]
    memory, first = _global(place.buffer, cut.word_type, cut.words), place.address(0) // (width // cut.pieces)
    for piece in range(cut.pieces):
        part = tuple(words[piece * cut.words : (piece + 1) * cut.words])
        stored = part[0] if cut.words == 1 else Value("vector", part, cut.word_type, lanes=cut.words)
        builder.effect("store", stored, memory, _index(first + piece))


class Shared:
    """An array in workgroup memory. A read names the barrier that it must follow."""

    def __init__(self, builder: Builder, name: str, type: str, length: int) -> None:
        self._builder, self.type = builder, type
        self._memory = Value("shared", (), f"memref<{length}x{mlir_type(type)}, #gpu.address_space<workgroup>>", name)

    def read(self, addresses: Sequence[Value], after: Value) -> Value:
        return pack([Value("load", (self._memory, _index(address), after), self.type) for address in addresses])

    def write(self, addresses: Sequence[Value], value: Value) -> None:
        for address, element in zip(addresses, unpack(value), strict=True):
            self._builder.effect("store", element, self._memory, _index(address))
