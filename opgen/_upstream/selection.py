"""Which problems of a batch this process runs."""

import collections
import itertools
import math
import random
from collections.abc import Hashable, Iterator

from . import values
from .batch import Batch, Combination
from .cases import is_backward, skip_reason

# Work is counted in small problems. Compiling a formula's kernels is worth many of them.
ELEMENTS_PER_UNIT = 50_000
UNITS_PER_FORMULA = 200


def _formula(problem: Combination) -> Hashable:
    """Problems that differ in this share no kernel."""
    options = problem.options
    post_ops = tuple((op.name, *(it.dtype for it in op.operands)) for op in values.post_ops(options["attr-post-ops"]))
    attributes = bool(options["attr-scales"]), post_ops, bool(options["attr-dropout"])
    return is_backward(problem), options["sdt"], options.get("ddt"), options.get("alg"), attributes


def _work(problem: Combination) -> int:
    return 0 if skip_reason(problem) else 1 + math.prod(problem.shapes[0]) // ELEMENTS_PER_UNIT


class Selection:
    """Problems with their numbers in the whole batch: a seeded sample of those that can run, then a shard of it."""

    def __init__(self, batch: Batch, sample: int | None, seed: int, shard: tuple[int, int] | None) -> None:
        self._batch = batch
        self._chosen = bytearray(b"\1") * sum(1 for _ in batch)
        if sample is not None:
            runnable = [index for index, problem in self if not skip_reason(problem)]
            self._chosen = bytearray(len(self._chosen))
            for index in random.Random(seed).sample(runnable, min(sample, len(runnable))):
                self._chosen[index] = 1
        self.total = len(self)
        if shard is not None:
            self._keep_shard(*shard)

    def __len__(self) -> int:
        return self._chosen.count(1)

    def __iter__(self) -> Iterator[tuple[int, Combination]]:
        return itertools.compress(enumerate(self._batch), self._chosen)

    def _keep_shard(self, number: int, count: int) -> None:
        """Line the problems up by formula and cut the line evenly, so that shards share few kernels."""
        totals: dict[Hashable, int] = collections.Counter()
        for _, problem in self:
            totals[_formula(problem)] += _work(problem)
        spans = {formula: total and total + UNITS_PER_FORMULA for formula, total in totals.items()}
        starts = dict(zip(spans, itertools.accumulate(spans.values(), initial=0)))
        length, done = sum(spans.values()), dict.fromkeys(spans, 0)
        for index, problem in self:
            formula, work = _formula(problem), _work(problem)
            if work:
                middle = starts[formula] + (done[formula] + work // 2) * spans[formula] // totals[formula]
            self._chosen[index] = (middle * count // length if work else index % count) == number - 1
            done[formula] += work
