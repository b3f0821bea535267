"""Sums of rows at indices."""

import numpy as np
import pytest

import opgen
from opgen_runtime import _arrays, _graph, _partition, _schedule
from opgen_runtime._devices import parse_target


def bags(table, indices):
    return table[indices].sum(1)


def arguments(width):
    random = np.random.default_rng(0)
    return random.integers(-9, 9, (50, width)).astype(np.float32), random.integers(0, 50, (300, 37))


@pytest.mark.no_compile
@pytest.mark.parametrize("target", ["cuda:sm_90", "cpu:x86-64-v3"])
def test_vectors_lie_along_the_rows_and_not_along_the_indices(target):
    request = _partition.Request(_graph.graph_of(bags, arrays := arguments(64)).results)
    problem = _partition.partition(request, tuple(map(_arrays.view_of, arrays)), (None,)).problems[-1]
    kernel = _schedule.default_kernel(problem.formula, _schedule.geometry_of(problem), parse_target(target))
    assert kernel.schedule.column and kernel.schedule.width >= 4
    assert [it.lanes for it in kernel.accesses].count("strided") == 0


@pytest.mark.slow_cases(but="64")
@pytest.mark.parametrize("width", [64, 5])
def test_each_bag_has_its_own_rows(device, width):
    given = arguments(width)
    assert np.array_equal(np.asarray(opgen.fuse(bags)(*given, device=device)), bags(*given))
