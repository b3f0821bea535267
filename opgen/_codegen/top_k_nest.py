"""Top-k in its three modes, which `opgen_runtime._schedule.top_k_rules` describes."""

import abc
import functools
from collections.abc import Callable

from opgen_runtime._problems import INDICES, ROW, VALUES, K
from opgen_runtime._schedule import BLOCK_LOADS

from .._lower import Value, after, combine, constant, identity, maximum, minimum, select, unpack
from .addressing import Item, both
from .cpu_nest import CpuNest
from .gpu_nest import GpuNest
from .nest import SPLIT, Nest
from .ranking import CpuRanking, GpuRanking, Ranking, Scratch, bits_for, entry_of, key_of, number_of
from .statements import Values

# From a number in a sequence to a position in the row, and whether there is an element of that number.
Positions = Callable[[Value], tuple[Value, Value | None]]


def _inserted(best: Values, key: Value, position: Value) -> Values:
    """`best` holds sorted keys and then their positions. The newcomer wins a tie, so a row is walked backwards."""
    keys, positions = best[: len(best) // 2], best[len(best) // 2 :]
    wins = [key >= it for it in keys]
    new_keys, new_positions = [maximum(key, keys[0])], [select(wins[0], position, positions[0])]
    for n in range(1, len(keys)):
        new_keys.append(minimum(keys[n - 1], maximum(key, keys[n])))
        new_positions.append(select(wins[n - 1], positions[n - 1], select(wins[n], position, positions[n])))
    return new_keys + new_positions


class _TopK(Nest):
    @abc.abstractmethod
    def ranking(self) -> Ranking: ...

    @abc.abstractmethod
    def gathered(self, positions: Value) -> Value:
        """The element at a position of each of this thread's rows."""

    @property
    def k(self) -> Value:
        return self.parameter(f"offset_{K}").to("s32")

    @property
    def key_type(self) -> str:
        return self.arithmetic.passes[0].terms[0].type

    @property
    def slot_length(self) -> int:
        return self.schedule.width if self.target.is_gpu else 1

    @property
    def length(self) -> Value:
        return self.extent(-1) if self.schedule.ragged else self.parameter("slots") * self.slot_length

    def body_bounds(self) -> tuple[Value, Value]:
        """The part of the row that blocks cover."""
        return self.index(0), self.length

    def for_ranking(self, item: Item, left: Value) -> Item:
        """As wide as the ranking takes its keys. `left` counts the elements from this one to the end."""
        return item

    def at(self, position: Value) -> Item:
        coordinates = self.coordinates(position.to(self.index_type), self.swept_loops)
        return self.row_item._replace(at={**self.row_item.at, **coordinates})

    def key(self, item: Item) -> Value:
        (key,) = self.evaluate(self.arithmetic.passes[0].terms, item)
        return key if item.valid is None else select(item.valid, key, identity("max", key.type))

    def enter_block(self, number: Value) -> None:
        """Blocks are numbered so that neighbours lie together in memory."""
        divisor = self.parameter("rows" if self.schedule.column else "splits")
        slow, fast = number // divisor, number % divisor
        self.row, self.split = (fast, slow) if self.schedule.column else (slow, fast)
        self.row_item = Item(self.row_coordinates(self.row), 1)

    def store_block_key(self, key: Value, valid: Value | None = None) -> None:
        item = Item({SPLIT: self.split}, 1, valid)
        self.write(self.partial_place(0, key.type, item), item, key)

    def _block_key(self, number: Value) -> tuple[Value, Value | None]:
        split = number.to(self.index_type)
        item = self.for_ranking(Item({SPLIT: split}, 1), self.parameter("splits") - split)
        return self.read(self.partial_place(0, self.key_type, item), item).reinterpret(self.key_type), item.valid

    def _best_blocks(self, ranking: Ranking) -> tuple[Positions, Value]:
        """The sequence of their elements in the row's order, between the ends of a ragged row; and its length."""
        splits = self.parameter("splits").to("s32")
        count, blocks = minimum(self.k, splits), Scratch(self.builder, self.target, "blocks", "s32", ranking.capacity)
        ranking.rank(self._block_key, splits, count)
        no_key = constant(0, self.key_type)
        ranking.each(count, lambda n: ranking.write(n, entry_of(no_key, number_of(ranking.read(n)))))
        ranking.sort(count)
        ranking.each(count, lambda n: blocks.write(n, number_of(ranking.read(n))))

        bits = bits_for(self.parameter("chunk").to("s32") * self.slot_length)
        edge, (head, tail) = self.schedule.width * self.schedule.ragged, self.body_bounds()

        def position_of(number: Value) -> tuple[Value, Value]:
            inner, type = number - edge, self.index_type
            block = blocks.read(minimum(maximum(inner, 0) >> bits, count - 1) if edge else inner >> bits)
            position, end = head + (block.to(type) << bits.to(type)) + (inner & (1 << bits) - 1).to(type), tail
            if edge:
                beyond = inner - (count << bits)
                position = select(inner < 0, number.to(type), select(beyond < 0, position, tail + beyond.to(type)))
                end = select(inner < 0, head, select(beyond < 0, tail, self.length))
            return minimum(position, self.length - 1), position < end

        return position_of, (count << bits) + 2 * edge

    def deliver(self, rank: Value, bits: Value, position: Value) -> None:
        self.store(VALUES, self.at(rank), bits)
        self.store(INDICES, self.at(rank), position)

    def rank_row(self) -> None:
        ranking = self.ranking()
        whole_row: tuple[Positions, Value] = (lambda number: (number, None)), self.length.to("s32")
        position_of, length = self._best_blocks(ranking) if self.stage == "finish" else whole_row

        def keys(number: Value) -> tuple[Value, Value | None]:
            position, exists = position_of(number)
            item = self.for_ranking(self.at(position), self.length - position.to(self.index_type))
            return self.key(item._replace(valid=None)), both(exists, item.valid)

        def fetch(rank: Value) -> None:
            number = number_of(ranking.read(rank))
            bits = self.load(ROW, self.at(position_of(number)[0]))
            ranking.write(rank, entry_of(bits.to(self.key_type), number))

        def deliver(rank: Value) -> None:
            entry = ranking.read(rank)
            self.deliver(rank, key_of(entry), position_of(number_of(entry))[0])

        ranking.rank(keys, length, self.k)
        # An output may be the input, so all values are fetched before one is stored.
        ranking.each(self.k, fetch)
        ranking.each(self.k, deliver)

    def no_best(self) -> Values:
        starts = identity("max", self.key_type), constant(0, "s32")
        return [self.running(it) for it in starts for _ in range(self.schedule.unroll)]

    def deliver_best(self, best: Values) -> None:
        positions = best[len(best) // 2 :]
        values = [self.gathered(it) for it in positions]
        values, positions = after(values, values), after(values, positions)
        for rank, pair in enumerate(zip(values, positions)):
            self.builder.when(self.k > rank, functools.partial(self.deliver, self.index(rank), *pair))


class GpuTopK(_TopK, GpuNest):
    def tile_and_split(self) -> tuple[Value, Value]:
        return self.group(), self.index(0)

    def ranking(self) -> Ranking:
        return GpuRanking(self.builder, self.target, self.schedule, self.key_type, self.thread.reinterpret("s32"))

    def gathered(self, positions: Value) -> Value:
        return self.load(ROW, self.at(positions))

    def body_bounds(self) -> tuple[Value, Value]:
        if not self.schedule.ragged:
            return super().body_bounds()
        head = self.head(dict(self.row_item.at))
        return head, self.length - ((self.length - head) & self.schedule.width - 1)

    def build(self) -> None:
        if self.schedule.solo:
            super().build()
        elif self.stage == "partial":
            self._block()
        else:
            self.row, self.row_item = self.tile, Item(self.row_coordinates(self.tile), 1)
            self.rank_row()

    def _block(self) -> None:
        number = (self.tile << self.tile_bits.to(self.index_type)) + self.tile_row
        blocks, chunk = self.parameter("rows") * self.parameter("splits"), self.parameter("chunk")
        self.enter_block(minimum(number, blocks - 1))
        begin, end = self._chunk(self.parameter("slots"), "chunk")

        def turn(base: Value, best: Values) -> Values:
            items = self._items(begin + base + self.member, self.team, end, BLOCK_LOADS, self.body_item)
            keys = [combine("max", unpack(self.key(it._replace(valid=None)))) for it in items]
            return [combine("max", [*best, *(select(it.valid, key, best[0]) for it, key in zip(items, keys))])]  # type: ignore[arg-type]

        (best,) = self.builder.loop(0, chunk, self.team * BLOCK_LOADS, turn, [identity("max", self.key_type)])
        best = self.exchange.butterfly("max", best, 0, self.team_bits)
        self.store_block_key(best, both(number < blocks, self.member.eq(0)))

    def compute_row(self) -> None:
        """Solo. What lies past the row's end comes first, with the worst key, and is pushed out by any element."""
        slots, width = self.parameter("slots"), self.schedule.width
        count = max(1, 8 // width)

        def turn(done: Value, best: Values) -> Values:
            first = (slots - 1) // count * count - done
            items = self._items(first, self.index(1), slots, count, self.body_item)
            for place, item in reversed(list(enumerate(items))):
                for lane, key in reversed(list(enumerate(unpack(self.key(item))))):
                    best = _inserted(best, key, (minimum(first + place, slots - 1) * width + lane).to("s32"))
            return best

        self.deliver_best(self.builder.loop(0, slots, count, turn, self.no_best()))


class CpuTopK(_TopK, CpuNest):
    def ranking(self) -> Ranking:
        return CpuRanking(self.builder, self.target, self.schedule, self.key_type, constant(0, "s32"))

    def for_ranking(self, item: Item, left: Value) -> Item:
        return item if self.schedule.width == 1 else self._line_item(item.at, left)

    def gathered(self, positions: Value) -> Value:
        active, loads = self.row_item.active, []
        for lane in range(positions.lanes):
            at = self.at(Value("slice", (positions,), positions.type, (lane, 1))).at
            loads.append(
                self.load(ROW, Item({**at, 1: at[1] + (lane if active is None else minimum(active - 1, lane))}, 1))
            )
        return Value("vector", tuple(loads), loads[0].type, lanes=len(loads))

    def build(self) -> None:
        if self.schedule.solo:
            super().build()
            return
        share, total, work = self.parameter("team"), self.parameter("rows"), self._ranked_row
        if self.stage == "partial":
            total, work = total * self.parameter("splits"), self._block
        elif self.stage == "finish":
            share = (share + self.parameter("splits") - 1) // self.parameter("splits")
        first = self.group() * share
        self.builder.loop(first, minimum(first + share, total), 1, lambda number, _: work(number))

    def _ranked_row(self, number: Value) -> None:
        self.row, self.row_item = number, Item(self.row_coordinates(number), 1)
        self.rank_row()

    def _block(self, number: Value) -> None:
        self.enter_block(number)
        width, begin = self.schedule.width, self.split * self.parameter("chunk")
        end = minimum(begin + self.parameter("chunk"), self.length)
        middle = end - ((end - begin) & width - 1)

        def turn(width: int) -> Callable[[Value, Values], Values]:
            return lambda position, best: [maximum(best[0], self.key(self.at(position)._replace(width=width)))]

        (best,) = self.builder.loop(begin, middle, width, turn(width), [self.running(identity("max", self.key_type))])
        self.store_block_key(*self.builder.loop(middle, end, 1, turn(1), [self.across_team("max", best)]))

    def compute_row(self) -> None:
        """Solo."""

        def turn(done: Value, best: Values) -> Values:
            position = self.length - 1 - done
            return _inserted(best, self.key(self.at(position)), position.to("s32"))

        self.deliver_best(self.builder.loop(0, self.length, 1, turn, self.no_best()))
