"""Images with their channels last: groups of channels, windows and resampling keep whole vectors."""

import numpy as np
import pytest

import opgen
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import graph_of
from opgen_runtime._partition import Request, partition
from opgen_runtime._schedule import geometry_of

RANDOM = np.random.default_rng(0)


def image(*shape):
    """Given as batch, channels, height and width."""
    return np.moveaxis(RANDOM.standard_normal((shape[0], *shape[2:], shape[1]), np.float32), -1, 1)


def large_geometries(function, *arrays):
    results = graph_of(function, arrays).results
    plan = partition(Request(results), tuple(map(view_of, arrays)), (None,) * len(results))
    return [geometry_of(it) for it in plan.problems if it.work >= arrays[0].size]


def group_norm(x, weights):
    rows = x.reshape(len(x), 8, x.shape[1] // 8, -1)
    normal = (rows - rows.mean((2, 3), keepdims=True)) / np.sqrt(rows.var((2, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * weights[:, None, None]


@pytest.mark.no_compile
@pytest.mark.parametrize("size", [2, 4, 10, 16, 60])
def test_a_group_norm_sweeps_all_channels_twice(size):
    sweeps = large_geometries(group_norm, image(4, 8 * size, 64, 64), np.ones(8 * size, np.float32))
    assert [it.inner(it.column).extent for it in sweeps] == [8 * size] * 2


@pytest.mark.no_compile
def test_with_the_channels_first_it_stays_one_kernel():
    assert len(large_geometries(group_norm, image(8, 80, 64, 64).copy(), np.ones(80, np.float32))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 10])
def test_its_variance_is_right_where_means_are_far_from_zero_and_from_each_other(device, size):
    x, weights = image(3, 8 * size, 64, 48), RANDOM.standard_normal(8 * size, np.float32)
    x += 1000 + 3 * weights[:, None, None]
    x[1, 5, 2, 3] = np.inf
    with np.errstate(invalid="ignore"):
        wanted = group_norm(x.astype(np.float64), weights)
    np.testing.assert_allclose(opgen.fuse(group_norm)(x, weights, device=device), wanted, atol=3e-4)


def masked_moment(x):
    return np.tril(x).sum((1, 2, 3))


@pytest.mark.no_compile
def test_a_sum_that_needs_positions_follows_memory_but_a_search_does_not():
    x = image(4, 48, 9, 7)
    assert [it.swept[-1].extent for it in large_geometries(masked_moment, x)] == [48]
    assert [it.swept[-1].extent for it in large_geometries(lambda x: x.reshape(4, -1).argmax(1), x)] == [63]


@pytest.mark.slow
def test_such_a_sum_is_numpys(device):
    x = image(4, 48, 9, 7)
    np.testing.assert_allclose(opgen.fuse(masked_moment)(x, device=device), masked_moment(x), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_large_costly_map_with_operands_for_each_row_and_channel(gpu, dtype):
    """CUDA gives a thread two vectors of it."""

    def function(x, weights, rows, at):
        return np.tanh(x[at] * weights) * np.exp(rows[:, None]), x > weights

    x, weights, rows = (RANDOM.standard_normal(it).astype(dtype) for it in ((2**15 + 3, 144), 144, 2**15 + 3))
    arguments = x, weights, rows, RANDOM.permutation(len(x))
    found, wanted = opgen.fuse(function)(*arguments, device=gpu), function(*arguments)
    np.testing.assert_allclose(found[0], wanted[0], rtol=8 * np.finfo(dtype).eps, atol=1e-5)
    assert np.array_equal(found[1], wanted[1])
