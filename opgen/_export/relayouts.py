"""The steps with which a program copies an array whose strides are not those of the export."""

import functools
from collections.abc import Iterable

from opgen_runtime._arrays import DTYPES, View
from opgen_runtime._devices import Target
from opgen_runtime._extents import Facts, Trial, whole_operation
from opgen_runtime._graph import MAX_COUNT, fields
from opgen_runtime._launch import variant_of
from opgen_runtime._problems import Operand, Plan, problem
from opgen_runtime._program import Relayout, Step, relayout_extents, unit_of
from opgen_runtime._schedule import geometry_of

from .alternatives import OpenStep


@functools.cache
def _relayout(unit: int, rank: int, target: Target) -> Relayout:
    names, dtype = relayout_extents(rank), DTYPES[f"u{8 * unit}"]
    facts = Facts.of_extents({it: (1 if it[0] in "nr" else -MAX_COUNT, MAX_COUNT) for it in names})
    # Strides that fall from axis to axis keep the loops in the order given, and none lets two of them merge.
    point = {it: 3 * (len(names) - place) + 1 for place, it in enumerate(names)}
    with Trial(facts, point, is_generic=True).running():
        extents = {it: whole_operation("extent", it) for it in names}
        shape = tuple(extents[f"n{axis}"] for axis in range(rank))
        source, result = (
            View(shape, dtype, tuple(extents[f"{it}{axis}"] * unit for axis in range(rank)), (), extents[it] * unit)
            for it in ("source", "target")
        )
        copy = problem(
            "memory.copy",
            shape,
            [Operand("source", "input", source, 0), Operand("target", "output", result, 1)],
            light=True,
        )
        geometry = geometry_of(copy)._replace(reach=extents["reach"])
        alternatives = OpenStep(copy, geometry, facts, target).alternatives([point], most=0)
        (step,) = variant_of(Plan((result,), (copy,), inputs=(source,)), lambda _: alternatives).steps
    assert isinstance(step, Step)
    return Relayout(unit, rank, step)


def relayouts_for(arrays: Iterable[tuple[int, object]], target: Target) -> tuple[Relayout, ...]:
    """For arrays of these ranks and types. Bytes serve where the strides are no whole elements."""
    ranks: dict[int, int] = {}
    for rank, dtype in arrays:
        for part, _ in fields(dtype):  # type: ignore[arg-type]
            for unit in (unit_of(part.itemsize), 1):
                ranks[unit] = max(ranks.get(unit, 2), rank + (unit < part.itemsize))
    return tuple(_relayout(unit, rank, target) for unit, rank in sorted(ranks.items()))
