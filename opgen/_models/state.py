"""Writes into a model's buffers, as scatters that happen in place, and only in a call that finds no fault."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opgen_runtime._arrays import DTYPES
from opgen_runtime._extents import is_plural, part_of, span
from opgen_runtime._graph import SCATTERS, VIEWS, Node, Trace, constant, in_pairs, node, postorder, shapes

_BOOL, _NOWHERE = DTYPES["bool"], constant(-1, shapes.INDEX)


def base_of(x: Node) -> Node:
    while x.op in (*VIEWS, *SCATTERS):
        x = x.args[0]
    return x


def _flat(x: Node) -> Node:
    return shapes.reshape(x, (x.size,))


def _repeated_on(x: Node, places: Node, region: Node, value: Node) -> Node | None:
    """`x` after the scatters that make `value` of the region, if that is all that makes it."""
    if _flat(value) is _flat(region):
        return x
    if value.op == "reshape":
        return _repeated_on(x, places, region, value.args[0])
    if value.op != "scatter" or (x := _repeated_on(x, places, region, value.args[0])) is None:  # type: ignore[assignment]
        return None
    (_, indices, values), axis = value.args, value.detail
    shape = shapes.written_shape(value, indices, values, axis)
    is_inside = node("is_index", _BOOL, node("astype", DTYPES["u64"], indices), detail=value.shape[axis])
    at = node(
        "where", shapes.INDEX, is_inside, shapes.gather(shapes.reshape(places, value.shape), indices, axis), _NOWHERE
    )
    at, values = (_flat(shapes.broadcast(it, shape)) for it in (at, values))
    return shapes.reshape(shapes.scatter(_flat(x), at, values, 0), x.shape)


def _slice_written(x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """No element outside the slice is written. Nor is one inside, if `src` is the slice after writes of its own."""
    axis, value = dim % x.ndim, x.trace.node(src, None if src.dtype == x.dtype else x.dtype)
    kept = part_of(span(x.shape[axis]), slice(start, end, step))
    region, places = (shapes.along(it, axis, kept) for it in (x.node, shapes.reshape(shapes.iota(x.size), x.shape)))
    if (written := _repeated_on(x.node, places, region, value)) is None:
        indices = shapes.along(shapes.positions(x.shape, axis), axis, kept)
        written = shapes.scatter(x.node, indices, shapes.reshape(value, region.shape), axis)
    return x.trace.wrap(written)


PARTIAL_WRITES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.slice_scatter.default: _slice_written,
    torch.ops.aten.select_scatter.default: lambda x, src, dim, index: _slice_written(
        x, src, dim, index, index + 1 or None
    ),
}


def _scatters_of(old: Node, new: Node) -> list[Node] | None:
    """Those that make the new value of the old, if nothing else does."""
    chain = [*postorder([new], lambda it: it.args[:1] if it.op in ("reshape", "transpose", *SCATTERS) else ())]
    scatters = [it for it in chain if it.op in SCATTERS]
    return scatters if chain[0] is old and (scatters or new is old) else None


class Commit:
    """A call changes the state only if its checks hold. One that needs what a scatter wrote comes too late to count."""

    def __init__(self, trace: Trace, updates: Mapping[Node, Node]) -> None:
        self._chains = {old: _scatters_of(old, new) for old, new in updates.items()}
        self._scatters = {it for chain in self._chains.values() for it in chain or ()}
        late, conditions = set(self._scatters), [it.args[1] for it in trace.checks if updates]
        for it in postorder(conditions):
            late.update([it] * (not late.isdisjoint(it.args)))
        self.conditions: Sequence[Node] = [it for it in conditions if it not in late]

    def _if_sound(self, new: Node, old: Node, restated: Mapping[Node, Node]) -> Node:
        tests = dict.fromkeys(_flat(restated[it]) for it in self.conditions if it.size)
        totals = [shapes.reshape(shapes.reduced("min", it, (0,)) if is_plural(it.size) else it, ()) for it in tests]
        if not totals:
            return new
        return node("where", new.dtype, in_pairs(lambda a, b: node("bitwise_and", _BOOL, a, b), totals), new, old)

    def guarded(self, it: Node, restated: Mapping[Node, Node]) -> Node:
        """A node anew. `restated` has the conditions and its arguments so."""
        args = [restated[arg] for arg in it.args]
        if it in self._scatters:
            args[1] = self._if_sound(args[1], _NOWHERE, restated)
        return it.with_args(args)

    def final(self, old: Node, new: Node, restated: Mapping[Node, Node]) -> Node:
        """A counter is scattered too, since a kernel that has the checks' reductions cannot write in place."""
        if self._chains[old] is not None:
            return restated[new]
        if old.size > 1 or not self.conditions:
            return self._if_sound(restated[new], old, restated)
        at = shapes.reshape(self._if_sound(constant(0, shapes.INDEX), _NOWHERE, restated), (1,))
        return shapes.reshape(shapes.scatter(_flat(old), at, _flat(restated[new]), 0), old.shape)
