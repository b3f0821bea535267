"""Pooling, upsampling and writes at indices, translated as export does it, with fixed and with open extents."""

import itertools
import math

import numpy as np
import pytest
from compiling import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opgen
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import Written, evaluate, first_fault, graph_of, is_traced, write
from opgen_runtime._launch import make_plan
from opgen_runtime._partition import Request, partition
from opgen_runtime.torch._backend.aten import TRANSLATIONS, Site

aten = torch.ops.aten


def translated(target, arguments):
    """`arguments` gives the operator's from some arrays."""

    def function(*arrays):
        args = arguments(*arrays)
        site = Site(arrays[0].trace, args[0].dtype, True)
        found = TRANSLATIONS[target](site, *args)
        return (site.loose(found),) if is_traced(found) else tuple(found)

    return function


def in_eager(target, arguments, arrays):
    return [it.numpy() for it in tree_leaves(target(*tree_map_only(np.ndarray, torch.from_numpy, arguments(*arrays))))]


def assert_same(found, wanted, what):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5, err_msg=str(what))


def check(target, arguments, *arrays):
    """On the evaluator. It gives the kernels that a call would take."""
    graph = graph_of(translated(target, arguments), arrays)
    assert first_fault(graph.results, arrays, graph.scalars) is None
    found = [it.value for it in evaluate(graph.results, arrays, graph.scalars)]
    assert_same(
        found, in_eager(target, arguments, arrays), (target, [it.shape for it in arrays], arguments(*arrays)[1:])
    )
    # A recording holds it as text. Reading that must add no check of the indices that padding leaves out of range.
    reread = graph_of(Written(write(graph.results, graph.scalars, ())), arrays)
    assert first_fault(reread.results, arrays, reread.scalars) is None
    views = tuple(map(view_of, arrays))
    return len(make_plan(partition, Request(graph.results), views, (None,) * len(found)).problems)


def image(*shape, odd=False):
    """With ties; and if `odd`, with NaN and windows of only -inf."""
    random = np.random.default_rng(math.prod(shape))
    x = random.integers(-4, 5, shape).astype(np.float32) / 4
    return np.where(x == 1, np.float32("nan"), np.where(x < 0.2, np.float32("-inf"), x)) if odd else x


some_and_many = pytest.mark.parametrize("count", [2, pytest.param(40, marks=pytest.mark.slow)])


def settings(*options, count):
    everything = [*itertools.product(*options)]
    return [everything[it] for it in np.random.default_rng(0).permutation(len(everything))[:count]]


WINDOWS = [([2, 2], [], 0), ([3, 3], [2, 2], 1), ([3, 2], [1, 3], [1, 0]), ([6, 5], [2, 3], [3, 1]), ([5, 6], [4], 0)]
IMAGES = [(2, 3, 11, 16), (2, 12, 11)]


@pytest.mark.no_compile
@some_and_many
def test_max_pooling(count):
    for window, dilation, ceil_mode, shape in settings(WINDOWS, [1, [2, 1]], [False, True], IMAGES, count=count):
        for x in (image(*shape), image(*shape, odd=True)):
            check(aten.max_pool2d_with_indices.default, lambda x: (x, *window, dilation, ceil_mode), x)  # noqa: B023
    check(aten.max_pool2d.default, lambda x: (x, [3], [2], [1]), (image(2, 9, 8) * 128 - 1).astype(np.int32))
    check(aten.max_pool1d_with_indices.default, lambda x: (x, [2], [1], [1], [3]), image(2, 3, 2))
    check(aten.max_pool3d_with_indices.default, lambda x: (x, [2, 3, 2], [], [1, 1, 0]), image(2, 5, 6, 7))


@pytest.mark.no_compile
@some_and_many
def test_average_pooling(count):
    for window, *others, shape in settings(WINDOWS, [False, True], [False, True], [None, None, 7], IMAGES, count=count):
        check(aten.avg_pool2d.default, lambda x: (x, *window, *others), image(*shape))  # noqa: B023
    check(aten.avg_pool1d.default, lambda x: (x, [4], [3], [0], True), np.float32([[1, 2, 3, 4, 5, 6]]))


@pytest.mark.no_compile
@pytest.mark.parametrize("target", [aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default], ids=str)
@some_and_many
def test_adaptive_pooling(target, count):
    for *size, shape in settings([1, 2, 6, 11, 17], [1, 4, 7, 16], IMAGES, count=count):
        check(target, lambda x: (x, size), image(*shape))  # noqa: B023


SIZES = [([22, 32], None), ([7, 40], None), ([1, 16], None), (None, [2, 3]), (None, [1.05, 2.05]), (None, [0.6, 1.7])]


