"""`sliding_window_view` in fused functions: pooling and stencils."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows
from random_graphs import RandomFunction, assert_central_differences, assert_traced_as_numpy, check

import opgen
from opgen._jit import operators_for
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import Written, graph_of, write
from opgen_runtime._partition import Request, partition

X = np.random.default_rng(0).standard_normal((2, 3, 12, 18)).astype(np.float32)


def padded(x, width, **options):
    return np.pad(x, ((0, 0), (0, 0), (width, width), (width, width)), **options)


def max_pool(x):
    return windows(padded(x, 1, constant_values=-np.inf), (3, 3), (2, 3))[:, :, ::2, ::2].max((-2, -1))


def blur(x):
    return windows(padded(x * x, 2), (5, 5), (-2, -1))[..., ::2, ::2].mean((-2, -1))


def stencil(x):
    near = windows(padded(x, 1), (3, 3), (2, 3))
    return near[..., 0, 1] + near[..., 2, 1] + near[..., 1, 0] + near[..., 1, 2] - 4 * x


def moving_variance(x):
    return windows(x, 4, -1).var(-1)


def twice(x):
    return windows(x, (2, 3), (3, 3)).sum((-1, -2))


FUNCTIONS = [max_pool, blur, stencil, moving_variance, twice]


@pytest.mark.slow_cases(but="cpu-(max_pool|twice)")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_of_windows_is_one_kernel(function, device):
    plan = partition(Request(graph_of(function, [X]).results), (view_of(X),), (None,))
    assert len(plan.problems) == 1 and not plan.temporaries
    check(function, [X], opgen.fuse(function)(X, device=device))


@pytest.mark.parametrize("function", [*FUNCTIONS, lambda x: windows(x, (1, 0, 12, 2))])
def test_windows_are_traced_as_numpy_and_written_as_text(function):
    assert_traced_as_numpy(function, X)
    graph = graph_of(function, [X])
    assert graph_of(Written(write(graph.results[0], graph.scalars, [X])), [X]).results == graph.results


@pytest.mark.slow
def test_a_window_over_merged_axes_copies_first():
    def function(x):
        return windows(x.transpose(0, 1, 3, 2).reshape(6, -1), 5, 1).sum(-1)

    check(function, [X], opgen.fuse(function)(X))


@pytest.mark.slow
def test_a_stencil_in_place_reads_the_old_values():
    x = X.copy()
    check(stencil, [X], opgen.fuse(stencil)(x, out=x))


def test_the_gradient_of_overhanging_windows():
    def pool(x):
        return windows(np.pad(x, (0, 1)), 4)[::3].sum(-1) / np.float32([4, 3])

    x = np.float32([1, 2, 3, 4, 5, 6])
    assert opgen.fuse(pool)(x).tolist() == [2.5, 5]
    _, gradient = opgen.value_and_grad(lambda x: pool(x).sum())(x)
    np.testing.assert_allclose(np.ravel(gradient), [1 / 4, 1 / 4, 1 / 4, 7 / 12, 1 / 3, 1 / 3], rtol=1e-6)


@pytest.mark.parametrize(
    "text, message",
    [
        ("np.lib.stride_tricks.sliding_window_view(x0, 13, 2)", "13 does not fit the shape 2x3x12x18"),
        ("sliding_window_view(x0, 3)", "one extent for each of 4 axes"),
        ("sliding_window_view(x0, -1, 0)", "negative"),
    ],
)
def test_a_bad_window_is_refused(text, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        graph_of(Written(text), [X])


def test_a_window_is_read_only():
    def function(x):
        windows(x, 2, 0)[0] = 1
        return x

    with pytest.raises(opgen.InvalidArgument, match="read-only"):
        graph_of(function, [X])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
@pytest.mark.parametrize("function", [max_pool, moving_variance])
def test_the_plain_forms_have_windows(function, form):
    check(function, [X], operators_for(form).fuse(function)(X))


@pytest.mark.slow
def test_pooling_with_open_extents(command, tmp_path):
    dims = {0: opgen.Dim("n", min=1), 2: opgen.Dim("h", min=1, max=999), 3: opgen.Dim("w", min=1, max=999)}
    program = opgen.export(max_pool, (X,), dynamic_shapes=(dims,))
    for x in X, X[:1, :, :1, :2].copy(), X[:, :, :7, :5].copy():
        check(max_pool, [x], program(x))
    status, out, _ = command(f"verify {opgen.save({'pool': program}, tmp_path / 'ops.opgen', targets=['cpu'])}")
    assert status == 0 and "0 failed, 0 unsupported" in out, out


class RandomWindows(RandomFunction):
    def draw(self, x):
        if not x.ndim or self.random.random() < 0.6:
            return super().draw(x)
        axis, length, width = self.random.randrange(x.ndim), self.random.randint(1, 4), self.random.choice([0, 1, 2])
        widths = [(width * (it == axis),) * 2 for it in range(x.ndim)]
        return lambda a, b: windows(np.pad(a, widths), length, axis)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_windows(seed):
    function = RandomWindows(seed)
    check(function, function.inputs, opgen.fuse(function)(*function.inputs))


@pytest.mark.slow
@pytest.mark.parametrize("function", [max_pool, blur, twice])
def test_gradients_of_windows(function):
    x, numbers = X.astype(np.float64), np.random.default_rng(1)
    dy = numbers.standard_normal(function(x).shape)
    gradients = opgen.vjp(function)(dy, x)
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    assert_central_differences(lambda x: (function(x),), [x], [dy], gradients, numbers)
