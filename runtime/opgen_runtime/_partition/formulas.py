"""A group of tasks as a Problem of the family `fused`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._arrays import Shape, View, dtype_name
from .._extents import is_plural, magnitude
from .._graph import Node, constant_value, held_as, postorder
from .._problems import POSITION, Binding, FusedOptions, Lookup, Operand, Problem, Role, Scalar, problem
from .._program import STATUS
from .._revisions import in_force
from .groups import Group
from .strides import Walk, common_axes, strides_over
from .tasks import NUMBERS, Destination, cost_of

_LIGHT_COST = 4


class _Statement:
    """`apart` repeats a load for each use, so that the steps do not show whether two happen to be equal.

    It also gives constants at run time, unless knowing them changes the result, so that fewer kernels serve all steps.
    """

    def __init__(self, values: Sequence[Node], apart: bool) -> None:
        self.steps: list[tuple] = []
        self.loads: list[Node] = []
        self.scalars: list[Scalar] = []
        self.numbers: dict[Node, int] = {}
        # Equal extents are an accident too.
        self._repeated = (*NUMBERS, "load") if apart else ("number",)
        self._fixed = {it.args[1] for it in postorder(values) if it.op == "power"} if apart else None
        for it in postorder(values):
            if it.op not in self._repeated:
                self.numbers[it] = self._step(it)

    def number(self, it: Node) -> int:
        return self._step(it) if it.op in self._repeated else self.numbers[it]

    def _step(self, it: Node) -> int:
        op, args = it.op, list[Any](map(self.number, it.args))
        if op == "load":
            op = "position" if it.detail[0].op == "iota" else "lookup" if args else "input"
            args.insert(0, f"x{len(self.loads)}")
            self.loads.append(it)
        elif op in ("scalar", "number") or (op == "constant" and self._fixed is not None and it not in self._fixed):
            given = constant_value(it) if op == "constant" else it.detail
            value = {"argument" if op == "scalar" else "value": given}
            op, args = "scalar", [f"k{len(self.scalars)}"]
            self.scalars.append(Scalar(args[0], dtype_name(held_as(it.dtype)), **value))
        self.steps.append((op, dtype_name(it.dtype), *(args or [it.detail])))
        return len(self.steps) - 1


def _order_of_axes(
    group: Group, loads: Sequence[Node], stores: Sequence[tuple[Node, Destination, bool]], kept: Shape, swept: Shape
) -> list[int]:
    """A kernel that has positions meets a row's elements in the order of these axes. Only a search needs their own."""
    axes, walks = range(len(kept + swept)), [it.detail[1] for it in loads if it.detail[0].op != "iota"]
    is_free = len(swept) > 1 and 0 < len(walks) < len(loads) and not group.multiplies and not is_plural(group.band)
    is_free = is_free and group.reduces and not any(it.op in ("argmax", "argmin") for it in group.passes)
    if not (is_free and in_force("a sum with positions follows memory")):
        return [*axes]
    written = (target.walk for _, target, per_row in stores if not per_row)
    leader = max((strides_over(it, kept + swept) for it in (*written, *walks)), key=lambda it: sum(n != 0 for n in it))
    return [*axes[: len(kept)], *sorted(axes[len(kept) :], key=lambda axis: -magnitude(leader[axis]) or -math.inf)]


def problem_of(
    group: Group,
    stores: Sequence[tuple[Node, Destination, bool]],
    array_of: Callable[[int | Node], tuple[int | None, View]],
    apart: bool,
) -> Problem:
    """`stores` are those of the group that are needed. `array_of` gives the number and the view of what owns one."""
    statement = _Statement([value for value, _, _ in stores], apart)
    results = tuple(statement.number(value) for value, _, _ in stores)
    walks = [*(it.detail[1] for it in statement.loads), *(target.walk for _, target, _ in stores)]
    kept, swept = common_axes(walks, group.rows, group.length)
    kept, swept = (kept or (1,)) * group.reduces, swept or (1,)
    walked, order = kept + swept, _order_of_axes(group, statement.loads, stores, kept, swept)
    shape = tuple(walked[axis] for axis in order)

    def operand(name: str, role: Role, walk: Walk, dtype: Any, array: int | None) -> Operand:
        own, strides = kept + (1,) * len(swept) if role == "result" else shape, strides_over(walk, walked)
        return Operand(name, role, View(own, dtype, tuple(strides[axis] for axis in order), (), walk.offset), array)

    operands, lookups = [], {}
    for place, load in enumerate(statement.loads):
        walk, (array, view) = load.detail[1], array_of(load.detail[0])
        operands.append(operand(f"x{place}", "position" if array is None else "input", walk, view.dtype, array))
        lookups[f"x{place}"] = walk.lookups
    # Inputs past the last binding are copied side by side, which suits neither a table nor a large array.
    is_small = {f"x{place}": not apart and it.detail[0].op != "input" for place, it in enumerate(statement.loads)}
    operands.sort(key=lambda it: (not lookups[it.name], is_small[it.name]))
    if not operands:  # Something must count the elements.
        operands.append(Operand("at", "position", View(shape, POSITION, (0,) * len(shape))))
    for place, (_, (owner, walk, dtype), per_row) in enumerate(stores):
        role: Role = "result" if per_row else "tally" if getattr(owner, "op", None) == "tally" else "output"
        operands.append(operand(f"y{place}", role, walk, dtype, array_of(owner)[0]))
        lookups[f"y{place}"] = walk.lookups

    sweeps = sorted({sweep for it, sweep in group.passes.items() if it in statement.numbers})
    used = [it for it in statement.numbers if it in group.passes]
    passes = tuple(tuple(statement.numbers[it] for it in used if group.passes[it] == sweep) for sweep in sweeps)
    followers = tuple(
        (statement.numbers[it], group.followers[it][0], statement.numbers[group.followers[it][1]])
        for it in used
        if it in group.followers
    )
    is_late = any(it in group.passes for it in postorder(value for value, _, per_row in stores if not per_row))
    arrays = dict(enumerate(it.array for it in operands)) | {STATUS: STATUS}
    if apart:
        operands = [it if it.array is None else it._replace(array=place) for place, it in enumerate(operands)]
    stated = problem(
        "fused.run",
        shape,
        operands,
        options=FusedOptions(tuple(statement.steps), results, passes, followers),
        scalars=statement.scalars,
        reduced=tuple(range(len(kept), len(shape))) if group.reduces else None,
        revisits=is_late or len(passes) > 1,
        light=sum(map(cost_of, statement.numbers)) <= _LIGHT_COST,
    )
    bindings = tuple(Binding(arrays[it.array]) for it in stated.bindings) if apart else stated.bindings  # type: ignore[index]
    moved = (Lookup(slot, *it[1:]) for slot, each in enumerate(operands) for it in lookups.get(each.name, ()))
    return stated._replace(bindings=bindings, lookups=tuple(moved), band=group.band)
