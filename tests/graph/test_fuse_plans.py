"""How functions are cut into kernels. Most of these only plan."""

import numpy as np
import pytest

import opgen
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import graph_of
from opgen_runtime._partition import Request, partition

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def repeated(step, count):
    def function(x, *others):
        for _ in range(count):
            x = step(x, *others)
        return x

    return function


def test_a_chain_of_gathers_is_cut():
    shuffled = opgen.fuse(repeated(lambda x, order: x[order], 40))
    assert len(shuffled.explain(normal(8, 4), RANDOM.permutation(8)).kernels) <= 10


def test_a_cut_through_a_long_sum_stores_only_the_sum_so_far():
    def blur(x, w):
        return sum(x[i : i + 96, j : j + 96] * w[i, j] for i in range(5) for j in range(5))

    explained = opgen.fuse(blur).explain(normal(100, 100), normal(5, 5))
    assert [it.bytes_written for it in explained.kernels] == [96 * 96 * 4] * 2


def test_each_layer_of_a_decoder_is_the_same_few_kernels():
    def layer(x, up, down):
        hidden = np.tanh((up * (x / np.sqrt((x * x).mean()))).sum(-1) + 1) * (up * x).sum(-1)
        return x + (down * hidden).sum(-1)

    decoder, arguments = repeated(layer, 20), (normal(128), normal(256, 128) / 30, normal(128, 256) / 300)
    kernels = opgen.fuse(decoder).explain(*arguments).kernels
    assert len(kernels) == 3 * 20 and len({it.bytes_read for it in kernels}) == 3
    np.testing.assert_allclose(opgen.fuse(decoder)(*arguments), decoder(*arguments), atol=1e-4)


def test_a_loop_over_a_long_axis_is_refused():
    with pytest.raises(opgen.Unimplemented, match="20,000"):
        opgen.fuse(lambda x: np.stack(list(x)))(normal(10**6))


def test_a_long_chain_of_reductions_fills_each_kernel():
    assert len(opgen.fuse(repeated(lambda x: opgen.softmax(x) * 3, 20)).explain(normal(300, 256)).kernels) <= 4


def test_a_kernel_does_not_repeat_costly_work_in_many_sweeps():
    normalised = repeated(lambda x: x / x.sum(-1, keepdims=True), 10)
    explained = opgen.fuse(lambda x: normalised(repeated(np.sin, 11)(x))).explain(normal(300, 256))
    assert [len(it.reductions) for it in explained.kernels] == [0, 10]
    assert len(opgen.fuse(lambda x: normalised(np.sin(x))).explain(normal(300, 256)).kernels) == 1


@pytest.mark.no_compile
def test_two_reshaped_maps_beside_their_column_sums_both_follow_memory():
    def gradients(q, k, angles):
        maps = q * angles, k * angles
        return *maps, *(it.reshape(-1, 64).sum(0) for it in maps)

    arrays = normal(8, 16, 4, 16), normal(8, 16, 4, 16), normal(16, 1, 16)
    plan = partition(Request(graph_of(gradients, arrays).results), tuple(map(view_of, arrays)), (None,) * 4)
    for problem in plan.problems:
        outputs = [view for slot, view in zip(problem.formula.slots, problem.views) if slot.role == "output"]
        assert len({it.strides for it in outputs}) <= 1
    assert len(plan.problems) == 1
