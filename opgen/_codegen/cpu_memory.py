"""A CPU's accesses: whole vectors, masked ones, and vectors whose lanes lie anywhere."""

from collections.abc import Sequence

from opgen_runtime._devices import Target

from .._lower import Operand, Value, bits_type, broadcast, constant, minimum, narrow, select
from .addressing import Buffer, Place
from .listing import mlir_type
from .statements import Builder


def memref(place: Place) -> Value:
    return Value("binding", (), f"memref<?x{mlir_type(bits_type(place.dtype))}>", place.buffer)


def as_index(address: Value) -> Value:
    return Value("index", (address,), "index")


def lane_numbers(width: int) -> Value:
    return Value("lane_numbers", (), "s32", width, width)


def lane_mask(width: int, active: Value) -> Value:
    return lane_numbers(width) < minimum(active, width).to("s32")


def lane_of(vector: Value, lane: Operand) -> Value:
    if not isinstance(lane, Value):
        return Value("slice", (vector,), vector.type, (lane, 1))
    if lane.lanes > 1:
        return vector
    chosen = lane_of(vector, 0)
    for number in range(1, vector.lanes):
        chosen = select(lane.eq(number), lane_of(vector, number), chosen)
    return chosen


def _vector_access(place: Place, width: int, active: Value | None) -> tuple[str, tuple[Value, ...]]:
    """The kind of access and its operands."""
    start = (memref(place), as_index(place.address(0)))
    return ("whole", start) if active is None else ("partial", (*start, lane_mask(width, active), active >= width))


def _lane_addresses(place: Place, width: int, active: Value | None) -> list[Value]:
    """A gather would branch on each lane, even with AVX-512. Here idle lanes repeat the last active one."""
    lanes = [lane if active is None or not lane else minimum(active - 1, lane) for lane in range(width)]
    return [as_index(place.address(lane)) for lane in lanes]


def read_memory(place: Place, width: int, active: Value | None, after: tuple[Value, ...] = ()) -> Value:
    """The bits. Only the first `active` lanes touch memory. `after` has marks that the read must follow."""
    type = bits_type(place.dtype)
    if place.lanes == "same":
        return Value("load", (memref(place), as_index(place.address(0)), *after), type)
    if place.lanes != "vector":
        loads = tuple(Value("load", (memref(place), it, *after), type) for it in _lane_addresses(place, width, active))
        return Value("vector", loads, type, lanes=width)
    kind, args = _vector_access(place, width, active)
    return Value(f"load_{kind}", (*args, *after), type, lanes=width)


def write_memory(
    builder: Builder, place: Place, width: int, active: Value | None, value: Value, target: Target | None
) -> None:
    bits = broadcast(narrow(value, place.dtype, target), width)
    if width == 1:
        builder.effect("store", bits, memref(place), as_index(place.address(0)))
    elif place.lanes != "vector":
        # The last active lane overwrites idle ones.
        for lane, address in reversed(list(enumerate(_lane_addresses(place, width, active)))):
            builder.effect("store", lane_of(bits, lane), memref(place), address)
    else:
        kind, args = _vector_access(place, width, active)
        builder.effect(f"store_{kind}", bits, *args)


def read_masked(place: Place, mask: Value, *after: Value) -> Value:
    """The bits of adjacent elements, and zeros where the mask is off. It stays in the loops that `after` names."""
    args = (memref(place), as_index(place.address(0)), mask, *after)
    return Value("load_masked", args, bits_type(place.dtype), lanes=mask.lanes)


def write_masked(builder: Builder, place: Place, mask: Value, value: Value, target: Target) -> None:
    bits = broadcast(narrow(value, place.dtype, target), mask.lanes)
    builder.effect("store_masked", bits, memref(place), as_index(place.address(0)), mask)


def can_permute(target: Target, width: int) -> bool:
    return (target.arch, width) in (("x86-64-v3", 8), ("x86-64-v4", 8), ("x86-64-v4", 16))


def permuted(low: Value, high: Value, order: Value) -> Value:
    """The lanes of two vectors of bits that `order` names, counted through both. x86 moves 32 bits at a time."""
    if low.bits == 64:
        halves = (permuted((low >> it).to("u32"), (high >> it).to("u32"), order).to(low.type) << it for it in (0, 32))
        return next(halves) | next(halves)
    width, first, second = order.lanes, low.to("u32"), high.to("u32")
    if width == 16:
        return Value("intrinsic", (first, order, second), "u32", "x86.avx512.vpermi2var.d.512", width).to(low.type)
    moved = (Value("intrinsic", (it, order), "u32", "x86.avx2.permd", width) for it in (first, second))
    return select(order < width, *moved).to(low.type)


def record_fault(builder: Builder, status: Buffer, fault: int, found: Value) -> None:
    """If any lane of `found` is true."""
    word = Place(status, "u32", "same", lambda lane: constant(fault, "s64"))
    builder.when(
        found if found.lanes == 1 else Value("any", (found,), "bool"),
        lambda: write_memory(builder, word, 1, None, constant(1, "u32"), None),
    )


class Stack:
    """An array on the stack. A read names a mark that it must follow."""

    def __init__(self, builder: Builder, name: str, type: str, length: int) -> None:
        self._builder, self._type = builder, type
        self._memory = Value("shared", (), f"memref<{length}x{mlir_type(type)}>", name)

    def read(self, address: Value, width: int, after: Value) -> Value:
        macro = "load_whole" if width > 1 else "load"
        return Value(macro, (self._memory, as_index(address), after), self._type, lanes=width)

    def write(self, address: Value, vector: Value) -> None:
        self._builder.effect("store_whole" if vector.lanes > 1 else "store", vector, self._memory, as_index(address))


def transposed(lines: Sequence[Value]) -> Sequence[Value]:
    """Of a square. Each round interleaves the first half of the lines with the second."""
    count, half = len(lines), len(lines) // 2
    orders = [tuple(start + lane // 2 + lane % 2 * count for lane in range(count)) for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:])
        lines = [Value("mixed", pair, pair[0].type, order, count) for pair in pairs for order in orders]
    return lines


def lane_sums(vectors: Sequence[Value]) -> Sequence[Value]:
    """The sum of each one's lanes, side by side in as few vectors as hold them. Their number is a power of two."""
    width, run = vectors[0].lanes, 1
    while len(vectors) > 1 and run < width:
        # Runs of lanes come from the two vectors in turn, and each is added to its neighbour.
        first = [lane // (2 * run) * 2 * run + lane % run + lane // run % 2 * width for lane in range(width)]
        orders, pairs = (tuple(first), tuple(it + run for it in first)), zip(vectors[::2], vectors[1::2])
        mixed = ([Value("mixed", pair, pair[0].type, order, width) for order in orders] for pair in pairs)
        vectors, run = [low + high for low, high in mixed], 2 * run
    while (half := vectors[0].lanes // 2) >= run:
        low, high = (Value("slice", (vectors[0],), vectors[0].type, (start, half), half) for start in (0, half))
        vectors = [low + high]
    return vectors
