"""Each value that must be in memory as one expression of single elements, with the views pushed down to its loads.

In such an expression a `load` has the detail (source, walk), and an argument if a gather moves it. A scatter is
always the last step. Its arguments are the value, how many elements further on that goes, and whether it is written.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Shape, View
from .._extents import example, span
from .._graph import (
    APPROXIMATE,
    OPERATIONS,
    REDUCERS,
    SCATTERS,
    VIEWS,
    Node,
    common_shape,
    node,
    postorder,
    rebuilt,
    shapes,
)
from .._revisions import in_force
from .counters import derived_numbers
from .expansion import BOOL, INDEX, UNSIGNED, number
from .factors import stored_factors
from .orders import Orders
from .resampling import resampled_lines
from .strides import Move, NoStrides, Walk, common_axes, moved, transposition, walk_of
from .vectors import multiplied_vectors

# Bounds the compile time, in the units of `Operation.cost`.
MAX_COST = 500
MAX_LOADS = 32
# Leaves bindings for the outputs. The results of reductions are counted apart, since one kernel often has them all.
MAX_ARRAYS = 12
# A value that is needed at more places than this is computed once, and stored.
MAX_PATHS = 4
# So is one that is seen through more gathers than this, since each gather's index goes through all the later ones.
MAX_PICKS = 5

NUMBERS = ("scalar", "number", "constant")
ORDERED = ("cumsum", "top_k", "top_k_indices")
# These have kernels of their own, which no other work joins.
STANDALONE = (*ORDERED, "attention")
_ALWAYS_STORED = (*REDUCERS, *STANDALONE, *SCATTERS, "concatenate")

Path = tuple[Move, ...]
Use = tuple[Node, Path]


class Unaligned(Exception):
    """A gather reads an input whose elements are not a whole number of elements apart."""


class Destination(NamedTuple):
    """Where a value goes: a place in one of the plan's arrays, by its number, or in a stored node's."""

    owner: int | Node
    walk: Walk
    dtype: np.dtype


class Task(NamedTuple):
    """`value` for each of `rows` times `length` elements. A reduction has one result for each row; a map has one row.

    `frame` is the transposition that put the reduced axes last; its source is the shape that the task runs over.
    """

    value: Node
    target: Destination
    rows: int
    length: int
    frame: Move
    reduces: bool


def cost_of(it: Node) -> int:
    if it.op in VIEWS or not it.args:
        return 0
    is_fixed_power = it.op == "power" and it.args[1].op == "constant"
    if is_fixed_power or it.op not in OPERATIONS:
        return 3
    # The series of f64 are longer.
    return OPERATIONS[it.op].cost * (2 if it.dtype.itemsize == 8 and it.op in APPROXIMATE else 1)


def loads_of(values: Sequence[Node]) -> list[Node]:
    return [it for it in postorder(values) if it.op == "load"]


def reframed(task: Task, move: Move) -> Task:
    """The same work in another order."""

    def replace(it: Node) -> Node:
        if it.op != "load":
            return it
        return node("load", it.dtype, *it.args, detail=(it.detail[0], moved(it.detail[1], move)))

    (value,) = rebuilt([task.value], replace)
    return task._replace(value=value, target=task.target._replace(walk=moved(task.target.walk, move)))


def _leaves_alone(move: Move, x: Node) -> bool:
    """Whether it moves elements only along axes over which `x` is broadcast."""
    own = (1,) * (len(move.source) - len(x.shape)) + x.shape
    if move.op == "slice":
        return all(extent == 1 or kept == span(extent) for extent, kept in zip(own, move.detail))
    return move.op == "pick" and own[move.detail[0]] == 1


def _spread(x: Node, shape: Shape, path: Path) -> Use:
    while path and path[0].source == shape != x.shape and _leaves_alone(path[0], x):
        if not in_force("views that a broadcast hides are not counted"):
            break
        shape, path = path[0].shape, path[1:]
    return x, (path if x.shape == shape or x.op in NUMBERS else (Move("broadcast", x.shape, shape), *path))


def _operands(it: Node, path: Path) -> list[Use]:
    if it.op == "reshape":
        return [(it.args[0], path)]
    if it.op in VIEWS:
        return [(it.args[0], (Move(it.op, it.args[0].shape, it.shape, it.detail), *path))]
    if it.op == "pick":
        index = _spread(it.args[1], it.shape, path)
        return [index, (it.args[0], (Move("pick", it.args[0].shape, it.shape, (it.detail, index)), *path))]
    return [_spread(arg, it.shape, path) for arg in it.args]


def _regroups(it: Node) -> bool:
    """Only such a reshape can make strides fail."""
    return it.op == "reshape" and [n for n in it.shape if n != 1] != [n for n in it.args[0].shape if n != 1]


class Tasks:
    """Makes tasks, and decides on the way which further nodes are stored.

    `view_of` tells how a stored node or an input lies in memory. `stepwise` stores every node, and keeps each
    formula the same whatever the extents. The `kept` nodes are stored in any case.
    """

    def __init__(self, view_of: Callable[[Node], View], orders: Orders, stepwise: bool, kept: Iterable[Node]) -> None:
        self._view_of, self._orders, self._stepwise = view_of, orders, stepwise
        self._cuts = set(kept)
        self._ranks: dict[Node, int] = {}

    def keep(self, nodes: Iterable[Node]) -> None:
        self._cuts.update(nodes)

    def _is_loaded(self, it: Node, root: Node | None) -> bool:
        if it.op in ("input", "iota"):
            return True
        is_stored = it.op in _ALWAYS_STORED or it in self._cuts or (self._stepwise and it.op not in VIEWS)
        return is_stored and it is not root and it.op not in NUMBERS

    def store_costly_terms(self, values: Sequence[Node], spares_launches: bool, gathers_freely: bool) -> None:
        """What is reduced and also used again would be computed in each sweep, so a long chain is stored."""
        if in_force("a vector that a matrix multiplies is stored"):
            self._cuts |= multiplied_vectors(values, lambda it: self._is_loaded(it, None), spares_launches)
        if in_force("resampled lines are stored"):
            self._cuts |= resampled_lines(values, lambda it: self._is_loaded(it, None), self._orders, gathers_freely)
        if in_force("numbers that follow from a count are stored"):
            self._cuts |= derived_numbers(values)
        self._cuts |= stored_factors(values, lambda it: self._is_loaded(it, None))
        order = list(postorder(values))
        users = collections.Counter(arg for it in order for arg in set(it.args))
        reduced = {it.args[0] for it in order if it.op in REDUCERS}
        chains: dict[Node, int] = {}
        for it in order:
            chains[it] = cost_of(it) + max((chains[arg] for arg in it.args), default=0)
            if it in reduced and users[it] > 1 and chains[it] > MAX_COST // 2 and it.op not in VIEWS:
                self._cuts.add(it)
            if self._is_loaded(it, None):
                chains[it] = 0

    def _rank(self, it: Node) -> int:
        """Higher than its arguments', and highest for the shallowest of them.

        Walking down by rank finishes the terms of a long sum before it goes on, so a cut leaves only the sum so far.
        """

        def unranked(above: Node) -> list[Node]:
            return sorted((arg for arg in above.args if arg not in self._ranks), key=lambda arg: -arg.depth)

        for each in () if it in self._ranks else postorder([it], unranked):
            self._ranks[each] = len(self._ranks)
        return self._ranks[it]

    def _best_stop(self, uses: Sequence[Use], root: Node | None, stop: float = math.inf) -> int | None:
        """Walk down from the top, and from step `stop` on, store whatever is left.

        Without one, gives None if the task is within the limits, and else the late step at which the least is left.
        """
        paths: dict[Node, set[Path]] = {}
        waiting: list[tuple[int, Node]] = []
        cost, loads, arrays, totals = 0, set[Use](), set[Node](), set[Node]()
        left: dict[int, int] = {}
        is_full = False
        locates = root is not None and root.op in ("argmin", "argmax")  # Its own position reads no memory.
        most_loads = MAX_LOADS + (locates and in_force("short rows of all pairs are spelt out"))

        def add(it: Node, path: Path) -> None:
            if self._is_loaded(it, root):
                loads.add((it, path))
                (totals if it.op in REDUCERS else arrays).update([it] * (it.op != "iota"))
            elif it.op not in NUMBERS:
                if it not in paths:
                    heapq.heappush(waiting, (-self._rank(it), it))
                paths.setdefault(it, set()).add(path)

        def is_over(more_loads: int = 0, more_arrays: int = 0) -> bool:
            most_arrays = max(len(arrays) + more_arrays, len(totals))
            return cost > MAX_COST or len(loads) + more_loads > most_loads or most_arrays > MAX_ARRAYS

        for use in uses:
            add(*use)
        for step in itertools.count():
            if not waiting or (is_over() and stop == math.inf and left):
                break
            if cost and not is_full:
                shown = {shapes.viewed(it) for _, it in waiting}
                is_full = bool(left) and is_over(sum(len(paths[it]) for _, it in waiting), len(shown - arrays))
                left |= (
                    {} if is_full else {step: sum(example(it.size) for it in shown if not self._is_loaded(it, root))}
                )
            it = heapq.heappop(waiting)[1]
            if it.op not in (*VIEWS, "pick") and it is not root:
                picks = max(sum(move.op == "pick" for move in path) for path in paths[it])
                if len(paths[it]) > MAX_PATHS or picks > MAX_PICKS or step >= stop:
                    self._cuts.add(it)
            if self._is_loaded(it, root):
                following: Iterable[Use] = [(it, path) for path in paths[it]]
            else:
                cost += cost_of(it) * len(paths[it])
                following = itertools.chain(*(_operands(it, path) for path in paths[it]))
            for use in following:
                add(*use)
        late = list(left)[len(left) // 2 :]
        return min(reversed(late), key=left.__getitem__) if late and is_over() else None

    def _load(self, source: Node, path: Path, built: dict[Use, Node]) -> Node:
        view = self._view_of(source)
        walk = walk_of(view)
        for move in path:
            walk = moved(walk, move)
        lookups = [it for it in walk.lookups if it[2] or self._stepwise]
        if lookups and any(step % view.dtype.itemsize for step in (view.offset, *view.strides)):
            raise Unaligned(source)
        distance: list[Node] = []
        for index, _, stride in lookups:
            step = node("multiply", INDEX, built[index], number(stride // view.dtype.itemsize))
            distance = [node("add", INDEX, *distance, step) if distance else step]
        walk = walk._replace(lookups=tuple((None, extent, stride) for _, extent, stride in lookups))
        return node("load", source.dtype, *distance, detail=(source, walk))

    def _pushed(self, uses: Sequence[Use], root: Node | None, reshapes: list[Node]) -> list[Node]:
        def operands(use: Use) -> list[Use]:
            if self._is_loaded(use[0], root):
                return []
            reshapes.extend([use[0]] * (_regroups(use[0]) and use[0] is not root))
            return _operands(*use)

        built: dict[Use, Node] = {}
        for use in postorder(uses, operands):
            it, path = use
            if self._is_loaded(it, root):
                built[use] = self._load(it, path, built)
            elif it.op in NUMBERS:
                built[use] = it
            else:
                args = [built[operand] for operand in _operands(it, path)]
                built[use] = args[-1] if it.op in (*VIEWS, "pick") else node(it.op, it.dtype, *args)
        return [built[use] for use in uses]

    def _fitted(self, uses: Sequence[Use], root: Node | None, target: Walk, rows: int, length: int) -> list[Node]:
        """The uses as expressions of one kernel, once enough of what they need is stored."""
        if (stop := self._best_stop(uses, root)) is not None:
            self._best_stop(uses, root, stop)
        while True:
            reshapes: list[Node] = []
            try:
                args = self._pushed(uses, root, reshapes)
                common_axes([target, *(it.detail[1] for it in loads_of(args))], rows, length)
            except NoStrides:
                self._cuts.add(reshapes[-1])
            else:
                return args

    def make(self, value: Node, target: Destination, is_own: bool) -> Task:
        """`is_own` says that `value` is the stored node that `target` belongs to, and is not to be loaded."""
        root, reduces = (value if is_own else None), is_own and value.op in REDUCERS
        shape = common_shape([it.shape for it in value.args]) if reduces else value.shape
        axes = value.detail[0] if reduces else range(len(shape))
        frame = transposition(shape, [*(axis for axis in range(len(shape)) if axis not in axes), *axes])
        length = math.prod(shape[axis] for axis in axes)
        rows = math.prod(shape) // length
        if reduces:
            uses = [_spread(arg, shape, (frame,)) for arg in value.args]
            target = target._replace(walk=moved(target.walk, Move("broadcast", (rows, 1), (rows, length))))
        else:
            uses = [(value, ())]
        args = self._fitted(uses, root, target.walk, rows, length)
        return Task(node(value.op, value.dtype, *args) if reduces else args[0], target, rows, length, frame, reduces)

    def write(self, it: Node, overwritten: Collection[Node]) -> Task:
        """The writes of a scatter. What it needs of the `overwritten` nodes is stored first."""
        (x, indices, values), view = it.args, self._view_of(it)
        shape = shapes.written_shape(x, indices, values, it.detail)
        walk, length = moved(walk_of(view), Move("pick", x.shape, shape, (it.detail, None))), math.prod(shape)
        uses = [_spread(arg, shape, ()) for arg in (values, indices)]
        args = self._fitted(uses, None, walk, 1, length)
        reading = [use for use, arg in zip(uses, args) if any(on.detail[0] in overwritten for on in loads_of([arg]))]
        self._cuts.update(source for source, _ in reading)
        value, at = self._fitted(uses, None, walk, 1, length) if reading else args
        ((_, extent, stride),) = walk.lookups
        distance = node("multiply", INDEX, at, number(stride // view.dtype.itemsize))
        inside = node("less", BOOL, node("astype", UNSIGNED, at), number(extent, UNSIGNED))
        pushed, frame = node(it.op, it.dtype, value, distance, inside), transposition(shape, range(len(shape)))
        return Task(pushed, Destination(it, walk, view.dtype), 1, length, frame, reduces=False)
