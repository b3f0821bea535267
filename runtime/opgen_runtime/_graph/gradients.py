"""Reverse-mode differentiation: a rule for each primitive, from Graph to Graph. Cotangents are f32 or f64."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._arrays import Shape, is_float
from .._errors import Unimplemented
from .._faults import FAULTS
from . import shapes
from .invariance import cancels
from .nodes import PRODUCTS, REDUCERS, SCATTERS, Node, constant, held_as, node, postorder
from .operations import OPERATIONS
from .promotion import promoted
from .recorder import Trace

# A gather's gradient compares each index with each position. Past both limits that takes too long.
_FEW_INDICES = 1024
_MAX_COMPARISONS = 2**33


def _zeros(like: Node) -> Node:
    return shapes.broadcast(constant(0, held_as(like.dtype)), like.shape)


def _plus(a: Node, b: Node) -> Node:
    shown = shapes.viewed(a)
    return b if (shown.op, shown.detail) == ("constant", "0.0") else node("add", b.dtype, a, b)


def _unbroadcast(g: Node, shape: Shape) -> Node:
    added = len(g.shape) - len(shape)
    axes = tuple(axis for axis, extent in enumerate(g.shape) if axis < added or extent != shape[axis - added])
    if not g.size:
        return shapes.broadcast(constant(0, g.dtype), shape)
    return shapes.reshape(shapes.reduced("sum", g, axes) if axes else g, shape)


def _times(g: Any, slope: Any) -> Any:
    """A zero cotangent gives zero even where the slope is infinite or NaN."""
    if type(slope) in (int, float):
        return g if slope == 1 else -g if slope == -1 else g * slope
    return g.trace.apply(np.multiply, g, slope, op="scale")


def _through_product(g: Node, factor: Node, other: Node) -> Node:
    spread = tuple(axis for axis, extent in enumerate(g.shape) if factor.shape[axis] == 1 != extent)
    return shapes.dot(g, promoted(other, g.dtype), spread, scaled=True)


def _is_norm(it: Node) -> bool:
    total = shapes.viewed(it.args[0])
    return it.op == "sqrt" and total.op in ("sum", "mean") and total.args[0].op == "square"


class _Rules:
    """Each rule gives a cotangent for each argument, or None, in any shape that the argument broadcasts to."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def _value(self, it: Node) -> Any:
        return self._trace.wrap(promoted(it, held_as(it.dtype)))

    def _summed(self, g: Any, like: Any) -> Any:
        return self._trace.wrap(_unbroadcast(g.node, like.shape))

    def _scalar(self, it: Node, g: Any, wanted: Sequence[bool]) -> Iterator[Any]:
        y, *args = map(self._value, (it, *it.args))
        if it.op == "where":
            yield from (None, np.where(args[0], g, 0), np.where(args[0], 0, g))
        elif it.detail == "clip":
            is_out = args[0] < args[1] if it.op == "maximum" else args[0] > args[1]
            yield from (np.where(is_out, 0, g), np.where(is_out, g, 0))
        elif _is_norm(it):  # It has a kink at zero, as abs has.
            yield _times(g, np.where(y == 0, 0, 0.5 / y))
        elif it.op == "power" and it.args[1].op == "constant":
            exponent = float(it.args[1].detail)
            yield _times(g * exponent, args[0] ** (exponent - 1) if exponent != 0.5 else 1 / y) if exponent else None
        # What a whole row shares is applied before its cotangent is spread, or after it has been summed.
        elif it.op == "square" or (it.op == "multiply" and it.args[0] is it.args[1]):
            yield _times(g * 2, args[0])
        elif it.op == "subtract":
            yield from (g, -self._summed(g, args[1]) if wanted[1] else None)
        elif it.op == "divide":  # Whatever the extents, so that a bundle's steps serve them all.
            yield _times(g, 1 / args[1]) if wanted[0] else None
            yield _times(self._summed(_times(g, y), args[1]), -1 / args[1]) if wanted[1] else None
        else:
            for slope, is_wanted in zip(OPERATIONS[it.op].slopes, wanted):
                yield _times(g, slope(y, *args)) if slope and is_wanted else None

    def _reduction(self, it: Node, g: Any) -> Any:
        (axes, correction), x = it.detail, self._value(it.args[0])

        def over(op: str, terms: Any) -> Any:
            return self._trace.wrap(shapes.reduced(op, terms.node, axes))

        if it.op == "sum":
            return g
        if it.op == "mean":
            count = math.prod(x.shape[axis] for axis in axes)
            count = max(count - correction, 0) if correction else count
            return g / self._trace.run_time_number(count, g.dtype) if count > 0 else _times(g, np.full_like(g, np.inf))
        if it.op == "prod":
            zeros, others = over("sum", (x == 0).astype(np.int32)), over("prod", np.where(x == 0, 1, x))
            return _times(g, np.where(zeros == 0, others / x, np.where((zeros == 1) & (x == 0), others, 0)))
        if it.op == "logsumexp":
            own = self._trace.wrap(it.args[0])  # In its own type, so that the forward pass's sweep is shared.
            is_shifted = shapes.is_below_its_maximum(own.node, axes)
            terms = np.exp(own if is_shifted else own - over("max", own))
            return _times(_times(g, 1 / self._value(over("sum", terms).node)), self._value(terms.node))
        wins = (x == self._value(it)) | np.isnan(x)
        return np.where(wins, g / over("sum", wins.astype(g.dtype)), 0)

    def _scatter(self, g: Node, indices: Node, x: Node, axis: int) -> Node:
        """Each position sums the cotangents of the indices that name it, in a fixed order."""
        extent, wrap = x.shape[axis], self._trace.wrap
        count = g.size * extent // (x.size or 1)
        if count > _FEW_INDICES and g.size * extent > _MAX_COMPARISONS:
            raise Unimplemented(
                f"the gradient of gathering {count:,} of {extent:,} entries, as from an embedding table, is not "
                "available; leave that array out of argnums"
            )
        at = wrap(promoted(indices, shapes.INDEX))
        if indices.dtype.kind == "i":
            at = np.where(at < 0, at + self._trace.run_time_number(extent, shapes.INDEX), at)
        shape = shapes.replaced(g.shape, axis, extent)
        if g.shape[axis] == 1:
            return np.where(at == wrap(shapes.positions(shape, axis)), wrap(g), 0).node  # type: ignore[attr-defined]
        hits = np.expand_dims(at, axis + 1) == np.expand_dims(wrap(shapes.positions(shape, axis)), axis)
        return np.where(hits, np.expand_dims(wrap(g), axis + 1), 0).sum(axis).node

    def _overlap_added(self, g: Node, x: Node, axis: int) -> Node:
        """Element i is at place j of window i - j."""
        shape, wrap = (*x.shape, g.shape[-1]), self._trace.wrap
        at = wrap(shapes.positions(shape, axis)) - wrap(shapes.positions(shape, len(x.shape)))
        is_inside = (at >= 0) & (at < self._trace.run_time_number(g.shape[axis], shapes.INDEX))
        return np.where(is_inside, wrap(shapes.gather(g, at.node, axis)), 0).sum(-1).node

    def cotangents(self, it: Node, g: Node, wanted: Sequence[bool]) -> list[Node | None]:
        x = it.args[0]
        if it.op in ("astype", "variable", "guarded", *FAULTS):
            return [promoted(g, held_as(x.dtype))]
        if it.op == "view":
            return [g if x.dtype == it.dtype else None]
        if it.op in ("broadcast", "reshape"):
            return [g if it.op == "broadcast" else shapes.reshape(g, x.shape)]
        if it.op == "transpose":
            return [shapes.transpose(g, shapes.inverse(it.detail))]
        if it.op == "window":
            return [self._overlap_added(g, x, it.detail)]
        if it.op == "concatenate":
            return [shapes.along(g, it.detail, own) for own in shapes.piece_ranges(it.args, it.detail)]
        if it.op == "attention":
            raise Unimplemented("attention has no gradient; write it as softmax(q @ k.mT * scale) @ v, which has one")
        if it.op in SCATTERS:
            raise Unimplemented(f"{it.op} has no gradient")
        if it.op == "cumsum":
            return [shapes.flipped(node("cumsum", g.dtype, shapes.flipped(g, it.detail), detail=it.detail), it.detail)]
        if it.op == "gather":
            return [self._scatter(g, it.args[1], x, it.detail)]
        if it.op == "top_k":
            axis = it.detail[0]
            return [self._scatter(g, shapes.top_k(x, it.shape[axis], *it.detail)[1], x, axis)]
        if it.op in PRODUCTS:
            return [
                _through_product(g, *pair) if is_wanted else None
                for pair, is_wanted in zip((it.args, it.args[::-1]), wanted)
            ]
        if it.op in REDUCERS:
            return [shapes.broadcast(self._reduction(it, self._trace.wrap(g)).node, x.shape)]
        return [None if value is None else value.node for value in self._scalar(it, self._trace.wrap(g), wanted)]


