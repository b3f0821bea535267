"""Choosing a few points, such that each variant and each kernel of each target can be tried at one of them."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._archive import StoredCase, StoredCases
from opgen_runtime._arrays import dtype_name, shape_text
from opgen_runtime._errors import CompileError, InvalidArgument, Unimplemented
from opgen_runtime._extents import Number, Point, evaluator
from opgen_runtime._program import Alternative, Program, Step, Variant, best_among

from .._export import Snapshot, point_text
from .data import KINDS, fillings
from .ranges import MOST_SAMPLES, Ranges
from .references import Reference, reference_at

# In operations on intervals, of which NumPy does some ten million a second: what cases may cost that are merely good
# to have, at least and at most; and the total after which even one that is needed is not made.
_OPTIONAL_COST, _NEEDED_COST = (2**24, 2**29), 2**30
_OPTIONAL_CASES, _MOST_FAILURES = 16, 6
_ALL_SAMPLES, _FEWEST_SAMPLES = 4096, 128
# Of the results that have a telling range: enough to try no other data, and enough to count as a check.
_GOOD_SHARE, _TELLING_SHARE = 0.75, 0.1
# One estimated range in so many may be missed.
_SAMPLES_TO_A_MISS = 50


class _Candidate(NamedTuple):
    """`fits` has the variants and alternatives that are right at the point, and `suits` what it exercises well."""

    point: Point
    reference: Reference
    fits: set[Hashable]
    suits: set[Hashable]


def _check_outputs(variant: Variant, value: Callable[[Number], Any], point: Point, reference: Reference) -> None:
    planned = tuple((tuple(map(value, it.shape)), it.dtype) for it in variant.outputs)
    if planned != reference.outputs:
        ours, theirs = (
            ", ".join(f"{shape_text(shape)} {dtype_name(dtype)}" for shape, dtype in it)
            for it in (planned, reference.outputs)
        )
        raise CompileError(
            f"at {point_text(point)} the program would give {ours}, but its source gives {theirs}. Either the function "
            "changed while it was exported, or this is a fault of opgen; fixing the extents avoids it"
        )


def _uses(it: Alternative, value: Callable[[Number], Any]) -> list[tuple]:
    """What a kernel does only in a larger call: it has several workgroups, and several of them share a row."""
    first, last = value(it.counts[0]), value(it.counts[-2])
    return [(id(it), "groups")] * (first > 1) + [(id(it), "splits")] * (first > last)


def _candidate(point: Point, reference: Reference, programs: Sequence[Program]) -> _Candidate:
    value, found = evaluator(point), _Candidate(point, reference, set(), set())
    for program in programs:
        taken = best_among(program.variants, value)
        for variant in program.variants:
            if not isinstance(variant, Variant) or not value(variant.guard):
                continue
            _check_outputs(variant, value, point, reference)
            found.fits.add(id(variant))
            choices = {id(it.alternatives): it.alternatives for it in variant.steps if isinstance(it, Step)}
            for each in choices.values():
                fitting = [it for it in each if isinstance(it, Alternative) and value(it.guard)]
                found.fits.update(map(id, fitting))
                found.suits.update(use for it in fitting for use in _uses(it, value))
                found.suits.update([id(variant), id(best_among(each, value))] * (variant is taken))
    return found


def _share(ranges: Sequence[Ranges]) -> float:
    return min((it.share for it in ranges), default=1)


class _Maker:
    def __init__(self, source: Snapshot) -> None:
        self._source, self.obstacle, self.cost, self.failures = source, source.obstacle, 0, 0
        self.made: list[tuple[StoredCase, list[Ranges]]] = []
        self.fitted: set[Hashable] = set()
        self.suited: set[Hashable] = set()

    def _attempts(self, it: _Candidate) -> Iterator[tuple[tuple, list[Ranges]]]:
        views = self._source.views(it.point)
        for kind in KINDS:
            inputs = fillings(views, kind, it.reference.data)
            try:
                for ranges in it.reference.attempts([each.array(view.shape) for each, view in zip(inputs, views)]):
                    self.cost += it.reference.cost
                    yield inputs, ranges
            except (InvalidArgument, Unimplemented, MemoryError, RecursionError) as error:
                self.obstacle = str(error) or type(error).__name__
            if self.cost > _NEEDED_COST:
                return

    def add(self, it: _Candidate) -> None:
        tried = []
        with np.errstate(all="ignore"):
            for inputs, ranges in self._attempts(it):
                tried.append((inputs, ranges))
                if _share(ranges) >= _GOOD_SHARE:
                    break
        self.failures += all(_share(ranges) < _TELLING_SHARE for _, ranges in tried)
        if not tried:
            return
        inputs, ranges = max(tried, key=lambda each: _share(each[1]))
        # The mean of nothing is rightly NaN, on any data.
        if is_telling := _share(ranges) >= _TELLING_SHARE or 0 in it.point.values():
            self.fitted |= it.fits
            self.suited |= it.suits
        else:
            self.obstacle = "on the made-up data a result is not finite, or hangs on roundings"
        if is_telling or not it.fits <= self.fitted:
            self.made.append((StoredCase(dict(it.point), inputs, it.reference.outputs, (), is_telling), ranges))

    def cases(self) -> Iterator[StoredCase]:
        share = _ALL_SAMPLES // max(1, sum(len(ranges) for _, ranges in self.made))
        count = min(max(share, _FEWEST_SAMPLES), MOST_SAMPLES)
        for case, ranges in self.made:
            samples = []
            for it, _, is_estimated in ranges:
                misses = min(count, it.positions.size) // _SAMPLES_TO_A_MISS * is_estimated
                samples.append(
                    it._replace(positions=it.positions[:count], low=it.low[:count], high=it.high[:count], misses=misses)
                )
            yield case._replace(samples=tuple(samples))


def cases_for(source: Snapshot, programs: Sequence[Program]) -> StoredCases:
    """`programs` are those of all the targets. Raises an error if one gives other shapes or types than the source."""
    waiting = [_candidate(it, reference_at(source, place), programs) for place, it in enumerate(source.points)]
    least = min((it.reference.cost for it in waiting), default=0)
    maker, budget = _Maker(source), int(np.clip(4 * least, *_OPTIONAL_COST))

    def add_best(worth: Callable[[_Candidate], float]) -> bool:
        best = max(range(len(waiting)), key=lambda place: worth(waiting[place]), default=None)
        if is_found := best is not None and worth(waiting[best]) > 0:
            maker.add(waiting.pop(best))  # type: ignore[arg-type]
        return is_found

    def optional(it: _Candidate, gain: int) -> float:
        is_cheap = it.reference.cost <= max(budget / 4, 2 * least) and maker.cost + it.reference.cost <= budget
        return is_cheap * (len(maker.made) < _OPTIONAL_CASES) * gain / math.sqrt(it.reference.cost + 2**16)

    def needed(it: _Candidate) -> float:
        is_possible = not maker.cost or maker.cost + it.reference.cost <= _NEEDED_COST
        return is_possible * len(it.fits - maker.fitted) / math.sqrt(it.reference.cost + 2**16)

    for point in source.usual:
        add_best(lambda it: optional(it, it.point == point))  # noqa: B023
    while maker.failures < _MOST_FAILURES and add_best(lambda it: optional(it, len(it.suits - maker.suited))):
        pass
    while maker.failures < 2 * _MOST_FAILURES and add_best(needed):
        pass
    return StoredCases([*maker.cases()], maker.obstacle)
