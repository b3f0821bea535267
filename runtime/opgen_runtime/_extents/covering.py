"""Finding extents that no plan serves yet, or proving that there are none."""

import heapq
import itertools
import math
from collections.abc import Sequence

from .expressions import evaluator
from .facts import Facts, Guard, Range
from .polynomials import Polynomial, atom
from .trials import Point

# Of the boxes that one search may look at.
_MAX_BOXES = 3000


class Undecided(Exception):
    """The search gave up."""


def holds_at(guards: Sequence[Guard], point: Point) -> bool:
    value = evaluator(point)
    return all(bool(value(it.condition.flag.expression)) == it.outcome for it in guards)


def _may_hold(guards: Sequence[Guard], facts: Facts) -> bool:
    for guard in guards:
        if facts.verdict(guard) is False:
            return False
        facts = facts.given(guard)
    return True


def point_where(guards: Sequence[Guard], ranges: dict[str, Range]) -> Point | None:
    """One with small extents. It halves the ranges, and drops each box in which a guard is known to fail."""
    names = sorted(set[str]().union(*(it.condition.subject.extents for it in guards)))
    facts, order = Facts.of_extents(ranges), itertools.count()
    for guard in guards:
        facts = facts.given(guard)
    ranges = {name: facts.range(Polynomial.of(atom("extent", name))) for name in ranges}
    boxes = [(0, next(order), ranges)] * all(low <= high for low, high in ranges.values())
    for _ in range(_MAX_BOXES):
        if not boxes:
            return None
        box = heapq.heappop(boxes)[2]
        if holds_at(guards, corner := {name: low for name, (low, _) in box.items()}):
            return corner
        name = max(names, key=lambda it: (box[it][1] + 1) / (box[it][0] + 1))
        low, high = box[name]
        if low < high and _may_hold(guards, Facts.of_extents(box)):
            middle = min(high - 1, math.isqrt((low + 1) * (high + 1)) - 1)
            for half in ((low, middle), (middle + 1, high)):
                part = box | {name: half}
                heapq.heappush(boxes, (math.prod(it[0] + 1 for it in part.values()), next(order), part))
    raise Undecided


def uncovered(regions: Sequence[Sequence[Guard]], ranges: dict[str, Range]) -> Point | None:
    """A point within the ranges at which each region has a guard that fails."""

    def search(regions: Sequence[Sequence[Guard]], assumed: list[Guard], facts: Facts) -> Point | None:
        verdicts = ([(it, facts.verdict(it)) for it in region] for region in regions)
        possible = (each for each in verdicts if all(verdict is not False for _, verdict in each))
        left = [[it for it, verdict in each if verdict is None] for each in possible]
        if not all(left):
            return None
        if not left:
            return point_where(assumed, ranges)
        for outcome in (False, True):  # An equality that fails leaves more than one that holds.
            guard = left[0][0]._replace(outcome=outcome)
            if (point := search(left, [*assumed, guard], facts.given(guard))) is not None:
                return point
        return None

    return search(regions, [], Facts.of_extents(ranges))
