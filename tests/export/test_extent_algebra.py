"""Open extents against Python's own integers."""

import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opgen_runtime._extents import (
    Facts,
    Trial,
    ceil_div,
    count_of,
    evaluator,
    every_branch,
    holds_at,
    is_symbolic,
    isqrt,
    largest,
    on_open_extents,
    part_of,
    power_of_two,
    smallest,
    span,
    stored,
    uncovered,
    whole_operation,
)

RANGES = {"a": (0, 9), "b": (1, 7)}
POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(10), range(1, 8))]
OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, smallest, largest),
    *(lambda x, y, by=by: (x + y) // by for by in (2, 3, 4, -2)),
    lambda x, y: x % 2 + y % 4,
    lambda x, y: x // largest(y, 1),
    lambda x, y: ceil_div(x, largest(y, 1)),
    lambda x, y: power_of_two(x / 3) + isqrt(largest(y, 0)),
    lambda x, y: math.floor(x * 0.3) - math.ceil(y / largest(x, 1)),
    lambda x, y: x if x > y else x - y,
    lambda x, y: 3 if x == y else y,
]
TREES = st.recursive(
    st.sampled_from(["a", "b", "a", "b", -3, 0, 1, 2, 6]),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
ENDS = st.sampled_from([None, None, "a", "b", -1, 2, -4, 5]) | st.tuples(
    st.just(operator.sub), st.just(3), st.just("b")
)


def worked_out(tree, extents):
    if isinstance(tree, tuple):
        return tree[0](*(worked_out(it, extents) for it in tree[1:]))
    return extents.get(tree, tree)


def open_extents():
    return {name: whole_operation("extent", name) for name in RANGES}


@settings(max_examples=150)
@given(TREES)
def test_an_expression_has_pythons_value_and_stays_in_its_range(tree):
    facts = Facts.of_extents(RANGES)
    number = every_branch(lambda: worked_out(tree, open_extents()), facts)
    low, high = facts.range(number.form) if is_symbolic(number) else (number, number)
    for point in POINTS:
        assert low <= evaluator(point)(stored(number)) == worked_out(tree, point) <= high


@pytest.mark.slow
@settings(max_examples=100)
@given(TREES, ENDS, ENDS, st.sampled_from([None, 2, 3, -1, -2]))
def test_regions_cover_the_ranges_and_each_is_right_wherever_its_guards_hold(tree, start, stop, step):
    def run(extents):
        kept = part_of(span(extents["a"]), slice(worked_out(start, extents), worked_out(stop, extents), step))
        return worked_out(tree, extents), count_of(kept), kept.start if count_of(kept) > 0 else 0

    regions = []
    while (point := uncovered([guards for guards, _ in regions], RANGES)) is not None:
        trial = Trial(Facts.of_extents(RANGES), point)
        regions.append((trial.guards, on_open_extents(trial, run)))
    for point in POINTS:
        found = [[evaluator(point)(stored(it)) for it in own] for guards, own in regions if holds_at(guards, point)]
        assert found and all(it == [*run(point)] for it in found)
