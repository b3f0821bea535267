"""The extents and the inputs at which a model is tried. They take only their scale from the example."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.fx import Node

from opgen_runtime._archive import POSITION, Filling
from opgen_runtime._arrays import Shape, is_float
from opgen_runtime._extents import Point
from opgen_runtime._graph import postorder
from opgen_runtime.torch._backend import VIEWS, hint, value_of

from .arrays import as_numpy
from .lowering import AtenGraph
from .whole_operators import WRITES

aten = torch.ops.aten

_LADDERS = ((261, 131, 67, 37, 19, 7, 3, 1), (256, 128, 64, 32, 16, 8, 4, 2, 1))
_TILE = 4099
_COPIES = (aten._to_copy, aten.clone, aten.copy)


def trial_points(ranges: Mapping[str, tuple[int, int]], is_affordable: Callable[[Point], bool]) -> Iterator[Point]:
    """Odd and aligned extents, as large as can be afforded and then small. The last extent is the largest."""
    for ladder, start in itertools.product(_LADDERS, (0, 4)):
        rungs = [min(start + 4 * (name != [*ranges][-1]), len(ladder) - 2) for name in ranges]
        for turn in range(len(ladder) * len(rungs) + 1):
            point = {
                name: min(high, max(low, ladder[min(rung, len(ladder) - 1)]))
                for (name, (low, high)), rung in zip(ranges.items(), rungs)
            }
            if is_affordable(point):
                yield point
                break
            rungs = [it + (len(rungs) - 1 - place == turn % len(rungs)) for place, it in enumerate(rungs)]


def _reached(node: Node, through: Sequence[object]) -> set[Node]:
    def following(it: Node) -> list[Node]:
        return [
            each for each in it.users if each.target in VIEWS or getattr(each.target, "overloadpacket", 0) in through
        ]

    return set(postorder([node], following))


def _is_position(node: Node) -> bool:
    """Whether it says where something is written."""
    reached = _reached(node, (*_COPIES, aten.add, aten.sub, aten.remainder))
    writes = (user for it in reached for user in it.users if getattr(user.target, "overloadpacket", 0) in WRITES)
    return any(not reached.isdisjoint(it.all_input_nodes[1:-1]) for it in writes)


def _table_rows(node: Node) -> int | None:
    lookups = (user for it in _reached(node, _COPIES) for user in it.users if user.target is aten.embedding.default)
    return min((hint(value_of(it.args[0]).shape[0]) for it in lookups), default=None)


def filling_of(array: np.ndarray) -> Filling:
    """One that repeats all of it."""
    tile = np.ascontiguousarray(array).reshape(-1)
    return Filling(tile if tile.size else np.zeros(1, tile.dtype), np.empty(0, POSITION), tile[:0])


class MadeUp:
    """The inputs of calls that follow each other, so that positions go on where the last call's ended."""

    def __init__(self, graph: AtenGraph, examples: Sequence[torch.Tensor], seed: int) -> None:
        self._nodes, self._examples = graph.inputs, [*map(as_numpy, examples)]
        self._random, self._next = np.random.default_rng(seed), [0] * len(examples)

    def _floats(self, like: np.ndarray, shape: Shape) -> np.ndarray:
        values = like[np.isfinite(like)].astype(np.float64)
        mean, spread = (values.mean(), values.std()) if values.size else (0, 0)
        count = min(math.prod(shape), _TILE)
        if spread and values.min() >= 0:
            return self._random.uniform(values.min(), values.max(), count)
        return self._random.normal(float(f"{mean:.1g}"), float(f"{spread:.1g}") or 1, count)

    def _integers(self, number: int, shape: Shape) -> np.ndarray:
        like, node, length = self._examples[number], self._nodes[number], (1, *shape)[-1]
        if like.dtype.kind != "b" and _is_position(node):
            start, self._next[number] = self._next[number], self._next[number] + length
            return np.arange(start, start + length)
        if rows := _table_rows(node):
            return self._random.integers(min(rows, np.iinfo(like.dtype).max), size=min(math.prod(shape), _TILE))
        if like.ndim == 1 and like[0] < like[-1] and (like[:-1] <= like[1:]).all():  # As offsets are.
            return np.linspace(like[0], like[-1], length).round()
        if (low := like.min()) < 0 or like.max() != 1 or len(shape) != 2:
            return self._random.integers(int(low), int(like.max()), min(math.prod(shape), _TILE), endpoint=True)
        kept = self._random.integers(1, length, (shape[0], 1), endpoint=True)  # A mask, with padding in later rows.
        return np.arange(length) < np.where(np.arange(shape[0])[:, None], kept, length)

    def inputs(self, shapes: Sequence[Shape]) -> tuple[Filling, ...]:
        tiles = (
            like
            if not like.size
            else self._floats(like, shape)
            if is_float(like.dtype)
            else self._integers(number, shape)
            for number, (like, shape) in enumerate(zip(self._examples, shapes))
        )
        return tuple(filling_of(it.astype(like.dtype)) for it, like in zip(tiles, self._examples))
