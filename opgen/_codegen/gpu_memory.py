"""A GPU thread's accesses: up to 16 aligned bytes at once, to global or to workgroup memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES
from opgen_runtime._devices import Target
from opgen_runtime._faults import MESSAGE_BYTES, TRAP_WORD
from opgen_runtime._schedule import ACCESS_BYTES

from .._lower import Value, bit_width, bits_type, constant, narrow, narrow_word, pack, unpack
from .addressing import Buffer, Place
from .listing import mlir_type
from .statements import Builder


class _Cut(NamedTuple):
    """How adjacent elements are moved: as `pieces` accesses of `words` words of `per_word` elements."""

    pieces: int
    words: int
    per_word: int
    word_type: str

    @classmethod
    def of(cls, dtype: str, width: int) -> "_Cut":
        size = DTYPES[dtype].itemsize
        piece = math.gcd(ACCESS_BYTES, width * size)
        word = min(piece, max(4, size))
        return cls(width * size // piece, piece // word, word // size, f"u{word * 8}")

    @property
    def is_hintable(self) -> bool:
        return (self.pieces, self.words) == (1, 4)


def further(address: Value, distance: int) -> Value:
    """Of an address that is itself in range. The distance then costs nothing, as part of the access's instruction."""
    return Value("add", (address, constant(distance, address.type)), address.type, "further")


def as_index(address: Value) -> Value:
    if (address.op, address.attr) == ("add", "further"):
        return Value("index_further", (as_index(address.args[0]),), "index", address.args[1].attr)
    return Value("index", (address,), "index")


def _global(buffer: Buffer, type: str, lanes: int = 1) -> Value:
    # A memref of vectors, since a vector store into scalars gives SPIR-V that crashes NVIDIA's driver.
    return Value("binding", (), f"memref<?x{mlir_type(type, lanes)}, #hal.descriptor_type<storage_buffer>>", buffer)


def load_at(memory: Value, address: Value, type: str, lanes: int = 1, after: tuple[Value, ...] = ()) -> Value:
    return Value("load", (memory, as_index(address), *after), type, _alignment(type, lanes), lanes)


def store_at(builder: Builder, value: Value, memory: Value, address: Value) -> None:
    builder.effect("store", value, memory, as_index(address), attr=_alignment(value.type, value.lanes))


def _alignment(type: str, lanes: int) -> int | None:
    return 8 if DTYPES[type].itemsize == 8 and lanes == 1 else None


def byte_address(place: Place) -> Value:
    start = Value("pointer", (_global(place.buffer, "u32", 4),), "u64")
    return start + place.address(0).to("u64") * DTYPES[place.dtype].itemsize


def _read_words(place: Place, width: int, cut: _Cut, hint: str) -> list[Value]:
    if hint and cut.is_hintable:
        loaded = Value("hinted_load", (byte_address(place),), "!llvm.struct<(i32, i32, i32, i32)>", hint)
        return [Value("field", (loaded,), "u32", number) for number in range(4)]
    memory, first = _global(place.buffer, cut.word_type, cut.words), place.address(0) // (width // cut.pieces)
    pieces = [load_at(memory, first + piece, cut.word_type, cut.words) for piece in range(cut.pieces)]
    if cut.words == 1:
        return pieces
    return [Value("slice", (it,), cut.word_type, (number, 1)) for it in pieces for number in range(cut.words)]


def read_global(place: Place, width: int, hint: str = "") -> Value:
    """`hint` is a PTX cache operator."""
    type = bits_type(place.dtype)
    if place.lanes != "vector":
        lanes = range(1 if place.lanes == "same" else width)
        return pack([load_at(_global(place.buffer, type), place.address(lane), type) for lane in lanes])
    cut = _Cut.of(place.dtype, width)
    words, shifts = _read_words(place, width, cut, hint), [part * bit_width(type) for part in range(cut.per_word)]
    return pack([(word >> shift if shift else word).to(type) for word in words for shift in shifts])


def prefetch_global(builder: Builder, place: Place) -> None:
    """Into the L2 cache, on CUDA."""
    builder.effect("prefetch", byte_address(place))


