"""From a Graph to a Plan: which values are stored, which share a kernel, and in what order the kernels run."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from .._arrays import View, bits_dtype, dense, dtype_name, shape_text
from .._errors import InvalidArgument
from .._graph import REDUCERS, SCATTERS, Node, fields, held_as, input_node, node, postorder, shapes
from .._problems import POSITION, Fallback, Operand, Plan, Problem, problem
from .._revisions import in_force
from .channel_groups import ChannelGroups
from .checks import with_checks_placed
from .expansion import expanded, selected
from .folding import Fold, breaks_vectors, folded, folds, in_parts
from .formulas import problem_of
from .groups import STRATEGIES, Group, Strategy, Unit
from .joining import awaited, join, updates_together
from .launches import share_launches
from .orders import Orders
from .scatters import Homes, StillRead
from .standalone import Standalone, attention_unit, attention_view, has_whole_strides, made_with, standalone_problems
from .strides import Move, NoStrides, Walk, moved, strides_over, walk_of
from .tasks import ORDERED, STANDALONE, Destination, Task, Tasks, Unaligned, loads_of

# A larger plan takes too long to make several times.
_FEW_KERNELS = 8


class Request(NamedTuple):
    """`aliases` pairs each given output with the inputs that are the same array. `layouts` may fix new outputs'.

    A temporary that has the shape of one of the `images` gets its order of axes too. The `kept` nodes are stored.
    A plan that `spares_launches` repeats some work to have fewer kernels. One that `gathers_freely` is for a device
    whose lanes each load from a place of their own.
    """

    results: tuple[Node, ...]
    aliases: tuple[tuple[int, int], ...] = ()
    strategy: Strategy = "fitted"
    layouts: tuple[View | None, ...] = ()
    images: tuple[View, ...] = ()
    kept: tuple[Node, ...] = ()
    spares_launches: bool = False
    gathers_freely: bool = False


def _copy(source: View, source_array: int, target: View, target_array: int) -> list[Problem]:
    problems = []
    for dtype, offset in fields(source.dtype):
        ends = [it._replace(dtype=bits_dtype(dtype), offset=it.offset + offset) for it in (source, target)]
        operands = [
            Operand("source", "input", ends[0], source_array),
            Operand("target", "output", ends[1], target_array),
        ]
        problems.append(problem("memory.copy", source.shape, operands, light=True))
    return problems


def _parts(value: Node, walk: Walk) -> Iterator[tuple[Node, Walk]]:
    """A concatenation, perhaps reshaped or converted, is stored part by part."""
    inner, casts = value, []
    while inner.op in ("reshape", "astype"):
        casts += [inner.dtype] * (inner.op == "astype")
        inner = inner.args[0]
    if inner.op == "concatenate":
        whole, pieces = shapes.whole(inner.shape), shapes.piece_ranges(inner.args, inner.detail)
        with contextlib.suppress(NoStrides):
            ranges = [shapes.replaced(whole, inner.detail, it) for it in pieces]
            walks = [moved(walk, Move("slice", inner.shape, it.shape, own)) for it, own in zip(inner.args, ranges)]
            for part, own_walk in zip(inner.args, walks):
                strides_over(own_walk, part.shape)
            for part, own_walk in zip(inner.args, walks):
                for dtype in reversed(casts):
                    part = node("astype", dtype, part)
                yield from _parts(part, own_walk)
            return
    yield value, walk


def _stored_type(it: Node) -> np.dtype:
    """A narrow float keeps the bits that it has as an intermediate, unless it has been rounded."""
    shown = shapes.viewed(it)
    while shown.op in ("max", "min", "top_k"):
        shown = shapes.viewed(shown.args[0])
    return it.dtype if shown.op in ("input", "astype", "view", "attention", *SCATTERS) else held_as(it.dtype)


class _Partition:
    """`copied` has the inputs that kernels cannot read as they are. `splits` stores concatenated results by parts.

    `checks` are stored though nothing reads them. The scatters in `copying` start from a copy.
    """

    def __init__(
        self,
        request: Request,
        inputs: tuple[View, ...],
        outputs: tuple[View, ...],
        copied: set[int],
        checks: Sequence[Node],
        splits: bool = True,
        fold: Fold | None = None,
        copying: Collection[Node] = (),
    ) -> None:
        self._request, self._inputs, self._outputs = request, inputs, outputs
        self._arrays = [*inputs, *outputs]
        self._before: list[Problem] = []
        self._after: list[Problem] = []
        self._stored: dict[Node, int] = {}
        self._read = {n: self._copy_in(n) if n in copied else n for n in range(len(inputs))}
        self._written = {n: self._copy_out(n) if self._arrays[n].blocks else n for n in self._output_numbers}
        self._images: set[Node] = set()
        self._homes, self._overwritten = Homes(copying), set[Node]()
        self._orders = Orders(self._view_of)
        self._tasks = Tasks(self._view_of, self._orders, request.strategy == "stepwise", request.kept)
        self._originals: dict[Node, Node] = {}
        self._units: list[Unit] = []
        self._makers: dict[Node, list[Unit]] = {}
        self._group(*self._make_tasks(self._result_targets(checks, splits, fold)))

    @property
    def _output_numbers(self) -> range:
        return range(len(self._inputs), len(self._inputs) + len(self._outputs))

    def _temporary(self, view: View) -> int:
        self._arrays.append(view)
        return len(self._arrays) - 1

    def _copy_in(self, array: int) -> int:
        view = self._arrays[array]
        plain = dense(view.shape, np.dtype([("", it) for it, _ in fields(view.dtype)], align=True))
        copy = self._temporary(plain if view.dtype.names else dense(view.shape, view.dtype))
        for field in range(len(fields(view.dtype))):
            self._before += _copy(_field(view, field), array, _field(self._arrays[copy], field), copy)
        return copy

    def _copy_out(self, array: int) -> int:
        view = self._arrays[array]
        copy = self._temporary(dense(view.shape, view.dtype) if view.blocks else view.rebased())
        self._after += _copy(self._arrays[copy], copy, view, array)
        return copy

    def _view_of(self, it: Node) -> View:
        if it.op == "input":
            return _field(self._arrays[self._read[it.detail[0]]], it.detail[1] or 0)
        if it in self._homes:
            return self._homes[it].view
        if it in self._stored:
            return self._arrays[self._stored[it]]
        if it.op == "iota":
            return dense(it.shape, POSITION)
        if it.op == "attention":
            return attention_view(it)
        if order := memory_order(it.shape, self._request.images) or _convolved_order(it, self._request.images):
            return dense(it.shape, _stored_type(it), order)
        if it in self._images:
            return dense(it.shape, _stored_type(it), self._orders.of(it))
        is_free = it.op not in (*REDUCERS, "reshape", "tally") and self._request.strategy != "stepwise"
        return dense(it.shape, _stored_type(it), memory_order(it.shape, self._inputs) if is_free else None)

    def _array_of(self, owner: int | Node) -> tuple[int | None, View]:
        if isinstance(owner, int):
            return self._written[owner], self._arrays[self._written[owner]]
        if owner.op in ("input", "iota"):
            return self._read[owner.detail[0]] if owner.op == "input" else None, self._view_of(owner)
        if owner in self._homes and (shared := self._homes[owner].owner) is not owner:
            return self._array_of(shared)[0], self._view_of(owner)
        if owner not in self._stored:
            self._stored[owner] = self._temporary(self._view_of(owner))
        return self._stored[owner], self._view_of(owner)

    def _result_targets(
        self, checks: Sequence[Node], splits: bool, fold: Fold | None
    ) -> list[tuple[Node, Destination]]:
        values, targets = [], []
        for result, array in zip(self._request.results, self._output_numbers):
            for place, value in enumerate(result.args if result.op == "record" else [result]):
                view = _field(self._arrays[self._written[array]], place)
                value = shapes.broadcast(value, view.shape)
                value = in_parts(value, fold) if fold else value
                for part, walk in (
                    (_parts(value, walk_of(view)) if splits else [(value, walk_of(view))]) if view.size else ()
                ):
                    values.append(part)
                    targets.append(Destination(array, walk, view.dtype))
        for check in checks:
            array = self._temporary(view := dense(check.shape, check.dtype))
            self._written[array] = array
            values.append(check)
            targets.append(Destination(array, walk_of(view), view.dtype))
        values = folded(expanded(values), fold) if fold else expanded(values)
        if self._request.strategy != "stepwise":
            values = self._regrouped(selected(values))
            self._images = self._orders.images(values)
        pairs = list(zip(values, targets))
        used = {arg for it in postorder(value for value, _ in pairs) for arg in it.args}
        in_place = {len(self._inputs) + output for output, _ in self._request.aliases}
        for value, target in list(pairs):  # A standalone kernel writes straight into its output.
            is_exact = _stored_type(value) == value.dtype or (value.op == "cumsum" and value not in used)
            is_whole = (view := self._array_of(target.owner)[1]).shape == value.shape and not view.dtype.names
            if (
                (value.op in ORDERED or (value.op == "attention" and has_whole_strides(view)))
                and is_exact
                and is_whole
                and value not in self._stored
                and target.owner not in in_place
            ):
                self._stored[value] = self._written[target.owner]  # type: ignore[index]
                pairs.remove((value, target))
        return self._with_homes(pairs)

    def _regrouped(self, values: list[Node]) -> list[Node]:
        if self._request.strategy != "fitted" or not in_force("groups of a few channels are summed by channel"):
            return values
        groups = ChannelGroups(values, self._orders)
        self._tasks.keep([*groups.tables, *(groups.new.get(it, it) for it in self._request.kept)])
        self._originals = {new: old for old, new in groups.new.items()}
        return [groups.new[it] for it in values]

    def _aliases_of(self, array: int) -> dict[Node, View]:
        """The inputs that are the same array as an output."""
        places = (place for output, place in self._request.aliases if len(self._inputs) + output == array)
        return {input_node(it, self._inputs[it].dtype, self._inputs[it].shape): self._inputs[it] for it in places}

    def _with_homes(self, pairs: list[tuple[Node, Destination]]) -> list[tuple[Node, Destination]]:
        """Without the results that scatters write straight into their outputs. Those in place choose first."""
        values = [*self._stored, *(value for value, _ in pairs)]
        written = [(value, target) for value, target in pairs if shapes.viewed(value).op in SCATTERS]
        for value, target in sorted(written, key=lambda it: not self._aliases_of(cast(int, it[1].owner))):
            array = cast(int, target.owner)
            if self._homes.in_output(value, array, self._array_of(array)[1], self._aliases_of(array)):
                pairs.remove((value, target))
        self._homes.in_temporaries(values, self._view_of)
        self._overwritten.update(*(it.overwritten for it in self._homes.values()))
        return pairs

    def _own_tasks(self, it: Node) -> list[Task]:
        view = self._view_of(it)
        if it in self._homes:
            first = [] if self._homes[it].overwritten else self._tasks_by_parts(it.args[0], it)
            return [*first, self._tasks.write(it, self._overwritten)]
        if it.op != "concatenate":
            return [self._tasks.make(it, Destination(it, walk_of(view), view.dtype), is_own=True)]
        return self._tasks_by_parts(it, it)

    def _tasks_by_parts(self, value: Node, owner: Node) -> list[Task]:
        parts = _parts(value, walk_of(view := self._view_of(owner)))
        return [self._tasks.make(part, Destination(owner, walk, view.dtype), is_own=False) for part, walk in parts]

    def _needed(self, it: Node, work: list[Task] | Standalone) -> list[Node]:
        if isinstance(work, Standalone):
            return work.sources
        return [*(self._homes[it].overwritten if it in self._homes else ()), *_sources(work)]

    def _standalone(self, it: Node) -> Standalone:
        """Its input is read where it is, if strides reach it."""
        if it.op == "attention":
            return attention_unit(it, self._view_of)
        (x,) = it.args
        if it.op == "cumsum" and x.op == "astype" and x.dtype.itemsize == 8 and x.args[0].dtype.kind in "biu":
            x = x.args[0] if x.dtype.kind in "iu" else x
        shown = shapes.viewed(x)
        if shown.op == "input" or shown.op in (*REDUCERS, *STANDALONE):
            load = self._tasks.make(x, Destination(x, walk_of(dense(x.shape, POSITION)), x.dtype), is_own=False).value
            with contextlib.suppress(NoStrides):
                strides_over(load.detail[1], x.shape)
                return Standalone(it, [load.detail])
        copy = node("positive", x.dtype, x) if x.op in ("iota", "scalar", "constant") else x
        return Standalone(it, [(copy, walk_of(self._view_of(copy)))])

    def _make_tasks(
        self, results: Sequence[tuple[Node, Destination]]
    ) -> tuple[dict[Node, list[Task] | Standalone], list[Task]]:
        written = [it for it, home in self._homes.items() if isinstance(home.owner, int)]
        request, values = self._request, [*(value for value, _ in results), *written]
        self._tasks.store_costly_terms(
            values, request.spares_launches, request.spares_launches or request.gathers_freely
        )
        last = [self._tasks.make(value, target, is_own=False) for value, target in results]
        stored: dict[Node, list[Task] | Standalone] = {}

        def sources(it: Node) -> list[Node]:
            if it.op in ("input", "iota"):
                return []
            work = stored[it] = self._standalone(it) if it.op in STANDALONE else self._own_tasks(it)
            return self._needed(it, work)

        order = [it for it in postorder([*self._stored, *written, *_sources(last)], sources) if it in stored]
        # What needs nothing comes first, so that sweeps which can run side by side meet in one group.
        levels: dict[Node, int] = {}
        inner: set[Node] = set()
        for it in order:
            needed = self._needed(it, stored[it])
            levels[it] = 1 + max((levels.get(source, 0) for source in needed), default=0)
            inner.update(needed)
        # A sum down the columns that only results need waits for the sweeps along the rows, which may tally it.
        for it in order:
            if it not in inner and it.op == "sum" and len(it.shape) - 1 not in it.detail[0]:
                levels[it] = len(order) + 1
        return {it: stored[it] for it in sorted(order, key=levels.__getitem__)}, last

    def _group(self, stored: dict[Node, list[Task] | Standalone], last: Sequence[Task]) -> None:
        strategy = self._request.strategy
        early = awaited([*(task for work in stored.values() if isinstance(work, list) for task in work), *last])
        for it, work in stored.items():
            if not isinstance(work, Standalone):
                overwritten = self._homes[it].overwritten if it in self._homes else ()
                makers = [maker for old in overwritten for maker in self._makers.get(old, ())]
                for task in work:
                    after = makers if task.value.op in SCATTERS else ()
                    makers.append(join(task, self._units, self._makers, early, strategy, after))
                self._makers[it] = makers[-len(work) :]
            elif it not in self._makers:
                for maker in (maker for source in work.sources for maker in self._makers.get(source, ())):
                    work.needs |= {maker, *maker.needs}
                self._units.append(work)
                self._makers |= {each: [work] for each in made_with(it)}
        updated = {it for array in self._output_numbers for it in self._aliases_of(array)}
        is_ordered = len(updated) > 1 and in_force("inputs are updated in place")
        for task, arrays in updates_together(last, updated) if is_ordered else ((it, set()) for it in last):
            join(task, self._units, self._makers, early, strategy, arrays=arrays)
        readers: dict[Node, set[Unit]] = {}
        for unit in self._units if self._overwritten else ():
            for source, _ in self._reads(unit):
                readers.setdefault(source, set()).add(unit)
        self._homes.wait_for_readers(self._units, self._makers, readers)
        if self._request.spares_launches:
            share_launches(self._units)
        self._units.sort(key=lambda unit: len(unit.needs))

    def _reads(self, unit: Unit) -> list[tuple[Node, Walk]]:
        return [it.detail for it in unit.loads] if isinstance(unit, Group) else [*unit.reads]  # type: ignore[attr-defined]

    def _users(self) -> dict[int, set[Unit]]:
        """The units that read each input's array, or write each output's."""
        users = collections.defaultdict(set)
        for unit in self._units:
            read = (self._read[it.detail[0]] for it, _ in self._reads(unit) if it.op == "input")
            for array in (*read, *(it.owner for _, it, _ in getattr(unit, "stores", ()))):
                users[array].add(unit)
        return users

    def _is_safe_in_place(self, output: int, array: int, users: set[Unit]) -> bool:
        """Each element must be read for the last time by the thread that then overwrites it."""
        shift, is_written = self._arrays[output].offset - self._arrays[array].offset, False
        for unit in filter(users.__contains__, self._units):
            found = [it for it in self._reads(unit) if it[0].op == "input" and self._read[it[0].detail[0]] == array]
            reads = {walk for _, walk in found}
            stores = [it for it in getattr(unit, "stores", ()) if it[1].owner == output]
            own = {
                target.walk._replace(offset=target.walk.offset - shift)
                for value, target, per_row in stores
                if not per_row or all(cast(Group, unit).reads_only_for(value, it) for it, _ in found)
            }
            if reads and (is_written or (stores and (self._arrays[array].dtype.names or not reads <= own))):
                return False
            is_written = is_written or bool(stores)
        return True

    def plan(self) -> Plan:
        users = self._users() if self._request.aliases else {}
        for output, array in self._request.aliases:
            output += len(self._inputs)
            if self._written[output] == output and not self._is_safe_in_place(
                output, array, users[output] | users[array]
            ):
                shift, self._written[output] = self._arrays[output].bounds()[0], self._copy_out(output)
                for unit in self._units:
                    for place, (value, target, per_row) in enumerate(getattr(unit, "stores", ())):
                        if target.owner == output:
                            walk = target.walk._replace(offset=target.walk.offset - shift)
                            unit.stores[place] = value, target._replace(walk=walk), per_row  # type: ignore[attr-defined]
        problems, read = list(self._before), {source for unit in self._units for source, _ in self._reads(unit)}
        read.update(self._homes)
        for unit in self._units:
            if isinstance(unit, Standalone):
                problems += standalone_problems(unit, self._array_of)
            elif isinstance(unit, Group):
                stores = [it for it in unit.stores if isinstance(it[1].owner, int) or it[1].owner in read]
                problems.append(problem_of(unit, stores, self._array_of, self._request.strategy == "stepwise"))
        temporaries = tuple(self._arrays[self._output_numbers.stop :])
        contents = tuple((array, self._originals.get(it, it)) for it, array in self._stored.items())
        return Plan(self._outputs, (*problems, *self._after), temporaries, contents=contents)


def _field(view: View, place: int) -> View:
    dtype, offset = fields(view.dtype)[place]
    return view._replace(dtype=dtype, offset=view.offset + offset)


def _sources(tasks: Sequence[Task]) -> list[Node]:
    return [it.detail[0] for it in loads_of([task.value for task in tasks])]


def memory_order(shape: tuple[int, ...], inputs: Sequence[View]) -> tuple[int, ...] | None:
    """A new array follows the first input of its shape."""
    return next((view.order() for view in inputs if view.shape == shape), None)


def _convolved_order(it: Node, images: Sequence[View]) -> tuple[int, ...] | None:
    """A convolution's sums have two axes for their image's channels, by groups, and keep the axes that they reduce."""
    rank = len(it.shape) // 2
    if it.op != "dot" or rank < 3 or any(extent != 1 for extent in it.shape[rank + 1 :]):
        return None
    order = memory_order((it.shape[0], it.shape[1] * it.shape[2], *it.shape[3 : rank + 1]), images)
    own = (each for axis in order or () for each in ((1, 2) if axis == 1 else (axis + (axis > 1),)))
    return order and (*own, *range(rank + 1, len(it.shape)))


def _output(result: Node, given: View | None, inputs: Sequence[View]) -> View:
    if given is None:
        return dense(result.shape, result.dtype, memory_order(result.shape, inputs))
    if (given.shape, given.dtype) != (result.shape, result.dtype):
        found, wanted = (f"shape {shape_text(it.shape)} and type {dtype_name(it.dtype)}" for it in (given, result))
        raise InvalidArgument(f"out has {found}, but the result has {wanted}")
    return given


def _breaks_vectors(join: Node) -> bool:
    return join.detail == len(join.shape) - 1 and breaks_vectors([part.shape[-1] for part in join.args])


def _attempt(*arguments: Any, **options: Any) -> _Partition:
    """Scatters write in place, unless that turns out to be too early."""
    copying: set[Node] = set()
    while True:
        try:
            return _Partition(*arguments, **options, copying=copying)  # type: ignore[misc]
        except StillRead as error:
            copying.update(error.args)


def _fewest_kernels(attempt: Callable[..., _Partition], request: Request) -> Plan:
    """Two other forms of the graph may save a kernel: results not stored by parts, and rows folded to one length."""
    plans = [attempt().plan()]
    if request.strategy == "stepwise" or not 1 < len(plans[0].problems) <= _FEW_KERNELS:
        return plans[0]
    joins = [it for it in postorder(request.results) if it.op == "concatenate"]
    if joins and not any(map(_breaks_vectors, joins)):
        plans.append(attempt(splits=False).plan())
    plans += [attempt(fold=it).plan() for it in folds(plans[0].problems, request.results, request.strategy == "fitted")]
    return min(plans, key=lambda it: len(it.problems))


def restated(results: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """Some of the nodes beneath the results, in the form in which a plan stores them."""
    return selected(expanded(with_checks_placed(results, False, nodes)[0]))[len(results) :]


def partition(request: Request, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    """The rule of a fused function."""
    given = [out or layout for out, layout in zip(outs, request.layouts or outs)]
    outputs = tuple(_output(result, out, inputs) for result, out in zip(request.results, given))
    copied = {place for place, view in enumerate(inputs) if view.blocks}
    following = STRATEGIES[STRATEGIES.index(request.strategy) + 1 :]
    results, checks = with_checks_placed(request.results, apart=request.strategy == "stepwise")
    kept = restated(request.results, request.kept) if request.kept else ()
    placed = request._replace(results=results, kept=tuple(kept))
    while True:
        try:
            plan = _fewest_kernels(functools.partial(_attempt, placed, inputs, outputs, copied, checks), placed)
            fallback = Fallback(partition, request._replace(strategy=following[0])) if following else None
            return plan._replace(fallback=fallback, results=request.results)
        except Unaligned as error:
            copied.add(error.args[0].detail[0])
