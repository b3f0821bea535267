"""Joining tasks that can share one sweep of memory. Each group becomes one kernel."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from .._extents import example, is_plural, magnitude, preferably
from .._faults import FAULTS
from .._graph import PRODUCTS, SCATTERS, Node, postorder, rebuilt
from .._problems import MAX_BINDINGS
from .._revisions import in_force
from .strides import Move, NoStrides, Walk, common_axes, transposition
from .tasks import MAX_COST, MAX_LOADS, Destination, Task, cost_of, loads_of, reframed

# fitted: reductions that need each other share a kernel if their rows suit one workgroup each.
# tallied and chained: they do whenever a row's length allows, with and without tallies. unchained: they never do.
# stepwise: each operation has its own kernel.
Strategy = Literal["fitted", "tallied", "chained", "unchained", "stepwise"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)

_MAX_REDUCTIONS = 16
# Beyond these, a few workgroups would do all the work of a chain while the rest of the device idles.
_SHORT_ROW, _MANY_ROWS, _LONGEST_ROW = 2**15, 64, 2**20
_SHORT_COLUMN, _MANY_COLUMNS, _LONGEST_COLUMN = 2**8, 2**14, 2**13
_SMALL = 2**16


class Unit:
    """A step of the plan. `needs` has all the units that must run before it."""

    def __init__(self) -> None:
        self.needs: set[Unit] = set()


def stable_form(reduction: Node) -> tuple[str, Node] | None:
    """The kind of a sum that can be kept up to date while the reduction that it needs still runs, and that one."""
    term = reduction.args[0]
    if reduction.op != "sum":
        return None
    is_below = term.op == "where" and term.args[0].op == "less" and term.args[0].args[:1] == term.args[1].args
    is_below = is_below and all(
        (it.op, it.detail) == ("constant", "0.0") for it in (term.args[0].args[1], term.args[2])
    )
    power = term.args[1] if is_below else term
    if power.op == "exp_nonpositive" and (shift := power.args[0]).op == "subtract":
        is_own = shift.args[1].op == "max" and shift.args[1].args == shift.args[:1]
        return ("exp_sum_below" if is_below else "exp_sum", shift.args[1]) if is_own else None
    is_second_power = term.op == "power" and (term.args[1].op, term.args[1].detail) == ("constant", "2.0")
    is_square = term.op == "square" or is_second_power or (term.op == "multiply" and term.args[0] is term.args[1])
    if is_square and (gap := term.args[0]).op == "subtract" and (mean := gap.args[1]).op == "divide_by":
        total, count = mean.args
        if total.op == "sum" and total.args == gap.args[:1] and count.op == "number":
            return "centred_squares", total
    return None


def _size(stride: int) -> float:
    return magnitude(stride) if example(stride) > 0 else -magnitude(stride)


class Group(Unit):
    """`passes` has the sweep in which each reduction ends, and `followers` the stable forms among them."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.rows, self.length, self.reduces = task.rows, task.length, task.reduces
        # A matrix product shares its kernel only with maps of its sums.
        self.multiplies = task.value.op in PRODUCTS
        # Scatters share theirs only with each other, and one that adds with none.
        self.scatters, self.accumulates = task.value.op in SCATTERS, task.value.op == "scatter_add"
        self.frames: list[Move] = []
        self.stores: list[tuple[Node, Destination, bool]] = []  # The flag says that there is one value for each row.
        self.members: dict[Node, tuple[Node, Walk]] = {}
        self.passes: dict[Node, int] = {}
        self.followers: dict[Node, tuple[str, Node]] = {}
        self.nodes: dict[Node, None] = {}
        self.band = 1

    @property
    def loads(self) -> list[Node]:
        return [it for it in self.nodes if it.op == "load"]

    @property
    def arrays(self) -> set[int | Node]:
        """The owners of what it reads and writes."""
        return {*(it.detail[0] for it in self.loads), *(target.owner for _, target, _ in self.stores)}

    def _pass_of(self, reduction: Node) -> tuple[int, tuple[str, Node] | None]:
        form = stable_form(reduction)
        if form and form[0] == "centred_squares" and reduction.args[0].args[0].args[1].args[1].detail != self.length:
            form = None
        if form and form[1] in self.passes and form[1] not in self.followers:
            return self.passes[form[1]], form
        return 1 + max((self.passes.get(it, -1) for it in postorder(reduction.args)), default=-1), None

    def add(self, task: Task, per_row: bool) -> None:
        if task.reduces:
            assert isinstance(task.target.owner, Node)
            self.members[task.target.owner] = task.value, task.target.walk
            self.passes[task.value], form = self._pass_of(task.value)
            self.followers |= {task.value: form} if form else {}
        self.frames += [task.frame] * (task.frame not in self.frames and not (per_row and not task.reduces))
        self.stores.append((task.value, task.target, per_row))
        self.nodes |= dict.fromkeys(postorder([task.value]))

    def is_across_columns(self) -> bool:
        def fastest(load: Node) -> tuple[float, bool]:
            """How many elements it reads, and whether its neighbours in memory belong to different rows."""
            weight, count, nearest = 1, 1, (float("inf"), False)
            for extent, stride in reversed(load.detail[1].digits):
                if stride:
                    count, nearest = count * extent, min(nearest, (magnitude(stride), not weight % self.length))
                weight *= extent
            return magnitude(count), nearest[1]

        return max(map(fastest, self.loads), default=(0, False))[1]

    def _may_chain(self, strategy: Strategy) -> bool:
        is_wanted = strategy == "fitted" and preferably(self._fills_a_device, self.is_across_columns())
        return (is_wanted or strategy in ("tallied", "chained")) and self.length <= _LONGEST_ROW

    def _fills_a_device(self, across: bool) -> bool:
        short, many = (_SHORT_COLUMN, _MANY_COLUMNS) if across else (_SHORT_ROW, _MANY_ROWS)
        is_many = self.rows >= many and self.length <= (_LONGEST_COLUMN if across else _LONGEST_ROW)
        return self.length <= short or is_many or self.rows * self.length <= _SMALL

    def _alignment(self, walk: Walk, wanted: Walk) -> Move:
        """The order of a walk's digits that would turn it into the wanted one, if any does."""

        def place(digit: int) -> tuple[int, float]:
            stride, spans = _size(walk.digits[digit][1]), [(_size(it), _size(it * n)) for n, it in wanted.digits]
            within = (n for n, (step, end) in enumerate(spans) if step <= stride < end)
            return next(within, len(wanted.digits)), -stride

        return transposition(tuple(size for size, _ in walk.digits), sorted(range(len(walk.digits)), key=place))

    def _framings(self, task: Task, loads: Sequence[Node]) -> Iterator[tuple[Task, bool]]:
        """The ways to run a task over this group's elements, each with whether it has one value for each row."""
        size = task.rows * task.length
        if task.reduces:
            is_shared = self.reduces and not self.multiplies and task.value.op not in PRODUCTS
            if is_shared and (task.rows, task.length) == (self.rows, self.length):
                yield task, True
            return
        members = [it for it in loads if it.detail[0] in self.members]
        # In rows of one element, what reads the rows' own inputs is taken for a map, as it is at any other length.
        is_map = is_plural(self.length) or not members or not self.nodes.keys().isdisjoint(loads)
        if not self.multiplies and size == self.rows * self.length and is_map:
            per_row, moves = False, [it for it in self.frames if it.source == task.frame.source]
        elif size == self.rows and members:
            per_row, moves = True, []
            task = reframed(task, Move("broadcast", (size, 1), (size, self.length)))
            members = [it for it in loads_of([task.value]) if it.detail[0] in self.members]
        else:
            return
        for move in moves:
            with contextlib.suppress(NoStrides):
                yield reframed(task, move), per_row
        yield task, per_row
        for move in () if per_row or moves else self.frames:  # The rows may be those of a reshaped array.
            # Later maps of its shape are not to take its own frame for the group's order.
            is_turned = sorted(move.detail) != [*move.detail] and in_force("a reshaped map takes its group's frame")
            with contextlib.suppress(NoStrides):
                yield reframed(task, move)._replace(frame=move if is_turned else task.frame), per_row
        for load in members[:1]:
            with contextlib.suppress(NoStrides):
                yield reframed(task, self._alignment(load.detail[1], self.members[load.detail[0]][1])), per_row

    def inlined(self, task: Task) -> Task | None:
        """With this group's reductions in place of their loads, if each row reads only its own."""

        def replace(it: Node) -> Node:
            if it.op == "load" and it.detail[0] in self.members:
                value, walk = self.members[it.detail[0]]
                if it.detail[1] != walk:
                    raise NoStrides
                return value
            return it

        with contextlib.suppress(NoStrides):
            return task._replace(value=rebuilt([task.value], replace)[0])
        return None

    def _cost_with(self, task: Task) -> int:
        """Each sweep has its own copy of what it computes. So has a follower, which on some targets is a sweep."""
        values = [*(value for value, _, _ in self.stores), task.value]
        ends = {*self.passes, *[task.value] * task.reduces}
        after: dict[Node, int] = {}
        sweeps: dict[int, list[Node]] = {}
        for it in postorder(values):
            after[it] = max((after[arg] + (arg in ends) for arg in it.args), default=0)
        for value in values:
            sweeps.setdefault(after[value], []).extend(value.args if value in ends else [value])
        computed = (postorder(roots, lambda it: () if it in ends else it.args) for roots in sweeps.values())
        return sum(cost_of(it) for nodes in computed for it in nodes if it not in ends)

    def has_room(self, task: Task) -> bool:
        nodes = self.nodes | dict.fromkeys(postorder([task.value]))
        loads = [it.detail for it in nodes if it.op == "load"]
        targets = [task.target, *(target for _, target, _ in self.stores)]
        arrays = {source for source, _ in loads if source.op != "iota"} | {it.owner for it in targets}
        reductions = len(self.members) + task.reduces
        bindings = MAX_BINDINGS - any(it.op in FAULTS for it in nodes)
        try:
            common_axes([*(walk for _, walk in loads), *(it.walk for it in targets)], self.rows, self.length)
        except NoStrides:
            return False
        # Most reductions are never stored. If more are, some inputs share a binding.
        return (
            len(arrays) - reductions <= bindings
            and len({it.owner for it in targets}) < bindings
            and reductions <= _MAX_REDUCTIONS
            and len(loads) + len(targets) - reductions <= 3 * MAX_LOADS // 2
            and self._cost_with(task) <= 3 * MAX_COST // 2
        )

    def reads_only_for(self, result: Node, source: Node) -> bool:
        """Whether nothing else needs the source. Then only the thread that stores a row's result uses what it read."""
        others = [*self.passes, *(value for value, _, per_row in self.stores if not per_row or value is not result)]
        return not self.multiplies and all(it.detail[0] is not source for it in loads_of(others))

    def stores_any(self, loads: Sequence[Node]) -> bool:
        """Whether one of them reads what this group writes to memory, which only a later kernel may."""
        sources = {it.detail[0] for it in loads}
        return any(target.owner in sources and target.owner not in self.members for _, target, _ in self.stores)

    def joined(self, task: Task, loads: Sequence[Node], strategy: Strategy) -> bool:
        """Add the task if it fits and gains something here."""
        if self.stores_any(loads) or self.scatters != (task.value.op in SCATTERS):
            return False
        if self.accumulates or task.value.op == "scatter_add":
            return False
        needs_this = any(it.detail[0] in self.members for it in loads)
        is_alike = any(it == task.frame if task.reduces else it.source == task.frame.source for it in self.frames)
        for framed, per_row in self._framings(task, loads):
            if (inlined := self.inlined(framed)) is None:
                continue
            gains = needs_this or is_alike or not self.nodes.keys().isdisjoint(loads_of([framed.value]))
            chains = task.reduces and self._pass_of(inlined.value)[0] > 0
            if gains and (not chains or self._may_chain(strategy)) and self.has_room(inlined):
                self.add(inlined, per_row)
                return True
        return False