def write_global(builder: Builder, place: Place, width: int, value: Value, target: Target, hint: str = "") -> None:
    values = unpack(value) * (width // value.lanes)
    if place.lanes != "vector":
        memory = _global(place.buffer, bits_type(place.dtype))
        for lane, element in enumerate(values):
            store_at(builder, narrow(element, place.dtype, target), memory, place.address(lane))
        return
    cut = _Cut.of(place.dtype, width)
    groups = [values[start : start + cut.per_word] for start in range(0, width, cut.per_word)]
    words = [narrow_word(group, place.dtype, target) for group in groups]
    if hint and cut.is_hintable:
        builder.effect("hinted_store", byte_address(place), *words, attr=hint)
        return
    memory, first = _global(place.buffer, cut.word_type, cut.words), place.address(0) // (width // cut.pieces)
    for piece in range(cut.pieces):
        part = tuple(words[piece * cut.words : (piece + 1) * cut.words])
        stored = part[0] if cut.words == 1 else Value("vector", part, cut.word_type, lanes=cut.words)
        store_at(builder, stored, memory, first + piece)


def add_to_global(builder: Builder, place: Place, values: Sequence[Value], target: Target, has_vectors: bool) -> None:
    """Atomically: one element, or 16 bytes. A CUDA chip that `has_vectors` can add narrow floats too."""
    dtype, cut = place.dtype, _Cut.of(place.dtype, len(values))
    if len(values) > 1:
        words = [
            narrow_word(tuple(values[at : at + cut.per_word]), dtype, target)
            for at in range(0, len(values), cut.per_word)
        ]
        builder.effect("cuda_accumulate", byte_address(place), *words, attr=dtype)
        return
    bits = narrow(values[0], dtype, target)
    if target.kind == "vulkan":
        builder.effect("vulkan_accumulate", _global(place.buffer, bits.type), as_index(place.address(0)), bits)
    elif target.kind == "cuda" and (has_vectors or DTYPES[dtype].itemsize > 2):
        builder.effect("cuda_accumulate", byte_address(place), bits, attr=dtype)
    else:
        builder.effect("llvm_accumulate", byte_address(place), bits, attr=(dtype, target.kind))


def record_fault(builder: Builder, status: Buffer, fault: int, target: Target) -> None:
    """As `opgen_runtime._faults` describes. The status may lie on the host, so nothing of it is read earlier."""
    memory = _global(status, "u32")
    if target.kind != "vulkan":
        requests = load_at(memory, constant(TRAP_WORD, "u32"), "u32", after=(builder.mark(),))
        message = Value("pointer", (memory,), "u64") + fault * MESSAGE_BYTES
        builder.when((requests & 1 << fault).ne(0), lambda: builder.effect(f"{target.kind}_assertion", message))
    store_at(builder, constant(1, "u32"), memory, constant(fault, "u32"))


class Shared:
    """An array in workgroup memory. A read names the barrier that it must follow."""

    def __init__(self, builder: Builder, name: str, type: str, length: int) -> None:
        self._builder, self.type = builder, type
        self._memory = Value("shared", (), f"memref<{length}x{mlir_type(type)}, #gpu.address_space<workgroup>>", name)

    def read(self, addresses: Sequence[Value], after: Value) -> Value:
        return pack([load_at(self._memory, address, self.type, after=(after,)) for address in addresses])

    def byte_address(self, address: Value) -> Value:
        return Value("pointer", (self._memory,), "u64").to("u32") + address * DTYPES[self.type].itemsize

    def read_from(self, rank: Value, addresses: Sequence[Value], after: Value) -> Value:
        """From the array of the cluster's workgroup of that rank."""
        loads = [Value("cluster_load", (self.byte_address(it), rank, after), bits_type(self.type)) for it in addresses]
        return pack(loads).reinterpret(self.type)

    def read_sent(self, addresses: Sequence[Value], after: Value) -> Value:
        """What other workgroups have written, which the compiler cannot know of."""
        return pack([Value("shared_load", (self.byte_address(it), after), self.type) for it in addresses])

    def write(self, addresses: Sequence[Value], value: Value) -> None:
        for address, element in zip(addresses, unpack(value), strict=True):
            store_at(self._builder, element, self._memory, address)
