"""Extents at which to show or time a program, if the user names none."""

from collections.abc import Callable, Mapping

_ELEMENTS = 2**24


def typical_extents(
    ranges: Mapping[str, tuple[int, int | None]], size: Callable[[dict[str, int]], float]
) -> dict[str, int]:
    """Powers of two that grow in turn, the last extent first, for as long as `size` gives few enough elements."""
    point = {name: max(low, int(high != 0)) for name, (low, high) in ranges.items()}
    most = max(_ELEMENTS, 2 * size(point))
    for _ in range(_ELEMENTS.bit_length() - 1):
        for name, (_, high) in reversed([*ranges.items()]):
            doubled = 1 << point[name].bit_length()
            if size(grown := point | {name: doubled if high is None else min(doubled, high)}) <= most:
                point = grown
    return point