@pytest.mark.no_compile
@some_and_many
def test_upsampling(count):
    x = image(2, 3, 11, 16)
    for size, factors in SIZES[-(count // 2) :]:
        for target in (aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec):
            check(target, lambda x: (x, size, factors), x)  # noqa: B023
        for target, aligns in itertools.product(
            (aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec), (False, True)
        ):
            check(target, lambda x: (x, size, aligns, factors), x)  # noqa: B023
    check(aten.upsample_bilinear2d.default, lambda x: (x, [17, 20], False, 1.6, None), x)
    check(aten.upsample_linear1d.default, lambda x: (x, [40], True), x[0])
    check(aten.upsample_nearest3d.vec, lambda x: (x, None, [2, 1.5, 1]), x[None])
    for factor in range(2, min(count, 17)):
        check(aten.upsample_nearest1d.default, lambda x: (x, [3000 * factor]), image(1, 1, 3000))  # noqa: B023


@pytest.mark.no_compile
@pytest.mark.parametrize("shape", [(9,), (32, 32), (32, 33), (9, 9, 9)], ids=str)
def test_only_small_images_disregard_a_factor_that_is_nearly_two(shape):
    target, factor = getattr(aten, f"upsample_nearest{len(shape)}d").vec, 2 + 0.9 / max(shape)
    check(target, lambda x: (x, None, [factor] * len(shape)), image(1, 2, *shape))


@pytest.mark.no_compile
def test_common_layers_take_few_kernels():
    x = image(2, 16, 12, 12)
    assert check(aten.max_pool2d_with_indices.default, lambda x: (x, [3], [2], [1]), x) == 1
    assert check(aten.avg_pool2d.default, lambda x: (x, [3], [1], [1], False, False), x) == 1
    assert check(aten._adaptive_avg_pool2d.default, lambda x: (x, [1, 1]), x) == 1
    assert check(aten.upsample_nearest2d.vec, lambda x: (x, None, [2, 2]), x) == 1
    channels_last = np.moveaxis(image(2, 12, 12, 16), 3, 1)
    assert check(aten.upsample_bilinear2d.vec, lambda x: (x, None, False, [2, 2]), channels_last) == 1
    assert check(aten.upsample_bilinear2d.vec, lambda x: (x, None, False, [2, 2]), x) == 2


@pytest.mark.no_compile
@some_and_many
def test_gradients_of_pooling(count):
    def forward(target, x, *settings):
        results = in_eager(target, lambda x: (x, *settings), [x])
        return image(*results[0].shape) + 3, x, *results[1:]

    for window, ceil_mode, option, shape in settings(
        WINDOWS, [False, True], [False, True], [(2, 12, 12), (1, 2, 24, 12)], count=count
    ):
        options = (*window, [2, 1] if option else 1, ceil_mode)
        arrays = forward(aten.max_pool2d_with_indices.default, image(*shape), *options)
        check(aten.max_pool2d_with_indices_backward.default, lambda dy, x, at: (dy, x, *options, at), *arrays)  # noqa: B023
        options = (*window, ceil_mode, option, None)
        check(
            aten.avg_pool2d_backward.default,
            lambda dy, x: (dy, x, *options),  # noqa: B023
            *forward(aten.avg_pool2d.default, image(*shape), *options),
        )
    arrays = forward(aten.avg_pool2d.default, np.float32([[[1, 2, 3, 4, 5, 6]]]), [1, 4], [1, 3], 0, True)
    check(aten.avg_pool2d_backward.default, lambda *arrays: (*arrays, [1, 4], [1, 3], 0, True, True, None), *arrays)


@pytest.mark.no_compile
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.slow_cases("near|cubic")
def test_gradients_of_upsampling(mode):
    for (size, factors), aligns in itertools.product(SIZES[:2] + SIZES[3:4] + SIZES[5:], {False, "near" not in mode}):
        dy = image(*torch.nn.functional.interpolate(torch.empty(IMAGES[0]), size, factors).shape)
        check(torch.ops.opgen.upsample_backward.default, lambda dy: (dy, IMAGES[0], mode, aligns, factors), dy)  # noqa: B023


AT = np.array([3, 0, 4])
WRITES = {
    "index_copy": (aten.index_copy.default, lambda x, i, v: (x, -2, i, v[:, :, :3]), AT),
    "one index": (aten.index_copy.default, lambda x, i, v: (x[0, 0, :, 0], 0, i, v[0, 0, 0, 0, ...]), np.array(2)),
    "scatter": (aten.scatter.src, lambda x, i, v: (x, 2, i, v), np.broadcast_to(AT[:, None], (2, 4, 3, 6)).copy()),
    "a part": (aten.scatter.src, lambda x, i, v: (x, 3, i, v), np.tile(AT, (1, 3, 2, 1))),
    "a token": (aten.scatter.src, lambda x, i, v: (x, 2, i, v), np.full((2, 4, 1, 6), 3)),
    "a number": (aten.scatter.value, lambda x, i, v: (x, 2, i, 1.5), np.tile(AT[:, None], (2, 4, 2, 6))),
    "positions": (aten.index_put.default, lambda x, i, v: (x, [None, None, i], v[:, :, :3]), AT - 5),
    "broadcast": (aten.index_put.default, lambda x, i, v: (x, [None, None, i[None]], v[0, 0, 0]), AT.astype(np.int32)),
    "adjacent": (aten.index_put.default, lambda x, i, v: (x, [None, i[:2, None], i], v[:, :2, :3]), AT),
    "apart": (aten.index_put.default, lambda x, i, v: (x, [None, i[:2], None, i[1:]], v[:, :2, :, 0]), AT),
    "each row's own": (aten.index_put.default, lambda x, i, v: (x, [i[1:2], None, i], v[0, :3, :4]), AT),
    "sums": (aten.scatter_add.default, lambda x, i, v: (x, 3, i, v), np.tile([3, 0, 3], (1, 3, 2, 1))),
    "sums of rows": (aten.index_add.default, lambda x, i, v: (x, 2, i, v[:, :, :3]), AT // 4),
    "sums apart": (aten.index_put.default, lambda x, i, v: (x, [i[:1], None, i], v[0, :3, :4], True), AT // 4),
    "mask": (aten.index_put.default, lambda x, i, v: (x, [None, i], v[0, 0, 0, 0, ...]), np.arange(4) > 1),
}


@pytest.mark.no_compile
@pytest.mark.parametrize("name", WRITES)
def test_writes(name):
    target, arguments, at = WRITES[name]
    arrays = [image(2, 4, 5, 6), at, np.arange(240, dtype=np.float32).reshape(2, 4, 5, 6)]
    check(target, arguments, *arrays)
    for distance in (-20, 20) if name != "mask" else ():
        arrays[1] = np.asarray(at + distance)
        graph = graph_of(translated(target, arguments), arrays)
        assert first_fault(graph.results, arrays, graph.scalars).error is opgen.BadIndex


@pytest.mark.no_compile
@pytest.mark.parametrize("name", ["index_copy", "scatter", "a token", "positions", "adjacent", "apart"])
def test_a_write_in_place_is_one_kernel(name):
    target, arguments, at = WRITES[name]
    arrays = [image(2, 4, 5, 6), at, image(2, 4, 5, 6)]
    views, graph = tuple(map(view_of, arrays)), graph_of(translated(target, arguments), arrays)
    (problem,) = make_plan(partition, Request(graph.results, ((0, 0),)), views, views[:1]).problems
    assert problem.formula.scatters


def zero(x):
    return (x[0, 0, 0, :1] > 9).astype(np.int64)


OPEN = {
    "max": (aten.max_pool2d_with_indices.default, lambda x: (x, [3, 3], [2, 2], [1, 1], [1, 1], True)),
    "max, unpadded": (aten.max_pool2d.default, lambda x: (x, [2, 2])),
    "max, large": (aten.max_pool2d_with_indices.default, lambda x: (x, [6, 6], [2, 3], [0, 2])),
    "average": (aten.avg_pool2d.default, lambda x: (x, [3, 3], [2, 2], [1, 1], True, False)),
    "global": (aten._adaptive_avg_pool2d.default, lambda x: (x, [1, 1])),
    "adaptive": (aten._adaptive_avg_pool2d.default, lambda x: (x, [7, 3])),
    "adaptive max": (aten.adaptive_max_pool2d.default, lambda x: (x, [1, 3])),
    "nearest": (aten.upsample_nearest2d.vec, lambda x: (x, None, [2.0, 1.5])),
    "bilinear": (aten.upsample_bilinear2d.vec, lambda x: (x, None, True, [2.0, 2.0])),
    "bicubic": (aten.upsample_bicubic2d.vec, lambda x: (x, [x.shape[3], 9], False, None)),
    "written": (aten.index_put.default, lambda x: (x, [None, zero(x), None, zero(x) - 1], x[:, 1, :, 2])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPEN)
def test_with_open_extents(name, device):
    batch, height, width = opgen.Dim("batch", min=2, max=9), *(opgen.Dim(it, min=6, max=999) for it in "hw")
    function = translated(*OPEN[name])
    program = opgen.export(
        lambda x: function(x), (image(2, 3, 11, 16),), dynamic_shapes=({0: batch, 2: height, 3: width},)
    )
    for shape in ((2, 3, 6, 6), (3, 3, 21, 8), (2, 3, 14, 37)):
        x = image(*shape)
        assert_same(program(x, device=device), in_eager(*OPEN[name], [x]), shape)
