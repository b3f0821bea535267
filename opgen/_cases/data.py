"""Made-up inputs. They owe nothing to the example, which may be private, or all zeros."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opgen_runtime._archive import POSITION, Filling
from opgen_runtime._arrays import View, dense, is_float
from opgen_runtime._graph import VIEWS, Graph, Node, postorder
from opgen_runtime._ops import moderate_values, stored_as

# From an input's number, the view of a tile and a generator, to values that suit the source.
OwnData = Callable[[int, View, np.random.Generator], np.ndarray]

# Each is tried where those before it give an error, or too little to compare.
KINDS = ("own", "positive", "small", "zeros")
_ALL_TILES_BYTES, _TILE_LENGTHS = 2**14, (61, 1000)
_OUTLIERS, _MOST_WITH_OUTLIERS = 48, 2**21


def _lengths(views: Sequence[View]) -> Iterator[int]:
    """Primes, and mostly different ones, so that the inputs together repeat much later than each."""
    share = _ALL_TILES_BYTES // max(1, sum(it.dtype.itemsize for it in views))
    numbers = itertools.count(int(np.clip(share, *_TILE_LENGTHS)))
    primes = (it for it in numbers if all(it % factor for factor in range(2, math.isqrt(it) + 1)))
    return itertools.cycle(itertools.islice(primes, 16))


def _behind(it: Node) -> Node:
    while it.op in (*VIEWS, "astype"):
        it = it.args[0]
    return it


def matrix_scales(graph: Graph) -> dict[int, float]:
    """For the inputs that serve as matrices, the factor that keeps their products as large as the other operand."""
    scales = {}
    for it in postorder(graph.results):
        if it.op == "sum" and it.args[0].size and (product := _behind(it.args[0])).op == "multiply":
            for operand, other in zip(product.args, map(_behind, product.args[::-1])):
                matrix, is_flat = _behind(operand), sum(extent > 1 for extent in operand.shape) <= 2
                if matrix.op == "input" and is_flat and (matrix.size > other.size or other.op != "input"):
                    scales[matrix.detail[0]] = 2.0 ** -round(math.log2(it.args[0].size / it.size) / 2)
    return scales


def _tile(kind: str, own: np.ndarray, random: np.random.Generator) -> np.ndarray:
    shape, dtype = own.shape, own.dtype
    if kind == "own" or (kind == "positive" and dtype.kind in "biu"):
        return own
    if kind == "positive" or dtype.names:
        return moderate_values(shape, dtype, random, positive=True)
    if is_float(dtype):
        return stored_as(random.uniform(0.05, 0.95, shape) / (1 if kind == "small" else 64), dtype)
    return random.integers(0, 2 if kind == "small" else 1, shape).astype(dtype)


def fillings(views: Sequence[View], kind: str, own: OwnData) -> tuple[Filling, ...]:
    """A few outliers keep a long row's extremes from lying in its first tile. Equal tiles are stored once."""
    found = []
    for number, (view, length) in enumerate(zip(views, _lengths(views))):
        random, dtype = np.random.default_rng(number), view.dtype
        tile = np.ascontiguousarray(_tile(kind, own(number, dense((length,), dtype), random), random))
        outliers = tile[:0]
        if is_float(dtype) and length < view.size <= _MOST_WITH_OUTLIERS:
            low, high = float(tile.min()), float(tile.max())
            if low < 0 or high > 1:
                outliers = stored_as(np.resize([high, low], _OUTLIERS) * random.uniform(1, 1.5, _OUTLIERS), dtype)
        found.append(Filling(tile, random.integers(2**48, size=outliers.size).astype(POSITION), outliers))
    return tuple(found)
