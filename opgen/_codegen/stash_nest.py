"""A CPU that sweeps a row several times keeps its costly values, on the stack or in an output, for the later sweeps."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from opgen_runtime._arrays import CACHE_LINE, DTYPES
from opgen_runtime._devices import Target
from opgen_runtime._extents import round_up
from opgen_runtime._schedule import Kernel

from .._lower import Arithmetic, Pass, State, Value, after, broadcast, expand, leaves, minimum, postorder
from .addressing import Item
from .cpu_memory import as_index
from .cpu_nest import CpuNest
from .listing import mlir_type
from .nest import Stage, Sweep, Turn
from .statements import Values

# IREE's limit for a kernel's stack. The start of a longer row is stashed, and the rest is worked out again.
STASH_BYTES = 2**15
# Each stash takes whole cache lines, so room is counted in this many values, which have 32 bits or more.
_LINE_VALUES = CACHE_LINE // 4
# A value is worth a store and a load from about this many instructions on.
COSTLY = 8
COLUMN_UNROLL = 4


def _nodes(roots: Iterable[Value], known: Iterable[Value] = ()) -> list[Value]:
    """All that the roots need, each after its arguments, without looking into what is known."""
    seen, found = set(known), []
    for value in postorder(list(roots), seen.__contains__):
        seen.add(value)
        found.append(value)
    return found


class StashNest(CpuNest):
    """For rows of one line. Across columns a row is resident: `unroll` is its greatest length, and all is stashed."""

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        self.in_registers = False
        if self.schedule.column:
            self.unroll = COLUMN_UNROLL
        # What each sweep works out, and the sweep that stashes each value.
        self._roots = [list(this.terms) for this in arithmetic.passes]
        self._roots[-1] += arithmetic.early_outputs.values()
        self._roots.append(list(arithmetic.late_outputs.values()))
        self._varying: set[Value] = set()
        for value in _nodes(it for roots in self._roots for it in roots):
            moves = value.op in ("element", "lookup") and not kernel.accesses[value.attr].uniform
            if moves or not self._varying.isdisjoint(value.args):
                self._varying.add(value)
        turn = round_up(self.schedule.unroll * self.schedule.width, _LINE_VALUES)
        self._stashed = self._worth_stashing(STASH_BYTES // turn)
        turn_bytes = sum(it.bits // 8 for it in self._stashed) * turn
        self._capacity = self.schedule.unroll if self.schedule.column else STASH_BYTES // max(turn_bytes, 1) * turn
        self._host = self._hosting_output()
        self._sweep = 0
        self._known: State = ()

    @staticmethod
    def suits(kernel: Kernel, arithmetic: Arithmetic) -> bool:
        sweeps, mode = len(arithmetic.passes) + bool(arithmetic.late_outputs), kernel.schedule.mode
        return sweeps > 1 and kernel.swept_rank == 1 and mode == ("resident" if kernel.schedule.column else "stream")

    def _size(self, operand: int) -> int:
        return DTYPES[self.kernel.formula.slots[operand].dtype].itemsize

    def _instructions(self, value: Value) -> int:
        if value.op in ("element", "lookup"):
            is_gathered = self.kernel.accesses[value.attr].lanes == "strided"
            return self.schedule.width if is_gathered else 1 + (self._size(value.attr) < 4)
        if value.op == "call":
            return sum(map(self._instructions, _nodes([expand(value.attr, self.target, *value.args)], value.args)))
        return int(value.op not in ("constant", "parameter", "bitcast"))

    def _cost(self, roots: Sequence[Value], stashed: Iterable[Value]) -> int:
        return sum(self._instructions(it) for it in _nodes(roots, stashed) if it in self._varying)

    def _worth_stashing(self, room: int) -> dict[Value, int]:
        """`room` is the bytes that one element may take."""
        first: dict[Value, int] = {}
        stashed: dict[Value, int] = {}
        for sweep, roots in enumerate(self._roots):
            needed, nodes = set(roots), _nodes(roots)
            for value in reversed(nodes):
                if value not in needed or value in stashed:
                    continue
                if value in first and 32 <= value.bits <= 8 * room and self._cost([value], stashed) >= COSTLY:
                    stashed[value], room = first[value], room - value.bits // 8
                else:
                    needed.update(value.args)
            first = dict.fromkeys(nodes, sweep) | first
        return stashed

    def _hosting_output(self) -> int | None:
        """An output that can hold the stash, however long the row is, until the last sweep overwrites it.

        It may be an input too, so nothing may read the inputs after the value that replaces them is known.
        """
        late, last = self.arithmetic.late_outputs, len(self.arithmetic.passes) - 1
        if self.schedule.column or len(late) != 1 or list(self._stashed.values()) != [last]:
            return None
        (value,), (output,) = self._stashed, late

        def read(roots: Sequence[Value], known: Sequence[Value] = ()) -> set[tuple[str, int]]:
            return {(it.op, it.attr) for it in _nodes(roots, known) if it.op in ("element", "lookup")}

        slot, own = self.kernel.formula.slots[output], read([value])
        fits = (slot.role, slot.dtype, self.kernel.accesses[output].lanes) == ("output", value.type, "vector")
        is_last = read(self._roots[last]) == own and not read(
            [late[output], *self.arithmetic.results.values()], [value]
        )
        is_plain = not self.arithmetic.early_outputs and all(op == "element" for op, _ in own)
        return output if fits and is_last and is_plain else None

    def _ready(self, sweep: int) -> list[Value]:
        return [value for value, writer in self._stashed.items() if writer < sweep]

    def _place(self, value: Value, item: Item) -> tuple[Value, Value]:
        type = f"memref<{self._capacity * self.row_width}x{mlir_type(value.type)}>"
        memory = Value("shared", (), type, f"stash_{list(self._stashed).index(value)}")
        return memory, as_index(item.at[-1] * self.row_width)

    def evaluate(self, values: Sequence[Value], item: Item, state: State = ()) -> list[Value]:
        if not item.stashed:
            return super().evaluate(values, item, state)
        ready = self._ready(self._sweep)
        rebuilt = {it: Value("reduced", (), it.type, len(state) + number) for number, it in enumerate(ready)}
        for value in _nodes(values, ready):
            args = tuple(rebuilt[arg] for arg in value.args)
            rebuilt[value] = Value(value.op, args, value.type, value.attr) if args else value
        if self._host is None:
            loads = [Value("load_whole", self._place(it, item), it.type, lanes=item.width) for it in ready]
        else:
            loads = [self.load(self._host, item._replace(last_use=False)) for _ in ready]
        return super().evaluate([rebuilt[it] for it in values], item, [*state, *loads])

    def store_all(self, stores: Mapping[int, Value], items: Sequence[Item], state: State = ()) -> None:
        """In place, an output that came to wait for a load only through a stashed value must still wait for it."""
        if items[0].stashed:
            ready = self._ready(self._sweep)
            read = {it.attr for it in _nodes(self._roots[self._sweep], ready) if it.op == "element"}
            stores = dict(stores)
            for operand, value in stores.items():
                skipped = read - {it.attr for it in _nodes([value], ready) if it.op == "element"}
                waits = [it for it in leaves([value]) if it.op == "element" and it.attr in skipped]
                if self.kernel.formula.slots[operand].role == "output":
                    (stores[operand],) = after(waits, [value])
        super().store_all(stores, items, state)

    def _reduce(self, this: Pass, known: State) -> State:
        self._sweep, self._known = self.arithmetic.passes.index(this), known
        return super()._reduce(this, known)

    def _store_outputs(self, stores: Mapping[int, Value], state: State = ()) -> None:
        self._sweep = len(self.arithmetic.passes)
        super()._store_outputs(stores, state)

    def _looking_ahead(self, turn: Turn) -> Turn:
        """Later sweeps leave memory idle, so the longest of them fetches the next row, and this row's outputs."""
        costs = [self._cost(roots, self._ready(sweep)) for sweep, roots in enumerate(self._roots)]
        if self.schedule.column or self._sweep != costs.index(max(costs[1:]), 1):
            return turn
        read = [it.attr for it in leaves(self._roots[self._sweep]) if it.op == "element"]
        written = list(self.arithmetic.late_outputs) if self._sweep < len(self.arithmetic.passes) else []

        every = max(1, CACHE_LINE // (max(map(self._size, read + written), default=1) * self.schedule.width))

        def looking_ahead(items: Sequence[Item], running: Values) -> Values | None:
            for item, operand in itertools.product(items[::every], written):
                self.prefetch(self.places(operand, item)[0], item, 0, "write")
            return turn([item._replace(last_use=number % every == 0) for number, item in enumerate(items)], running)

        return looking_ahead

    def _stashing(self, turn: Turn) -> Turn:
        def stashing(items: Sequence[Item], running: Values) -> Values | None:
            items = [item._replace(stashed=True) for item in items]
            own = [value for value, writer in self._stashed.items() if writer == self._sweep]
            for item in items:
                for value, computed in zip(own, self.evaluate(own, item, self._known)):
                    if self._host is None:
                        place = self._place(value, item)
                        self.builder.effect("store_whole", broadcast(computed, item.width), *place)
                    else:
                        self.store(self._host, item, computed)
            return turn(items, running)

        return stashing

    def sweeps(self, again: bool) -> list[Sweep]:
        def at(position: Value) -> Mapping[int, Value]:
            return {**self.row_item.at, -1: position}

        def sweep(turn: Turn, carried: Values) -> Values:
            begin, end, turn = self.index(0), self.parameter("slots"), self._looking_ahead(turn)
            if self.schedule.column or self._host is not None:
                return self._run(begin, end, at, self._stashing(turn), carried)
            if any(writer <= self._sweep for writer in self._stashed.values()):
                begin, carried = self._whole_turns(
                    begin, minimum(end, self._capacity), at, self._stashing(turn), carried
                )
            return self._run(begin, end, at, turn, carried)

        return [sweep]
