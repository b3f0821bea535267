"""Checks in a Graph. A check, one of `FAULTS`, has a value and a condition; it gives the value, and is an error
wherever the condition is false. The condition broadcasts to the value, and needs no reduction that the value does not.

A check that no result needs must still be made. So the first result is then `guarded`: its further arguments are those.
"""

from collections.abc import Sequence
from typing import Any

from .._arrays import DTYPES
from .._faults import FAULTS
from .._revisions import in_force
from . import shapes
from .nodes import Node, node, postorder
from .promotion import BOOL
from .recorder import Trace


def checked(op: str, value: Any, condition: Any) -> Any:
    """Of traced values."""
    if not in_force("kernels check their data"):
        return value
    value.trace.checks.append(check := node(op, value.dtype, value.node, condition.node))
    return value.trace.wrap(check)


def is_index(indices: Any, extent: int) -> Any:
    """Whether each names a place on an axis. Those of a signed type may count from its end."""
    return indices.trace.wrap(node("is_index", BOOL, indices.node, detail=extent))


def clip_index(indices: Any, extent: int) -> Any:
    """The nearest place on an axis, for indices of 32 bits. A gather along that axis then needs no test."""
    return indices.trace.wrap(node("clip_index", shapes.INDEX, indices.astype(DTYPES["s32"]).node, detail=extent))


def checked_indices(trace: Trace, indices: Node, extent: int) -> Node:
    """Those that a check has just given, as labels, need no other."""
    if shapes.viewed(indices).op in FAULTS:
        return indices
    return checked("check_index", at := trace.wrap(indices), is_index(at, extent)).node


def guarded(results: Sequence[Node], checks: Sequence[Node]) -> tuple[Node, ...]:
    """The results of a trace that made these checks."""
    reached = set(postorder([*results, *(arg for it in checks for arg in it.args)])) if checks else set()
    if not (unused := [it for it in dict.fromkeys(checks) if it not in reached]):
        return tuple(results)
    first, *others = results
    if first.op == "record":
        return first.with_args(guarded(first.args, unused)), *others
    return node("guarded", first.dtype, first, *unused, shape=first.shape), *others
