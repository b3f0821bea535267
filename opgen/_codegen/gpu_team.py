"""The threads that share a row on a GPU, and how they combine what each has found."""

from collections.abc import Callable

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Schedule

from .._lower import Kind, Operand, Value, combine, constant, elementwise, identity, maximum, minimum, select
from .gpu_mailbox import Mailbox
from .gpu_memory import Shared
from .statements import Builder, Values

# Between the lanes' parts of an exchange, so that neighbouring threads read different banks.
_PADDING = 8
# Reading all their parts is quicker than shuffling one each.
_FEW_SUBGROUPS = 8
# Half of the least workgroup memory that a GPU has.
_JOINT_BYTES = 16 * 1024


def shuffle(value: Value, distance: Value, subgroup: int) -> Value:
    """The value of the thread whose number differs by `distance` in its bits."""
    if value.bits == 32:
        return elementwise("shuffle", (value, distance), value.type, subgroup)
    bits = value.reinterpret("u64")
    low, high = (shuffle(half.to("u32"), distance, subgroup).to("u64") for half in (bits, bits >> 32))
    return (low | high << 32).reinterpret(value.type)


class Team:
    """2^`bits` threads of a workgroup, and as many in each other workgroup of its cluster.

    Every member gets the same total, to the bit. An `unrolled` team combines along a row without loops.
    """

    def __init__(
        self, builder: Builder, schedule: Schedule, target: Target, thread: Value, bits: Value, unrolled: bool
    ) -> None:
        self._builder, self._schedule, self._target = builder, schedule, target
        self._thread, self._bits, self._unrolled = thread, bits, unrolled
        self._thread_bits, self._subgroup_bits = schedule.threads.bit_length() - 1, target.lanes.bit_length() - 1
        self._tile_bits = self._thread_bits - bits
        self.exchanges = 0
        shares_rows = schedule.cluster > 1 and not schedule.column
        self._mailbox = Mailbox(builder, thread, schedule.cluster) if shares_rows else None

    def has_room_for(self, fields: Values) -> bool:
        """Whether they fit in one exchange. Across columns, every thread needs a place for each of their lanes."""
        schedule = self._schedule
        size = schedule.threads * sum(it.lanes * it.bits // 8 for it in fields)
        return not schedule.column or (size <= _JOINT_BYTES and schedule.cluster == 1 and not self._unrolled)

    def total(self, kind: Kind, value: Value) -> Value:
        schedule = self._schedule
        if schedule.solo:
            return value
        self.exchanges += 1
        if schedule.column:
            value = self.butterfly(kind, value, self._tile_bits, constant(self._subgroup_bits, "u32"))
            spans = None if schedule.cluster > 1 else self._bits > 0
            return self._builder.when(spans, lambda: [self._across_subgroups_of_column(kind, value)], [value])[0]
        value = self._butterfly_of_row(kind, value, self._bits, self._subgroup_bits)
        if schedule.mode == "staged":
            return value
        spans = self._bits > self._subgroup_bits
        (total,) = self._builder.when(spans, lambda: [self._across_subgroups_of_row(kind, value)], [value])
        return self._across_cluster_of_row(kind, total) if schedule.cluster > 1 else total

    def butterfly(self, kind: Kind, value: Value, low_bit: Operand, high_bit: Value) -> Value:
        def exchange(bit: Value, carried: Values) -> Values:
            return [combine(kind, [carried[0], shuffle(carried[0], 1 << bit, self._target.lanes)])]

        return self._builder.loop(low_bit, high_bit, 1, exchange, [value])[0]

    def _butterfly_of_row(self, kind: Kind, value: Value, bits: Value, most: int) -> Value:
        """Without a loop, the steps that a small team does not need cost less than the loop's turns."""
        if not self._unrolled:
            return self.butterfly(kind, value, 0, minimum(bits, most))
        for bit in range(most):
            theirs = shuffle(value, constant(1 << bit, "u32"), self._target.lanes)
            value = select(bits > bit, combine(kind, [value, theirs]), value)
        return value

    def _across_subgroups_of_row(self, kind: Kind, value: Value) -> Value:
        count, bits = self._schedule.threads // self._target.lanes, self._bits - self._subgroup_bits
        shared = Shared(self._builder, f"team{self.exchanges}", value.type, count * value.lanes)

        def of_each_field(subgroup: Value) -> list[Value]:
            return [subgroup + field * count if field else subgroup for field in range(value.lanes)]

        places = of_each_field(self._thread >> self._subgroup_bits)
        self._builder.when((self._thread & self._target.lanes - 1).eq(0), lambda: shared.write(places, value))
        written = self._builder.barrier()

        def by_shuffles(ready: Value) -> Value:
            mine = (self._thread >> self._bits << bits) + (self._thread & (1 << bits) - 1)
            partial = shared.read(of_each_field(mine), ready)
            return self._butterfly_of_row(kind, partial, bits, self._thread_bits - self._subgroup_bits)

        if not self._unrolled or count > _FEW_SUBGROUPS:
            return by_shuffles(written)
        total = combine(kind, [shared.read(of_each_field(constant(it, "u32")), written) for it in range(count)])
        is_part = self._bits < self._thread_bits
        return self._builder.when(is_part, lambda: [by_shuffles(self._builder.mark())], [total])[0]

    def _across_cluster_of_row(self, kind: Kind, value: Value) -> Value:
        """The team is a whole workgroup, and sends its total to each other one."""
        assert self._mailbox is not None
        total = self._mailbox.exchange(value)
        for bit in range(self._schedule.cluster.bit_length() - 1):
            total = combine(kind, [total, shuffle(total, constant(1 << bit, "u32"), self._target.lanes)])
        return total

    def _across_subgroups_of_column(self, kind: Kind, value: Value) -> Value:
        """One thread adds up each column of the tile, and leaves the total where the first subgroup's part was."""
        builder, threads, type = self._builder, self._schedule.threads, f"u{value.bits}"
        pitch, tile = threads + _PADDING, 1 << self._tile_bits
        shared = Shared(builder, "team", type, pitch * value.lanes)
        if self.exchanges > 1:
            builder.barrier()
        shared.write([self._thread + lane * pitch for lane in range(value.lanes)], value.reinterpret(type))
        written, stride = builder.barrier(), 1 << maximum(self._tile_bits, self._subgroup_bits)

        def place(column: Value) -> Value:
            return (column >> self._tile_bits) * pitch + (column & tile - 1)

        def total_of(column: Value) -> Value:
            def gather(source: Value, carried: Values) -> Values:
                theirs = shared.read([place(column) + source], written).reinterpret(value.type)
                return [combine(kind, [carried[0], theirs])]

            return builder.loop(0, constant(threads, "u32"), stride, gather, [identity(kind, value.type)])[0]

        def for_each_column(store: Shared, address: Callable[[Value], Value], total: Callable[[Value], Value]) -> None:
            def body(column: Value, _: Values) -> None:
                store.write([address(column)], total(column).reinterpret(type))

            builder.loop(self._thread, tile * value.lanes, threads, body)

        if (cluster := self._schedule.cluster) == 1:
            for_each_column(shared, place, total_of)
        else:
            own = Shared(builder, f"cluster{self.exchanges}", type, threads)
            for_each_column(own, lambda column: column, total_of)
            ready = builder.barrier("cluster_barrier")

            def total_of_cluster(column: Value) -> Value:
                parts = (own.read_from(constant(rank, "u32"), [column], ready) for rank in range(cluster))
                return combine(kind, [it.reinterpret(value.type) for it in parts])

            for_each_column(shared, place, total_of_cluster)
        mine = [(self._thread & tile - 1) + lane * pitch for lane in range(value.lanes)]
        total = shared.read(mine, builder.barrier()).reinterpret(value.type)
        builder.compute([total])  # Before the next exchange overwrites it.
        return total
