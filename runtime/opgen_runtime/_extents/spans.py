"""Python's `range`, for ends that may be open."""

from typing import Any

from .arithmetic import ceil_div, is_symbolic, settled
from .numbers import pinned


class Span:
    """Never empty. `len` cannot give an open extent, so `count_of` tells the length of either kind."""

    __slots__ = ("count", "start", "step")

    def __init__(self, start: Any, count: Any, step: int) -> None:
        self.start, self.count, self.step = start, count, step

    @property
    def stop(self) -> Any:
        return self.start + (self.count - 1) * self.step + (1 if self.step > 0 else -1)

    def __eq__(self, other: Any) -> bool:
        return type(other) is Span and (self.start, self.count, self.step) == (other.start, other.count, other.step)

    def __hash__(self) -> int:
        return hash((self.start, self.count, self.step))

    def __getitem__(self, key: Any) -> Any:
        return part_of(self, key)

    def __repr__(self) -> str:
        return f"span({self.start}, {self.stop}, {self.step})"


Indices = range | Span


def count_of(indices: Indices) -> int:
    return indices.count if type(indices) is Span else len(indices)  # type: ignore[arg-type]


def _counted(start: Any, count: Any, step: int) -> Indices:
    if not is_symbolic(start) and not is_symbolic(count):
        return range(start, start + count * step, step)
    return (
        Span(start, count, step if is_symbolic(count) or count > 1 else 1) if is_symbolic(count) or count else range(0)
    )


def span(start: Any, stop: Any = None, step: int = 1) -> Indices:
    start, stop = (0, start) if stop is None else (start, stop)
    if not is_symbolic(start) and not is_symbolic(stop):
        return range(start, stop, step)
    distance = settled(stop - start if step > 0 else start - stop)
    return _counted(start, ceil_div(distance, abs(step)), step) if distance > 0 else range(0)


def part_of(indices: Indices, key: Any) -> Any:
    """`indices[key]`, for a slice or a whole number."""
    ends = (key.start, key.stop, key.step) if type(key) is slice else (key,)
    if type(indices) is range and not any(map(is_symbolic, ends)):
        return indices[key]
    count = count_of(indices)
    if type(key) is not slice:
        if not -count <= key < count:
            raise IndexError("it is out of range")
        return indices.start + (key + count if key < 0 else key) * indices.step
    if not (step := 1 if key.step is None else pinned(key.step)):
        raise ValueError("a slice's step cannot be zero")
    low, high = (0, count) if step > 0 else (-1, count - 1)

    def clamped(end: Any, default: Any) -> Any:
        if end is None:
            return default
        if end >= 0:
            return end if end <= high else high
        return end + count if end + count >= low else low

    first, last = (low, high) if step > 0 else (high, low)
    own = span(clamped(key.start, first), clamped(key.stop, last), step)
    return _counted(indices.start + own.start * indices.step, count_of(own), indices.step * step)
