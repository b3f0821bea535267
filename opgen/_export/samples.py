"""The extents at which the rules are asked for their choices. They decide speed alone: guards make any other right."""

import bisect
import random
from collections.abc import Callable, Mapping

from opgen_runtime._extents import Point

# Aligned and odd, at and between the powers of two.
_LADDER = sorted(
    {it + change for power in range(32) for it in (2**power, 3 << power, 5 << power) for change in (0, -1)} - {0}
)
_MIXTURES = 300
_MOST_ELEMENTS = 2**30


def sample_points(ranges: Mapping[str, tuple[int, int]], example: Point, size: Callable[[Point], int]) -> list[Point]:
    """The example, each extent changed in turn, and mixtures. `size` gives the elements of the largest input."""
    steps = {
        name: sorted({it for it in (*_LADDER, low, high) if low <= it <= high}) for name, (low, high) in ranges.items()
    }
    most, chance = max(_MOST_ELEMENTS, size(example)), random.Random(0)
    points = [example, *({**example, name: it} for name, values in steps.items() for it in values)]
    for _ in range(_MIXTURES * (len(steps) > 1)):
        point, limit = (
            {name: max(low, min(1, high)) for name, (low, high) in ranges.items()},
            2 ** chance.uniform(8, 29),
        )
        order = chance.sample([*steps], len(steps))
        for name in order:
            count = bisect.bisect(steps[name], limit, key=lambda it, at=point, name=name: size(at | {name: it}))  # type: ignore[misc]
            fitting = [*filter(None, steps[name][:count])] or [point[name]]
            point[name] = chance.choice(fitting[-6:] if name == order[-1] else fitting)
        points.append(point)
    distinct = {tuple(it.items()): it for it in points}
    return [it for it in distinct.values() if size(it) <= most]
