"""Checking one kernel of a fused function on its own, against NumPy's evaluation of its formula's steps."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from .._arrays import DTYPES, View, dense, is_float, strided_array
from .._devices import get_device
from .._errors import Unimplemented
from .._extents import ceil_div, round_up
from .._faults import FAULTS, STATUS_BYTES
from .._graph import (
    PRODUCTS,
    REDUCERS,
    SCATTERS,
    Bounded,
    Expected,
    Node,
    constant,
    evaluate,
    held_as,
    input_node,
    node,
    shapes,
)
from .._ops import Operators, expected_values, moderate_values
from .._problems import Binding, Lookup, Plan, Problem, Scalar, graph_operation
from .._program import STATUS
from .._schedule import Tuples
from .._tensors import to_device
from .check import Outcome, poison
from .compare import Verdict, compare
from .guarded import FILLER, GUARD_BYTES, Guarded

# Where a kernel looks up, its integer inputs are indices below this, and its integer scalars are extents above it.
_INDICES = 6
# Values that are added at indices go to only so many places, so that they meet.
_MEETING_PLACES = 8
# A table's stride in elements, which keeps any vector aligned.
_TABLE_STRIDE = 16
# An index that hangs on a rounding may point elsewhere than NumPy's, but it is clamped to well within this.
_TABLE_MARGIN = 1024
_LARGEST_EXPONENT = 80

# Numbers near one suit what another kernel has worked out, such as a variance. Whole ones leave no doubt about a tie.
_Style = Literal["mixed", "near one", "whole"]


class Staged(NamedTuple):
    """A problem with the bytes of each binding, and with what each output slot must hold afterwards.

    `faults` tells, by their numbers, which the status must and must not record.
    """

    problem: Problem
    buffers: list[np.ndarray]
    expected: dict[int, Expected]
    faults: dict[int, bool]


def _own(view: View) -> View:
    """Without the repetitions of a broadcast."""
    return view._replace(shape=tuple(extent if stride else 1 for extent, stride in zip(view.shape, view.strides)))


def _written(problem: Problem, slot: int, expected: Expected) -> View:
    """A tally has a row for each band, and a scatter's output is all that its indices may reach."""
    view = _own(problem.views[slot])
    if problem.formula.scatters:
        return dense(np.shape(expected.value), view.dtype)._replace(offset=view.bounds()[0])
    if problem.formula.slots[slot].role != "tally":
        return view
    bands = ceil_div(math.prod(problem.shape) // view.size, problem.band)
    return view._replace(shape=(bands, *view.shape), strides=(view.size * view.dtype.itemsize, *view.strides))


def _addresses(view: View) -> np.ndarray:
    """Of each element, in elements."""
    steps = (at * stride for at, stride in zip(np.indices(_own(view).shape, sparse=True), view.strides))
    return np.asarray(sum(steps, view.offset) // view.dtype.itemsize)


def _span(view: View) -> int:
    """In elements, rounded up so that any vector stays aligned."""
    low, high = view.bounds()
    return round_up((high - low) // view.dtype.itemsize, _TABLE_STRIDE)


class _Trial:
    """Random operands and scalars, and the steps as a Graph of them. Each slot has its owner's memory."""

    def __init__(self, problem: Problem, random: np.random.Generator, style: _Style, owners: Sequence[int]) -> None:
        self._problem, self._random, self._style, self._owners = problem, random, style, owners
        self._steps = problem.formula.options.steps
        self._slots = {slot.name: number for number, slot in enumerate(problem.formula.slots)}
        self._length = math.prod(problem.shape[axis] for axis in problem.reduced)
        self.arrays: list[np.ndarray] = []
        self.views, self.memory, self.scalars = list(problem.views), dict[int, np.ndarray](), dict[str, Any]()
        self.nodes: list[Node] = []
        # A scatter's indices all differ, and some are out of range. Its outputs' earlier contents must survive.
        self._places = max(map(_span, problem.views)) if problem.formula.scatters else 0
        self._indices = max((_own(it).size for it in problem.views if it.dtype.kind in "iu"), default=1)
        if problem.formula.accumulates:
            self._indices = _MEETING_PLACES
        self.contents: dict[int, np.ndarray] = {}
        for number, step in enumerate(self._steps):
            self.nodes.append(self._node(number, *step))
        self._evaluate()

    def _input(self, array: np.ndarray) -> Node:
        self.arrays.append(array)
        return input_node(len(self.arrays) - 1, array.dtype, array.shape)

    def _values(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if dtype.kind in "iu" and self._problem.formula.accumulates:
            return self._random.integers(0, self._indices, shape).astype(dtype)
        if dtype.kind in "iu" and self._places:
            return self._random.permutation(math.prod(shape)).reshape(shape).astype(dtype)
        if dtype.kind in "iu" and self._problem.lookups:
            return self._random.integers(0, _INDICES, shape).astype(dtype)
        if self._style == "whole":
            return self._random.integers(1, 40, shape).astype(dtype)
        if self._style == "near one" and dtype.kind in "iu":
            return self._random.integers(1, 4, shape).astype(dtype)
        if self._style == "near one" and is_float(dtype):
            spread = 1 / math.sqrt(self._length) if any(it[0] == "prod" for it in self._steps) else 0.1
            return np.exp(self._random.standard_normal(shape) * spread - 3 * spread**2).astype(dtype)
        return moderate_values(shape, dtype, self._random)

    def _scalar(self, number: int, dtype: np.dtype) -> Any:
        users = [step for step in self._steps if number in step[2:]]
        if any(step[0] in SCATTERS and number in self._steps[step[3]][2:] for step in self._steps):
            return self._places
        if not is_float(dtype):
            is_stride = self._problem.lookups and any(step[0] == "multiply" for step in users)
            if self._places and not is_stride:
                return self._indices - self._indices // 8
            return _TABLE_STRIDE if is_stride else self._random.integers(_INDICES, 2 * _INDICES)
        is_count = any("divide" in op and self._steps[args[0]][0] == "sum" for op, _, *args in users)  # type: ignore[index]
        return self._length if is_count else 0.5 if self._style == "whole" else self._random.uniform(0.25, 1)

    def memory_of(self, slot: int, view: View) -> np.ndarray:
        if (owner := self._owners[slot]) not in self.memory:
            others = (it for n, it in enumerate(self.views) if n != slot and self._owners[n] == owner)
            self.memory[owner] = np.full(max(it.bounds()[1] for it in (view, *others)), FILLER, np.uint8)
        return self.memory[owner]

    def _element(self, slot: int) -> Node:
        view = self.views[slot]
        elements = strided_array(_own(view), self.memory_of(slot, view))
        elements[...] = self._values(elements.shape, view.dtype)
        return self._input(elements)

    def _looked_up(self, slot: int, distance: Node) -> Node:
        view, (moved,) = self.views[slot], evaluate([distance], self.arrays, ())
        self.views[slot] = view = view._replace(offset=view.offset + _TABLE_MARGIN * view.dtype.itemsize)
        table = self._values((int((_addresses(view) + moved.value).max()) + _TABLE_MARGIN,), view.dtype)
        self.memory[slot] = table.view(np.uint8)
        at = node("add", shapes.INDEX, self._input(_addresses(view)), distance)
        return shapes.reshape(shapes.gather(self._input(table), shapes.reshape(at, (at.size,)), 0), at.shape)

    def _scattered(self, slot: int, value: Node, distance: Node, inside: Node) -> Node:
        view, size = self.views[slot], math.prod(self._problem.shape)
        at = node("add", shapes.INDEX, self._input(_addresses(view.rebased())), distance)
        at = node("where", shapes.INDEX, inside, at, constant(-1, shapes.INDEX))
        (reached,) = evaluate([at], self.arrays, ())
        self.contents[slot] = moderate_values((int(reached.value.max()) + _TABLE_MARGIN,), view.dtype, self._random)
        flat = (shapes.reshape(shapes.broadcast(it, self._problem.shape), (size,)) for it in (at, value))
        write = shapes.scatter_add if self._problem.formula.accumulates else shapes.scatter
        return write(self._input(self.contents[slot]), *flat, 0)  # type: ignore[call-arg, arg-type]

    def _reduction(self, op: str, term: Node, position: Node | None = None) -> Node:
        shape, axes = self._problem.shape, self._problem.reduced
        result = shapes.reduced(op, shapes.broadcast(term, shape), axes)
        if position is None:
            return result
        rows = (result.size, self._length)
        at = shapes.reshape(result, (result.size, 1))
        return shapes.reshape(
            shapes.gather(shapes.reshape(shapes.broadcast(position, shape), rows), at, 1), result.shape
        )

    def _node(self, number: int, op: str, kind: str, *given: Any) -> Node:
        dtype, args = DTYPES[kind], [self.nodes[it] for it in given if isinstance(it, int)]
        if op == "constant":
            return node(op, dtype, detail=given[0])
        if op in SCATTERS:
            return self._scattered(self._slots[f"y{self._problem.formula.options.results.index(number)}"], *args)
        if op == "scalar":
            # A call's numbers are rounded to their own type, on which tensor cores rely.
            own = dtype if self._problem.formula.multiplies else held_as(dtype)
            self.scalars[given[0]] = value = held_as(dtype).type(own.type(self._scalar(number, dtype)))
            leaf = self._input(np.asarray(value))
        elif op == "position":
            leaf = self._input(_addresses(self.views[self._slots[given[0]]]))
            leaf = node("add", dtype, leaf, *args) if args else leaf
        elif op in ("input", "lookup"):
            leaf = self._looked_up(self._slots[given[0]], *args) if args else self._element(self._slots[given[0]])
        elif op in PRODUCTS:
            shape = self._problem.shape
            a, b = (shapes.reshape(it, it.shape or (1,) * len(shape)) for it in args)
            summed = tuple(
                extent if axis in self._problem.reduced else a.shape[axis] for axis, extent in enumerate(shape)
            )
            return shapes.dot(shapes.broadcast(a, summed), b, self._problem.reduced, op == "scaled_dot")
        else:
            return self._reduction(op, *args) if op in REDUCERS else node(graph_operation(op), dtype, *args)
        # A narrow intermediate is stored in f32.
        return leaf if leaf.dtype == dtype else node("positive", dtype, leaf)

    def _within_domain(self, result: Bounded) -> Bounded:
        """Made-up operands break what the planner knew of real ones, so only numbers that come of them are judged."""
        writes_infinity = any(step[0] == "constant" and "inf" in step[2] for step in self._steps)
        is_outside = np.isnan(result.value) if writes_infinity else ~np.isfinite(result.value)
        return result._replace(unsure=result.unsure | is_outside)

    def _evaluate(self) -> None:
        """`stored` has each output slot's values, and `weakness` the share of them that would test nothing."""
        problem, results = self._problem, {}
        rows = tuple(range(len(problem.shape) - len(problem.reduced)))
        for place, number in enumerate(problem.formula.options.results):
            if (slot := self._slots[f"y{place}"]) in self.contents:
                results[slot] = self.nodes[number]
                continue
            result = shapes.broadcast(self.nodes[number], problem.shape)
            result = shapes.reduced("sum", result, rows) if problem.formula.slots[slot].role == "tally" else result
            results[slot] = shapes.sliced(result, shapes.whole(_own(self.views[slot]).shape))
        exponents = [self.nodes[step[2]] for step in self._steps if step[0] == "exp_nonpositive"]
        values = evaluate([*results.values(), *exponents], self.arrays, ())
        self.stored = dict(zip(results, map(self._within_domain, values)))
        is_past_range = any(np.any(it.value > _LARGEST_EXPONENT) for it in values[len(results) :])
        shares = (np.mean(it.unsure | ~np.isfinite(it.value)) for it in self.stored.values())
        self.weakness = math.inf if is_past_range else max(shares)

    def faults(self) -> dict[int, bool]:
        """One that hangs on a rounding is left out."""
        found = {}
        for op, fault in FAULTS.items():
            conditions = evaluate([self.nodes[step[3]] for step in self._steps if step[0] == op], self.arrays, ())
            is_sure = any(np.any(~it.value & ~it.unsure) for it in conditions)
            if is_sure or not any(np.any(it.unsure) for it in conditions):
                found[fault.number] = is_sure
        return found

    def expected(self) -> dict[int, Expected]:
        views = [self.contents.get(slot, _own(self.views[slot])) for slot in self.stored]
        values = expected_values([*self.stored.values()], [it.dtype for it in views], [it.shape for it in views])
        return dict(zip(self.stored, values))


def _best_trial(problem: Problem, random: np.random.Generator, owners: Sequence[int]) -> _Trial:
    trials = []
    for style in get_args(_Style):
        trials.append(_Trial(problem, random, style, owners))
        if trials[-1].weakness < 0.3:
            break
    best = min(trials, key=lambda it: it.weakness)
    if best.weakness == math.inf:
        raise Unimplemented("no made-up data keeps its exponents in range, so nothing could be checked")
    return best


def staged(problem: Problem, seed: int = 0, tuples: Tuples | None = None) -> Staged:
    """`problem` has the shape and the views alone. The outputs start out wrong.

    Slots have memory of their own, but for those that a kernel takes for parts of the same `tuples`.
    """
    random, slots = np.random.default_rng(seed), problem.formula.slots
    bases = {it.operand: it.base for it in tuples.members} if tuples else {}
    owners = [bases.get(slot, slot) for slot in range(len(slots))]
    tables = [step[2] for step in problem.formula.options.steps if step[0] == "lookup"]
    tables += [it.name for it in slots if it.role == "output" and problem.formula.scatters]
    strides = {n: _TABLE_STRIDE * problem.views[n].dtype.itemsize for n, it in enumerate(slots) if it.name in tables}
    problem = problem._replace(lookups=tuple(Lookup(n, 2 * _INDICES, stride) for n, stride in strides.items()))
    with np.errstate(all="ignore"):
        trial = _best_trial(problem, random, owners)
        expected = trial.expected()
        for slot, wanted in expected.items():
            view = _written(problem, slot, wanted)
            contents = trial.contents.get(slot, poison(wanted, view.dtype))
            strided_array(view, trial.memory_of(slot, view))[...] = contents
    buffers = [np.zeros(STATUS_BYTES * (it.array == STATUS), np.uint8) for it in problem.bindings]
    for owner, memory in trial.memory.items():
        binding, gap = slots[owner].binding or 0, round_up(memory.size, GUARD_BYTES) - memory.size
        for slot in (n for n, it in enumerate(owners) if it == owner):
            trial.views[slot] = trial.views[slot]._replace(offset=trial.views[slot].offset + buffers[binding].size)
        buffers[binding] = np.concatenate([buffers[binding], memory, np.full(gap, FILLER, np.uint8)])
    scalars = tuple(Scalar(name, dtype, trial.scalars[name]) for name, dtype in problem.formula.scalars)
    return Staged(problem._replace(views=tuple(trial.views), scalars=scalars), buffers, expected, trial.faults())


def check_problem(
    operators: Operators, problem: Problem, device_name: str, seed: int = 0, tuples: Tuples | None = None
) -> Outcome:
    device, (problem, buffers, expected, faults) = get_device(device_name), staged(problem, seed, tuples)
    status = [to_device(buffers.pop(), device)] if problem.formula.checks else []
    slots, guarded = problem.formula.slots, [Guarded(dense(it.shape, it.dtype), it, device) for it in buffers]
    views = (
        it._replace(offset=it.offset + GUARD_BYTES * (slot.binding is not None))
        for slot, it in zip(slots, problem.views)
    )
    # The status is bound as any other array, so that a fault raises no error and the results can still be compared.
    arrays = [*(it.tensor for it in guarded), *status]
    problem = problem._replace(bindings=tuple(map(Binding, range(len(arrays)))))
    plan = Plan((), (problem._replace(views=tuple(views)),), inputs=tuple(it._view for it in arrays))
    operators.ready(plan, device, device)([it._memory for it in arrays], ())
    words = (status[0].numpy() if status else np.zeros(STATUS_BYTES, np.uint8)).view(np.uint32)
    if any(bool(words[number]) != is_due for number, is_due in faults.items()):
        return Outcome("failed", message="it misses a bad index or value, or reports one that is not there")
    after, complaints = zip(*(it.read_output() for it in guarded))
    verdict, allowed = Verdict(), [it.copy() for it in buffers]
    for slot, wanted in expected.items():
        view, binding = _written(problem, slot, wanted), slots[slot].binding or 0
        strided_array(view, allowed[binding])[...] = values = strided_array(view, after[binding])
        if slots[slot].role == "tally":  # Which rows form a band is the kernel's affair.
            values = values.sum(0, np.longdouble).astype(view.dtype)
        verdict = verdict.worse(compare(values, wanted))
    is_clean = all(map(np.array_equal, after, allowed))
    return Outcome.of(verdict, *complaints, None if is_clean else "an input, or a gap in an output, was written")
