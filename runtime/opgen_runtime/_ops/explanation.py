"""What a plan will do, for people to read."""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from .._arrays import View, shape_text
from .._extents import ceil_div
from .._faults import FAULTS
from .._problems import WRITTEN, Plan, Problem

_UNNAMED = ("input", "position", "scalar", "constant", *FAULTS)


class KernelSummary(NamedTuple):
    """One kernel: `rows` rows of `length` elements. `reductions` has the names of those in each sweep of a row."""

    name: str
    rows: int
    length: int
    reductions: tuple[tuple[str, ...], ...]
    operations: int
    bytes_read: int
    bytes_written: int


class Explanation(NamedTuple):
    """`bytes_needed` counts what the call reads of its inputs once, and its outputs once."""

    kernels: tuple[KernelSummary, ...]
    bytes_moved: int
    bytes_needed: int

    def __repr__(self) -> str:
        rows = [("kernel", "elements", "reductions", "operations", "bytes read", "bytes written")]
        for place, it in enumerate(self.kernels, 1):
            elements = shape_text((it.rows, it.length) if it.reductions else (it.length,))
            reductions = ", then ".join(" and ".join(names) for names in it.reductions) or "none"
            rows.append((f"{place} {it.name}", elements, reductions, *(f"{number:,}" for number in it[4:])))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join((cell.ljust if column < 3 else cell.rjust)(widths[column]) for column, cell in enumerate(row))
            for row in rows
        ]
        return "\n".join([*lines, f"It moves {self.bytes_moved:,} bytes; the least possible is {self.bytes_needed:,}."])


def _touched(plan: Plan, problems: Iterable[Problem], roles: tuple[str, ...]) -> dict[int, int]:
    """The bytes of each array. Slots that overlap are taken to share their reads."""
    arrays, touched = plan.inputs + plan.outputs + plan.temporaries, collections.Counter[int]()
    for problem in problems:
        for binding in problem.bindings:
            touched.update({array: length for array, _, _, length in binding.packed if "input" in roles})
        for place, (slot, view) in enumerate(zip(problem.formula.slots, problem.views)):
            if (
                slot.role in roles
                and slot.binding is not None
                and (array := problem.bindings[slot.binding].array) is not None
            ):
                is_table = any(it.slot == place for it in problem.lookups)
                shape = view.shape if not is_table or not _is_per_row(problem, place) else _kept(problem)
                count = math.prod(extent for extent, stride in zip(shape, view.strides) if stride or is_table)
                count *= ceil_div(view.size // count, problem.band) if slot.role == "tally" else 1
                touched[array] += count * view.dtype.itemsize
    return {array: min(count, _stored_bytes(arrays[array])) for array, count in touched.items()}


def _stored_bytes(view: View) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.strides) if stride) * view.dtype.itemsize


def _is_per_row(problem: Problem, slot: int) -> bool:
    """Whether a table is read once for each row, as the logit of a row's label is."""
    steps, name = problem.formula.options.steps, problem.formula.slots[slot].name
    needed = {number for number, step in enumerate(steps) if step[2] == name}
    for number in reversed(range(len(steps))):
        needed.update(it for it in steps[number][2:] if number in needed and isinstance(it, int))
    views = [
        view for it, view in zip(problem.formula.slots, problem.views) if any(steps[n][2] == it.name for n in needed)
    ]
    return problem.formula.reduces and not any(view.strides[axis] for view in views for axis in problem.reduced)


def _kept(problem: Problem) -> tuple[int, ...]:
    return tuple(1 if axis in problem.reduced else extent for axis, extent in enumerate(problem.shape))


def _summary(plan: Plan, problem: Problem) -> KernelSummary:
    formula = problem.formula
    steps = formula.options.steps if formula.is_fused else ()
    reductions = tuple(tuple(steps[number][0] for number in numbers) for numbers in formula.passes)
    rows = math.prod(_kept(problem))
    return KernelSummary(
        "fused" if steps else formula.op,
        rows,
        math.prod(problem.shape) // rows,
        reductions or ((formula.op,),) * formula.reduces,
        sum(step[0] not in _UNNAMED for step in steps),
        *(sum(_touched(plan, [problem], roles).values()) for roles in (("input",), WRITTEN)),
    )


def explanation_of(plan: Plan) -> Explanation:
    kernels = tuple(_summary(plan, problem) for problem in plan.problems)
    read = sum(count for array, count in _touched(plan, plan.problems, ("input",)).items() if array < len(plan.inputs))
    written = sum(view.size * view.dtype.itemsize for view in plan.outputs)
    return Explanation(kernels, sum(it.bytes_read + it.bytes_written for it in kernels), read + written)
