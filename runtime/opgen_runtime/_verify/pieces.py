"""Working through large arrays in pieces that fit the cache, on all cores."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from .._arrays import Shape
from .._devices import thread_count

Piece = TypeVar("Piece")
Result = TypeVar("Result")
Box = tuple[slice, ...]

PIECE_BYTES = 4 << 20


def boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut a shape into boxes of at most `limit` elements, each a run of consecutive row-major indices."""
    cut = next((axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit), 0)
    steps = [1] * cut + [limit // max(1, math.prod(shape[cut + 1 :])), *shape[cut + 1 :]]
    return itertools.product(
        *([slice(at, min(at + step, end)) for at in range(0, end, step or 1)] for end, step in zip(shape, steps))
    )


def spans(nbytes: int) -> list[slice]:
    return [box[0] for box in boxes((nbytes,), PIECE_BYTES)]


def for_each(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> list[Result]:
    """`map` across threads, which NumPy lets run side by side."""
    pieces = list(pieces)
    threads = min(thread_count(), len(pieces) // 2)
    if threads < 2:
        return [work(piece) for piece in pieces]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, pieces))


def raw(array: np.ndarray) -> np.ndarray:
    """The same elements as plain bits, which NumPy copies and compares fastest."""
    return array.view(f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else (np.void, array.itemsize))