def gradients(trace: Trace, results: Sequence[Node], seeds: Sequence[Node], variables: Sequence[Node]) -> list[Node]:
    """For each variable, the sum over the results of their seeds times their derivatives, in the variable's type."""
    order, active = list(postorder(results)), set(variables)
    for it in order:
        if is_float(it.dtype) and not active.isdisjoint(it.args):
            active.add(it)
    terms: dict[Node, list[Node]] = {}
    # The cotangents of slices are put side by side, which gives a concatenation and not a sum of padded arrays.
    patched: dict[Node, Node] = {}
    for result, seed in zip(results, seeds):
        terms.setdefault(result, []).append(promoted(seed, held_as(result.dtype)))

    def total(it: Node) -> Node:
        return functools.reduce(_plus, [*terms.get(it, ()), *([patched[it]] if it in patched else ())], _zeros(it))

    rules, trace.fixes_numbers = _Rules(trace), True
    try:
        for it in reversed(order):
            is_reached = it in active and (it in terms or it in patched) and it not in variables and it.size
            if not is_reached or (it.op == "max" and cancels(it, order, results)):
                continue
            if it.op == "slice":
                so_far = patched.get(it.args[0]) or _zeros(it.args[0])
                patched[it.args[0]] = shapes.updated(
                    so_far, it.detail, _plus(shapes.sliced(so_far, it.detail), total(it))
                )
                continue
            for arg, g in zip(it.args, rules.cotangents(it, total(it), [arg in active for arg in it.args])):
                if g is not None and arg in active:
                    terms.setdefault(arg, []).append(_unbroadcast(g, arg.shape))
    finally:
        trace.fixes_numbers = False
    return [promoted(total(it), it.dtype) for it in variables]
