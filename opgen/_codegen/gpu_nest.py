"""On a GPU a team of threads shares a row. Its size is a run-time power of two, so one kernel serves many lengths."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from opgen_runtime._devices import Target
from opgen_runtime._extents import ceil_div
from opgen_runtime._schedule import Kernel

from .._lower import (
    Arithmetic,
    Kind,
    Masks,
    Operand,
    Pass,
    State,
    Value,
    call,
    combine,
    constant,
    leaves,
    minimum,
    pack,
    select,
    unpack,
)
from .addressing import Item, Place, both
from .gpu_memory import prefetch_global, read_global, record_fault, write_global
from .gpu_team import Team
from .nest import SPLIT, Nest, Stage, Sweep, Turn
from .statements import Values

# From a slot's number and whether it exists, to its item.
Locate = Callable[[Value, Value], Item]


class GpuNest(Nest):
    repeats_elements = True

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage, arithmetic.index_type)
        threads = self.schedule.threads
        self.thread = Value("thread", (), "u32", threads)
        self.thread_bits, self.subgroup_bits = threads.bit_length() - 1, target.lanes.bit_length() - 1
        is_one_team = (stage == "merge" and not self.schedule.folded) or not kernel.formula.reduces
        fixed = 0 if self.schedule.solo else self.thread_bits if is_one_team else None
        self.team_bits = self.parameter("team").to("u32") if fixed is None else constant(fixed, "u32")
        self.team = (1 << self.team_bits).to(self.index_type)
        self.tile_bits = self.thread_bits - self.team_bits
        # Neighbouring threads touch neighbouring memory: the next item of a row, or the next column.
        fast_bits = self.tile_bits if self.schedule.column else self.team_bits
        fast, slow = (it.to(self.index_type) for it in (self.thread & (1 << fast_bits) - 1, self.thread >> fast_bits))
        self.member, self.tile_row = (slow, fast) if self.schedule.column else (fast, slow)
        if self.schedule.solo:
            self.member = self.index(0)
        self.tile, self.split = self.tile_and_split()
        if (cluster := self.schedule.cluster) > 1:
            self.member += self.tile % cluster * self.team
            self.tile, self.team = self.tile // cluster, self.team * cluster
        self._reads_across_cluster = cluster > 1 and self.schedule.column
        self.row_exists: Value | None = None
        # How many items a thread holds of a row in registers, and how many of those the row has for every member.
        self.share, self.sure_share = self.schedule.unroll, 0
        self._fetched: object = None
        self._reduces_often = self.traits.kind == "nest" and not self.traits.is_simple
        self.exchange = Team(self.builder, self.schedule, target, self.thread, self.team_bits, self._reduces_often)
        # Only the first of several sweeps reads memory, so too few loads would be in flight.
        is_swept_again = kernel.formula.revisits and self.schedule.mode == "stream" and not self.schedule.column
        self._fetches_ahead = (
            self._reduces_often and not self.traits.is_light and is_swept_again and target.kind == "cuda"
        )

    def build(self) -> None:
        schedule, row = self.schedule, (self.tile << self.tile_bits.to(self.index_type)) + self.tile_row
        # The arithmetic must be known to be short.
        is_plain = self.traits.is_lean and self.target.kind == "cuda" and schedule.cluster == 1
        if is_plain and self.in_registers and schedule.column:
            twelfths = (6, 9) if schedule.solo else (6, 8, 10)
            shares = [ceil_div(schedule.unroll * it, 12) for it in twelfths]
            self.with_fitting_share(shares, self.index(1), 1, lambda zero: self.compute_at(row + zero))
        else:
            self.compute_at(row)

    def with_fitting_share(
        self, shares: Sequence[int], end: Value, step: Operand, body: Callable[[Value], None]
    ) -> None:
        """A loop with code for each of several shares of a row, since a thread's empty places cost as much as any."""
        slots, most = self.parameter("slots"), self.schedule.unroll
        for self.sure_share, self.share in itertools.pairwise([0, *sorted({it for it in shares if it < most}), most]):
            suits = (slots > self.team * self.sure_share) & (slots <= self.team * self.share)
            self._fetched, self.exchange.exchanges = None, 0
            self.builder.loop(0, select(suits, end, 0), step, lambda counter, _: body(counter))

    def compute_at(self, row: Value) -> None:
        rows = self.parameter("rows")
        # Threads past the last row repeat it, so that all reach every barrier and no load needs a branch.
        self.row, self.row_exists = (minimum(row, rows - 1), row < rows if self.kernel.formula.reduces else None)
        self.row_item = Item(self.row_coordinates(self.row), self.row_width)
        self.compute_row()
        if self._reads_across_cluster:  # A workgroup's memory must last until the others have read it.
            self.builder.effect("cluster_wait")

    @property
    def line_length(self) -> Value:
        return self.extent(-1)

    def head(self, line: dict[int, Value]) -> Value:
        """How many elements of a ragged line come before its first aligned vector."""
        slots = self.kernel.formula.slots
        aligned = next(
            n for n, it in enumerate(self.kernel.accesses) if it.lanes == "vector" and slots[n].role != "position"
        )
        return -self.address(aligned, line) & (self.schedule.width - 1)

    def _line(self, slot: Value, per_line: Value) -> tuple[dict[int, Value], Value]:
        """The coordinates of a slot's line, and its number within the line."""
        at = self.coordinates(slot, self.swept_loops, per_line)
        number = at.pop(-1)
        return {**self.row_item.at, **at}, number

    def body_item(self, slot: Value, valid: Value | None) -> Item:
        width = self.schedule.width
        if self.schedule.column:
            return Item({**self.row_item.at, **self.coordinates(slot, self.swept_loops)}, width, valid)
        line, number = self._line(slot, self.line_length // width)
        if not self.schedule.ragged:
            return Item(line | {-1: number * width}, width, valid)
        start = self.head(line) + number * width
        inside = start + width <= self.line_length
        return Item(line | {-1: select(inside, start, start - width)}, width, both(valid, inside))

    def edge_item(self, slot: Value, valid: Value) -> Item:
        """Each ragged line has `width` slots for the elements before its vectors, and as many for those after."""
        width, length = self.schedule.width, self.line_length
        line, number = self._line(slot, self.index(2 * width))
        head = self.head(line)
        position = select(number < width, number, length - ((length - head) & (width - 1)) + (number - width))
        inside = position < select(number < width, head, length)
        return Item(line | {-1: minimum(position, length - 1)}, 1, valid & inside)

    def _items(self, first: Value, step: Value, end: Value, count: int, item: Locate) -> list[Item]:
        slots = [first + step * place for place in range(count)]
        return [item(minimum(slot, end - 1), slot < end) for slot in slots]

    def resident_items(self) -> list[Item]:
        items = self._items(self.member, self.team, self.parameter("slots"), self.share, self.body_item)
        items[: self.sure_share] = (self.body_item(self.member + self.team * it, None) for it in range(self.sure_share))
        if self.schedule.ragged:
            items += self._items(self.member, self.team, self.index(2 * self.schedule.width), 1, self.edge_item)
        return items

    def _sweep(self, begin: Value, end: Value, count: int, item: Locate, again: bool = False) -> Sweep:
        """Along a row each subgroup takes one run of memory a turn, and leaves when there is none for it."""
        run, within, start, stride = self.team, self.member, begin, self.team * count
        if not self.schedule.column:
            run = minimum(self.team, self.target.lanes)
            within = self.member & run - 1
            start += (self.member - within) * count

        def sweep(turn: Turn, carried: Values) -> Values:
            def body(base: Value, running: Values) -> Values | None:
                if again:
                    base = start + (end - 1 - start) // stride * stride - (base - start)
                items = self._items(base + within, run, end, count, item)
                if self._fetches_ahead and not again and count > 1:
                    ahead = base + within * 2 + stride * max(1, 4 // count)
                    self.prefetch(self._items(ahead, run * 2, end, count // 2, item))
                return turn([it._replace(last_use=again) for it in items], running)

            return self.builder.loop(start, end, stride, body, carried)

        return sweep

    def vector_inputs(self) -> list[int]:
        pairs = enumerate(zip(self.kernel.formula.slots, self.kernel.accesses))
        return [n for n, (slot, access) in pairs if slot.role == "input" and access.lanes == "vector"]

    def _loaded_words(self, values: Values, items: Sequence[Item]) -> Iterator[Value]:
        """One of each load that the values make from an input that moves along the row."""
        for operand, item in itertools.product(sorted({it.attr for it in leaves(values) if it.op == "element"}), items):
            access, is_input = self.kernel.accesses[operand], self.kernel.formula.slots[operand].role == "input"
            if is_input and not access.uniform and (access.lanes == "vector" or item.width == 1):
                place = self.places(operand, item)[0]
                for bits in unpack(self.read(place, item))[: None if place.lanes == "strided" else 1]:
                    yield (bits.args[0] if bits.op == "convert" else bits).to("u32")

    def fetch(self, values: Values, items: Sequence[Item]) -> None:
        """NVIDIA's compilers save registers by moving each load down to its use, which leaves too few in flight.

        So a test that depends on all of them comes first. It never holds. On Vulkan it does not help a loop.
        """
        formula, is_resident = self.kernel.formula, self.schedule.mode == "resident"
        helps = self.target.is_nvidia if is_resident else self.target.kind == "cuda" and not self.in_registers
        batch = self if is_resident else items
        if not (helps and values and (len(items) > 1 or formula.tallies)) or self._fetched is batch:
            return
        self._fetched = batch
        # Other rows' later passes mostly read weights, which the cache has and the registers have no room for.
        if is_resident and (self.traits.is_lean or formula.tallies):
            values = [*(it for this in self.arithmetic.passes for it in this.terms), *self.arithmetic.stores.values()]
        if len(words := list(self._loaded_words(values, items))) > 1:
            self.await_together(words)

    def await_together(self, words: Values) -> None:
        zero = call("hidden_zero", functools.reduce(operator.and_, words))
        if self.target.kind == "cuda":
            self.builder.effect("exit_unless_zero", zero)
        else:
            self.builder.when(zero.ne(0), lambda: self.builder.effect("barrier"))

    def prefetch(self, items: Sequence[Item]) -> None:
        """Into CUDA's L2 cache. One request brings the next vector too."""
        for operand, item in itertools.product(self.vector_inputs(), items):
            prefetch_global(self.builder, self.places(operand, item)[0])

    def _sweep_in_whole_turns(self, begin: Value, end: Value, again: bool) -> Sweep:
        """Of columns. Clamping and masking would cost as much as the rest of a narrow item, so they go without."""
        count, stride = self.schedule.unroll, self.team * self.schedule.unroll
        middle = end - (end - begin) % stride

        def whole(turn: Turn, carried: Values) -> Values:
            def body(base: Value, running: Values) -> Values | None:
                first = (middle - stride - (base - begin) if again else base) + self.member
                items = (self.body_item(first + self.team * place, None) for place in range(count))
                return turn([it._replace(last_use=again) for it in items], running)

            return self.builder.loop(begin, middle, stride, body, carried)

        rest = self._sweep(middle, end, count, self.body_item, again)
        first, second = (rest, whole) if again else (whole, rest)
        return lambda turn, carried: second(turn, first(turn, carried))

    def sweeps(self, again: bool) -> list[Sweep]:
        """A second sweep goes backwards, to find what it can still in cache."""
        slots, width = self.parameter("slots"), self.schedule.width
        if self.schedule.column and (width <= 2 or self.schedule.merges or self.schedule.folded):
            return [self._sweep_in_whole_turns(*self._chunk(slots, "chunk"), again)]
        sweeps = [self._sweep(*self._chunk(slots, "chunk"), self.schedule.unroll, self.body_item, again)]
        if self.schedule.ragged:
            lines = slots // (self.line_length // width) if len(self.swept_loops) > 1 else self.index(1)
            sweeps.append(self._sweep(*self._chunk(lines * (2 * width), "edge_chunk"), 1, self.edge_item))
        return sweeps

    def sweep_of_partials(self) -> Sweep:
        count = 4 if self.row_width <= 8 and not self.kernel.formula.revisits else 2
        return self._sweep(
            self.index(0),
            self.parameter("splits"),
            count,
            lambda slot, valid: Item({SPLIT: slot}, self.row_width, valid),
        )

    def each_lane(self, width: int, value: Callable[[Operand], Value]) -> Value:
        return pack([value(lane) for lane in range(width)])

    def lane_of(self, vector: Value, lane: Operand) -> Value:
        assert isinstance(lane, int)
        return unpack(vector)[lane]

    def _hint(self, item: Item) -> str:
        """What a second sweep has read or written must not push out of the cache what it has yet to read."""
        return ".cs" if item.last_use and self.target.kind == "cuda" else ""

    def read(self, place: Place, item: Item) -> Value:
        return read_global(place, item.width, self._hint(item))

    def write(self, place: Place, item: Item, value: Value) -> None:
        write = functools.partial(write_global, self.builder, place, item.width, value, self.target, self._hint(item))
        self.builder.when(both(self.row_exists, item.valid), write)

    def write_lane(self, place: Place, lane: int, element: Value, condition: Value | None) -> None:
        own = place._replace(lanes="same", address=lambda _: place.address(lane))
        self.builder.when(condition, functools.partial(write_global, self.builder, own, 1, element, self.target))

    def store_computed(self, operands: Sequence[int], items: Sequence[Item], computed: Sequence[Values]) -> None:
        schedule, exists = self.schedule, self.row_exists
        if schedule.column and self.in_registers and not schedule.solo and len(items) > 4 and operands:
            # The loads' slots and masks would take more registers than the row. So they are worked out again.
            first = self.member + call("hidden_zero", unpack(computed[0][0])[0].to(self.index_type))
            slots = [first + self.team * place for place in range(len(items))]
            valid = [None] * self.sure_share + [it < self.parameter("slots") for it in slots[self.sure_share :]]
            items = [*map(self.body_item, slots, valid)]
        if schedule.lockstep or len(items) == 1 or any(it.valid is not None for it in items):
            super().store_computed(operands, items, computed)
            return
        self.row_exists = None  # One branch serves all.
        self.builder.when(exists, functools.partial(super().store_computed, operands, items, computed))
        self.row_exists = exists

    def record_fault(self, fault: int, failures: Sequence[tuple[Value, Item]]) -> None:
        each = (both(item.valid, functools.reduce(operator.or_, unpack(it))) for it, item in failures)
        found = both(self.row_exists, functools.reduce(operator.or_, each))
        self.builder.when(found, lambda: record_fault(self.builder, self.status, fault, self.target))

    def running(self, value: Value) -> Value:
        return pack([value] * self.row_width)

    def within_item(self, kind: Kind, value: Value) -> Value:
        lanes = unpack(value) * (self.row_width if value.lanes == 1 else 1)
        return pack(lanes) if self.schedule.column else combine(kind, lanes)

    def evaluate(self, values: Values, item: Item, state: Values = ()) -> list[Value]:
        # A term that is the same in every lane still counts once for each.
        return [pack(unpack(it) * (item.width // it.lanes)) for it in super().evaluate(values, item, state)]

    def fields_across_team(self, kind: Kind, fields: Values) -> list[Value]:
        """Fields share an exchange if they can. Else a later field's terms would stay in registers until its turn."""
        if len(fields) == 1 or len({it.type for it in fields}) > 1 or not self.exchange.has_room_for(fields):
            return super().fields_across_team(kind, fields)
        totals = iter(unpack(self.across_team(kind, pack([lane for it in fields for lane in unpack(it)]))))
        return [pack([next(totals) for _ in range(it.lanes)]) for it in fields]

    def _fold_team(self, this: Pass, states: Sequence[State], masks: Masks) -> State:
        """The fields of several reducers share exchanges too."""
        kinds = this.reducer.field_kinds(states[0])
        if self.schedule.column or not kinds or not self._reduces_often:
            return super()._fold_team(this, states, masks)
        fields = list(this.reducer.fold(states, self._within_thread(masks)))
        for kind, type in dict.fromkeys((kind, it.type) for kind, it in zip(kinds, fields)):
            alike = [n for n, it in enumerate(fields) if (kinds[n], it.type) == (kind, type)]
            for n, total in zip(alike, self.fields_across_team(kind, [fields[n] for n in alike])):
                fields[n] = total
        return fields

    def across_team(self, kind: Kind, value: Value) -> Value:
        return self.exchange.total(kind, value)

    def _reduce(self, this: Pass, known: State) -> State:
        state = super()._reduce(this, known)
        if self._reads_across_cluster and this is self.arithmetic.passes[-1]:
            self.builder.compute(state)
            self.builder.effect("cluster_arrive")
        return state

    def as_spokesman(self, item: Item) -> Item:
        return item._replace(valid=self.member.eq(0))
