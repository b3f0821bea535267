"""A scan: each turn is summed as a tree, and the total of the turns before it is carried with compensation."""

from collections.abc import Sequence

from .._lower import Operand, Pass, Value, broadcast, constant, maximum, minimum, pack, select, unpack
from .addressing import Item
from .cpu_nest import CpuNest
from .gpu_memory import Shared
from .gpu_nest import GpuNest, Locate
from .gpu_team import shuffle
from .nest import SPLIT, Nest, Sweep
from .statements import Values


def _prefixes(values: Values) -> list[Value]:
    """Each is a tree, which keeps its error small."""
    if len(values) == 1:
        return list(values)
    left, right = _prefixes(values[: len(values) // 2]), _prefixes(values[len(values) // 2 :])
    return left + [left[-1] + it for it in right]


def _joined(runs: Sequence[Values], totals: Values) -> tuple[list[list[Value]], Value]:
    """From the prefixes within each run and the runs' totals, those over all runs, and their total."""
    *starts, total = _prefixes(totals)
    return [list(runs[0]), *([start + it for it in run] for start, run in zip(starts, runs[1:]))], total


class _Scan(Nest):
    @property
    def sum(self) -> Pass:
        (only,) = self.arithmetic.passes
        return only

    def term(self, item: Item) -> Value:
        (term,) = self.evaluate(self.sum.terms, item)
        return term if item.valid is None else select(item.valid, term, 0)

    def start(self) -> Values:
        """The running values before this chunk."""
        running = [self.running(it) for it in self.sum.reducer.start(self.sum.terms, self.target)]
        return self.advanced(running, self._reduce(self.sum, ())[0]) if self.stage == "finish" else running

    def advanced(self, running: Values, total: Value) -> Values:
        return self.sum.reducer.step(running, [[total]], [None], lambda kind, *fields: [total])

    def store_prefixes(self, items: Sequence[Item], prefixes: Values, running: Values) -> None:
        (earlier,), stores = self.sum.reducer.finish(running), self.arithmetic.late_outputs
        for item, prefix in zip(items, prefixes, strict=True):
            self.store_all(stores, [item], [earlier + prefix])


class GpuScan(_Scan, GpuNest):
    def compute_row(self) -> None:
        if self.stage == "partial":
            super().compute_row()
            return
        running, width = self.start(), self.schedule.width
        if self.schedule.ragged:
            head = select(self.split.eq(0), self.index(width), 0)
            running = self._walk(self.index(0), head, 1, self.edge_item, running)
        running = self._walk(
            *self._chunk(self.parameter("slots"), "chunk"), self.schedule.unroll, self.body_item, running
        )
        if self.schedule.ragged:
            is_last = self.split.eq(self.parameter("splits") - 1 if self.kernel.chunked else 0)
            self._walk(self.index(width), select(is_last, self.index(2 * width), width), 1, self.edge_item, running)

    def edge_item(self, slot: Value, valid: Value) -> Item:
        """The first chunk's sum has the row's head. Its tail comes after every chunk."""
        return super().edge_item(slot, valid & (slot < self.schedule.width) if self.stage == "partial" else valid)

    def sweep_of_partials(self) -> Sweep:
        def earlier(slot: Value, valid: Value) -> Item:
            return Item({SPLIT: slot}, self.row_width, slot.ne(self.split) & valid)

        return self._sweep(self.index(0), self.split + 1, 2, earlier)

    def _walk(self, begin: Value, end: Value, count: int, locate: Locate, running: Values) -> Values:
        """Along a row a subgroup takes one run of memory a turn; across columns a thread takes adjacent rows."""
        run = self.index(1) if self.schedule.column else minimum(self.team, self.target.lanes)
        within = self.member & run - 1
        first = (self.member - within) * count + within

        def turn(base: Value, running: Values) -> Values:
            items = self._items(base + first, run, end, count, locate)
            terms = [self.term(item) for item in items]
            self.builder.compute(terms)
            prefixes, total = self._across_columns(terms) if self.schedule.column else self._along_row(terms)
            self.store_prefixes(items, prefixes, running)
            return self.advanced(running, total)

        return self.builder.loop(begin, end, self.team * count, turn, running)

    def _along_row(self, terms: Values) -> tuple[Values, Value]:
        runs, high_bit = [_prefixes(unpack(it)) for it in terms], self.team_bits
        befores, totals = self._over_lanes(pack([run[-1] for run in runs]), 0, minimum(high_bit, self.subgroup_bits))
        starts, total = _joined([[it] for it in unpack(befores)], unpack(totals))
        before, total = self._over_subgroups(total, constant(self.subgroup_bits, "u32"), high_bit)
        return [pack(run) + (before + start) for run, (start,) in zip(runs, starts)], total

    def _across_columns(self, terms: Values) -> tuple[Values, Value]:
        prefixes, subgroup_bits = _prefixes(terms), constant(self.subgroup_bits, "u32")
        start, total = self._over_lanes(prefixes[-1], self.tile_bits, subgroup_bits)
        low_bit = maximum(self.tile_bits, subgroup_bits)
        before, total = self._over_subgroups(total, low_bit, constant(self.thread_bits, "u32"))
        return [it + (before + start) for it in prefixes], total

    def _over_lanes(self, value: Value, low_bit: Operand, high_bit: Value) -> Values:
        """Of the threads whose numbers differ only in these bits: the sum of the earlier ones, and that of all."""

        def exchange(bit: Value, carried: Values) -> Values:
            before, total = carried
            other = shuffle(total, 1 << bit, self.target.lanes)
            return [select((self.thread & 1 << bit).ne(0), before + other, before), total + other]

        return self.builder.loop(low_bit, high_bit, 1, exchange, [_zeros(value), value])

    def _over_subgroups(self, value: Value, low_bit: Value, high_bit: Value) -> Values:
        """As `_over_lanes`, through workgroup memory."""
        threads, lanes = self.schedule.threads, range(value.lanes)

        def exchange() -> Values:
            shared = Shared(self.builder, "totals", value.type, threads * value.lanes)
            self.builder.barrier()
            shared.write([self.thread + lane * threads for lane in lanes], value)
            written, step = self.builder.barrier(), 1 << low_bit
            first = self.thread & ~((1 << high_bit) - step)

            def add(source: Value, carried: Values) -> Values:
                before, total = carried
                theirs = shared.read([source + lane * threads for lane in lanes], written)
                return [select(source.eq(self.thread), total, before), total + theirs]

            return self.builder.loop(first, first + (1 << high_bit), step, add, [_zeros(value)] * 2)

        return self.builder.when(low_bit < high_bit, exchange, [_zeros(value), value])


def _zeros(like: Value) -> Value:
    return pack([constant(0, like.type)] * like.lanes)


def _permuted(vector: Value, sources: Sequence[int | None]) -> Value:
    """Each lane from that of `vector` which `sources` names, or else zero. LLVM makes shuffles of it."""
    lanes = [
        constant(0, vector.type) if it is None else Value("slice", (vector,), vector.type, (it, 1)) for it in sources
    ]
    return Value("vector", tuple(lanes), vector.type, lanes=vector.lanes)


def _lane_prefixes(vector: Value) -> Value:
    for bit in range(vector.lanes.bit_length() - 1):
        last_of_left = [(lane >> bit << bit) - 1 if lane >> bit & 1 else None for lane in range(vector.lanes)]
        vector += _permuted(vector, last_of_left)
    return vector


class CpuScan(_Scan, CpuNest):
    def compute_row(self) -> None:
        if self.stage == "partial":
            super().compute_row()
            return
        (sweep,) = self.sweeps(again=False)
        sweep(self._turn, self.start())

    def sweep_of_partials(self) -> Sweep:
        return lambda turn, carried: self._run(self.index(0), self.split, lambda it: {SPLIT: it}, turn, carried)

    def _turn(self, items: Sequence[Item], running: Values) -> Values:
        width = self.schedule.width
        totals = vectors = [broadcast(self.term(item), width) for item in items]
        self.builder.compute(vectors)
        if not self.schedule.column:
            vectors = [*map(_lane_prefixes, vectors)]
            totals = [_permuted(it, [width - 1] * width) for it in vectors]
        prefixes, total = _joined([[it] for it in vectors], totals)
        self.store_prefixes(items, [it for (it,) in prefixes], running)
        return self.advanced(running, total)
