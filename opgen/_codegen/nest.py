"""The loop pattern that CPUs and GPUs share: reduce a row in some passes, sweep it again, store its results."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from opgen_runtime._arrays import DTYPES
from opgen_runtime._devices import Target
from opgen_runtime._problems import traits_of
from opgen_runtime._schedule import FIELD_BYTES, Kernel

from .._lower import (
    Arithmetic,
    Assertion,
    Kind,
    Masks,
    Over,
    Pass,
    State,
    Value,
    combine,
    identity,
    minimum,
    select,
)
from .addressing import Addressing, Buffer, Item, Place
from .checks import is_per_row
from .statements import Values

# whole: all of a row. partial: one chunk, into the workspace. finish: from the workspace to the outputs.
# merge: all partial results of a row into its first, which is then all that `finish` reads.
Stage = Literal["whole", "partial", "merge", "finish"]
# The coordinate that counts a row's partial results.
SPLIT = 0


# Runs a body over part of a row, a few items a turn, carrying values from turn to turn.
Turn = Callable[[Sequence[Item], Values], Values | None]
Sweep = Callable[[Turn, Values], Values]


class Nest(Addressing):
    """Builds one dispatch. A subclass says how threads share the rows on its kind of device."""

    # Whether an item that is not valid holds other elements of its row, which cannot change an extreme.
    repeats_elements = False

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage, index_type: str) -> None:
        super().__init__(kernel, target, arithmetic, index_type)
        self.stage, self.traits = stage, traits_of(kernel.formula)
        self.in_registers = self.schedule.mode in ("resident", "staged")
        self._reads_partials = stage in ("merge", "finish")
        slots = kernel.formula.slots
        self.status = Buffer(1 + max(slot.binding or 0 for slot in slots), True)
        self.workspace = Buffer(self.status.binding + kernel.formula.checks, True)
        # Those that stay out of the innermost loops.
        self._outer_checks = [it for it in arithmetic.checks if is_per_row(it, kernel)]
        # Set by `build` before it calls `compute_row`.
        self.row: Value
        self.row_item: Item
        self.split = self.index(0)

    @abc.abstractmethod
    def build(self) -> None:
        """Find this workgroup's rows and call `compute_row` for each."""

    @abc.abstractmethod
    def resident_items(self) -> list[Item]:
        """All that this thread holds of its row."""

    @abc.abstractmethod
    def sweeps(self, again: bool) -> list[Sweep]:
        """Together they cover this thread's share of its chunk. `again` says that it was read just before."""

    @abc.abstractmethod
    def sweep_of_partials(self) -> Sweep: ...

    @abc.abstractmethod
    def running(self, value: Value) -> Value:
        """A scalar, spread over the lanes that a loop's running values have."""

    @abc.abstractmethod
    def within_item(self, kind: Kind, value: Value) -> Value:
        """Bring an item's lanes down to those of the running values."""

    @abc.abstractmethod
    def across_team(self, kind: Kind, value: Value) -> Value:
        """Combine over everything that works on the row."""

    @abc.abstractmethod
    def as_spokesman(self, item: Item) -> Item:
        """The item, valid in just one of the threads that share the row."""

    @abc.abstractmethod
    def record_fault(self, fault: int, failures: Sequence[tuple[Value, Item]]) -> None:
        """Report the fault if any of the values is true for a real element of its item."""

    def group(self) -> Value:
        """This workgroup's number; a second pass starts with the data that the first read last."""
        number = Value("group", (), "u32").to(self.index_type) + self.parameter("first_group")
        return (
            self.parameter("groups") - 1 - number if self.stage == "finish" and self.kernel.formula.revisits else number
        )

    def tile_and_split(self) -> tuple[Value, Value]:
        """Which rows this workgroup has, and which chunk of them. Neighbours get neighbouring memory."""
        group, formula = self.group(), self.kernel.formula
        if not formula.reduces:
            return self.index(0), group
        if not self.kernel.chunked or (self.stage == "finish" and not formula.revisits):
            return group, self.index(0)
        splits = self.parameter("splits")
        if self.schedule.column:
            tiles = self.parameter("groups") // splits
            return group % tiles, group // tiles
        return group // splits, group % splits

    def _chunk(self, total: Value, size: str) -> tuple[Value, Value]:
        """Where this workgroup's part of `total` slots begins and ends. `size` names the parameter with its length."""
        if not self.kernel.chunked:
            return self.index(0), total
        begin = self.split * self.parameter(size)
        return begin, minimum(begin + self.parameter(size), total)

    def fetch(self, values: Values, items: Sequence[Item]) -> None:
        """A chance to start all the loads that the values need, before any is waited for."""

    def _check(self, checks: Sequence[Assertion], items: Sequence[Item], state: State) -> None:
        for fault in sorted({it.fault for it in checks}):
            fails = [it.fails for it in checks if it.fault == fault]
            self.record_fault(fault, [(it, item) for item in items for it in self.evaluate(fails, item, state)])

    def store_all(self, stores: Mapping[int, Value], items: Sequence[Item], state: State = ()) -> None:
        """All loads come before the first store, so that they are in flight together."""
        self.fetch(list(stores.values()), items)
        computed = [self.evaluate(list(stores.values()), item, state) for item in items]
        # Unlike a subclass's, these values keep a single lane if all lanes share them.
        placements: list[tuple] = [
            (operand, item, value, *Nest.evaluate(self, self.arithmetic.placements[operand], item))
            for item, values in zip(items, computed)
            for operand, value in zip(stores, values)
            if operand in self.arithmetic.placements
        ]
        self.builder.compute([value for values in (*computed, *(it[3:] for it in placements)) for value in values])
        checks = (it for operand in stores for it in self.arithmetic.store_checks[operand])
        self._check([it for it in checks if it not in self._outer_checks], items, state)
        for placement in placements:
            self.scatter(*placement)
        if not placements:
            self.store_computed(list(stores), items, computed)

    def store_computed(self, operands: Sequence[int], items: Sequence[Item], computed: Sequence[Values]) -> None:
        for place, (item, values) in enumerate(zip(items, computed)):
            if place and values and self.schedule.lockstep:
                self.builder.barrier()
            for operand, value in zip(operands, values):
                self.store(operand, item, value)

    def field_start(self, field: int, type: str) -> Value:
        return self.parameter("partials") * (field * FIELD_BYTES // DTYPES[type].itemsize)

    def partial_place(self, field: int, type: str, item: Item) -> Place:
        start = self.field_start(field, type)
        first = start + (self.row * self.parameter("splits") + item.at[SPLIT]) * self.row_width
        return Place(self.workspace, type, "vector" if item.width > 1 else "same", lambda lane: first + lane)

    def _states(self, this: Pass, items: Sequence[Item], known: State) -> list[State]:
        if self._reads_partials:
            types = [it.type for it in this.reducer.lift(this.terms)]
            return [
                [
                    self.read(self.partial_place(field, type, item), item).reinterpret(type)
                    for field, type in enumerate(types)
                ]
                for item in items
            ]
        early = self.arithmetic.early_outputs if this is self.arithmetic.passes[-1] else {}
        self.fetch([*this.terms, *early.values()], items)
        if checks := [it for it in this.checks if it not in self._outer_checks]:
            # The loads come before the check's branch, or their indices would stay in registers across it.
            self.builder.compute([it for item in items for it in self.evaluate(this.terms, item, known)])
            self._check(checks, items, known)
        self.store_all(early, items, known)
        return [this.reducer.lift(self.evaluate(this.terms, item, known)) for item in items]

    def _within_thread(self, masks: Masks) -> Over:
        def reduced(kind: Kind, values: Sequence[Value]) -> Value:
            partials = [self.within_item(kind, value) for value in values]
            if kind not in ("add", "mul") and self.repeats_elements:
                return combine(kind, partials)
            pairs = zip(partials, masks)
            return combine(kind, [it if on is None else select(on, it, identity(kind, it.type)) for it, on in pairs])

        return lambda kind, *fields: [reduced(kind, values) for values in fields]

    def fields_across_team(self, kind: Kind, fields: Values) -> list[Value]:
        return [self.across_team(kind, field) for field in fields]

    def _fold_team(self, this: Pass, states: Sequence[State], masks: Masks) -> State:
        within = self._within_thread(masks)
        return this.reducer.fold(states, lambda kind, *fields: self.fields_across_team(kind, within(kind, *fields)))

    def _reduce(self, this: Pass, known: State) -> State:
        """`known` is what the earlier passes gave."""
        reducer = this.reducer

        def turn(items: Sequence[Item], running: Values) -> Values:
            masks = [None if reducer.is_idempotent and self.repeats_elements else item.valid for item in items]
            return reducer.step(running, self._states(this, items, known), masks, self._within_thread(masks))

        start = [self.running(it) for it in reducer.start(reducer.lift(this.terms), self.target)]
        if self.in_registers:
            items = self.resident_items()
            if not reducer.prefers_steps or self.schedule.ragged:  # Steps must meet positions in order.
                return self._fold_team(this, self._states(this, items, known), [item.valid for item in items])
            states = [reducer.finish(turn(items, start))]
        elif self._reads_partials and reducer.needs_order and (self.schedule.ragged or self.schedule.folded):
            # A line's ends are summed up apart from its middle, so the partial results are not in order.
            def fold(items: Sequence[Item], so_far: Values) -> Values:
                within = self._within_thread([None, *(item.valid for item in items)])
                return reducer.fold([so_far, *self._states(this, items, known)], within)

            states = [self.sweep_of_partials()(fold, reducer.finish(start))]
        else:
            is_last = this is self.arithmetic.passes[-1] and not self.arithmetic.late_outputs
            again = bool(known) and is_last and not reducer.needs_order
            sweeps = [self.sweep_of_partials()] if self._reads_partials else self.sweeps(again)
            states = [reducer.finish(sweep(turn, start)) for sweep in sweeps]
        if self.schedule.column and (self.schedule.solo or not self.target.is_gpu):
            return states[0]
        return self._fold_team(this, states, [None] * len(states))

    def _store_outputs(self, stores: Mapping[int, Value], state: State = ()) -> None:
        if self.in_registers:
            self.store_all(stores, self.resident_items(), state)
            return
        for sweep in self.sweeps(again=bool(state)):
            sweep(lambda items, carried: self.store_all(stores, items, state), ())

    def store_partial(self, state: State) -> None:
        item = self.as_spokesman(self.row_item)._replace(at={SPLIT: self.split})
        for field, value in enumerate(state):
            self.write(self.partial_place(field, value.type, item), item, value)

    def compute_row(self) -> None:
        arithmetic = self.arithmetic
        if not arithmetic.passes:
            self._store_outputs(arithmetic.early_outputs)
            return
        state: list[Value] = []
        for this in arithmetic.passes:
            if self.stage == "finish" and self.schedule.merges:
                state += self._states(this, [Item({SPLIT: self.index(0)}, self.row_width)], state)[0]
            else:
                state += self._reduce(this, state)
        if self.stage == "partial":
            self.store_partial(state)
            return
        if arithmetic.late_outputs:
            self._store_outputs(arithmetic.late_outputs, state)
        self.store_results(state)

    def store_results(self, state: State) -> None:
        arithmetic, item = self.arithmetic, self.as_spokesman(self.row_item)
        self._check(self._outer_checks, [item], state)
        is_shared = self.stage == "finish" and arithmetic.late_outputs and arithmetic.results
        self.builder.when(
            self.split.eq(0) if is_shared else None, lambda: self.store_all(arithmetic.results, [item], state)
        )
