"""Where a Graph's checks are made: for nothing, on the way to the results, if that way takes in all their elements."""

import math
from collections.abc import Iterable, Iterator, Sequence

from .._arrays import Shape
from .._extents import count_of, is_plural
from .._faults import FAULTS
from .._graph import SCATTERS, Node, node, postorder

# The axes of a node along which kernels may skip some indices.
Skipped = frozenset[int]


def _through_reshape(skipped: Skipped, shape: Shape, source: Shape) -> Iterable[int]:
    """Axes belong together unless both shapes have a boundary between them."""
    own, theirs = ([math.prod(it[axis + 1 :]) for axis in range(len(it))] for it in (shape, source))
    boundaries = {1, *set(own).intersection(theirs)}

    def block(weights: Sequence[int]) -> int:
        return next(it for it in weights if it in boundaries)

    blocks = {block(own[axis:]) for axis in skipped}
    return (axis for axis in range(len(source)) if block(theirs[axis:]) in blocks)


def _needed(it: Node, skipped: Skipped) -> Iterator[tuple[Node, Iterable[int]]]:
    """The arguments that are sure to be computed, each with the axes that may be skipped."""
    x = it.args[0]
    if it.op == "slice":
        yield x, skipped | {axis for axis, kept in enumerate(it.detail) if count_of(kept) != x.shape[axis]}
    elif it.op == "transpose":
        yield x, (it.detail[axis] for axis in skipped)
    elif it.op == "window":
        yield x, (it.detail if axis == len(x.shape) else axis for axis in skipped)
    elif it.op == "reshape":
        yield x, _through_reshape(skipped, it.shape, x.shape)
    elif it.op == "gather":
        yield from [(x, skipped | {it.detail}), (it.args[1], skipped)] * bool(x.size)
    elif it.op in SCATTERS:
        yield from ((arg, ()) for arg in it.args)
    elif it.op == "guarded":
        yield x, skipped
    elif it.op != "concatenate" or it.detail not in skipped:
        for arg in it.args:
            added = len(it.shape) - len(arg.shape)
            yield arg, (axis - added for axis in skipped if axis >= added)


def _computed_in_full(results: Sequence[Node], order: Sequence[Node]) -> set[Node]:
    least: dict[Node, Skipped] = {it: frozenset() for it in results if it.size}
    for it in reversed(order):
        for arg, axes in _needed(it, least[it]) if it.args and it in least else ():
            skipped = frozenset(axis for axis in axes if is_plural(arg.shape[axis]))
            if arg.size and (arg not in least or len(skipped) < len(least[arg])):
                least[arg] = skipped
    return {it for it, skipped in least.items() if not skipped}


def with_checks_placed(
    results: Sequence[Node], apart: bool, inner: Sequence[Node] = ()
) -> tuple[tuple[Node, ...], list[Node]]:
    """The results with the checks that they make in passing; and the other checks, as conditions to store.

    With `apart` all are stored, so that the steps do not depend on what the extents make of a slice.
    What becomes of the `inner` nodes follows the results.
    """
    order = list(postorder(results))
    if not any(it.op in FAULTS for it in order):
        return (*results, *inner), []
    in_passing = set() if apart else _computed_in_full(results, order)
    new: dict[Node, Node] = {}
    stored: dict[Node, None] = {}
    for it in order:
        args = [new[arg] for arg in it.args]
        is_stored = it.op in FAULTS and it not in in_passing
        if is_stored and it.size:
            stored[node(it.op, args[1].dtype, args[1], args[1])] = None
        new[it] = args[0] if is_stored or it.op == "guarded" else it.with_args(args)
    return tuple(new[it] for it in (*results, *inner)), list(stored)
