"""`vjp` and `value_and_grad`."""

import numpy as np
import pytest
from random_graphs import bounds_of
from test_fuse import BF16, F32, layers, normal

import opgen
from opgen_runtime._graph import OPERATIONS


def gradients(function, *inputs, device="cpu"):
    inputs = [F32(it) for it in inputs]
    return opgen.vjp(lambda *values: function(*values).sum(), device=device)(1.0, *inputs)


def traced_gradients(function, *inputs):
    """From the evaluator, with nothing compiled."""
    return [it.value for it in bounds_of(opgen.vjp(lambda *values: function(*values).sum()), [1.0, *inputs])]


def test_the_branch_not_taken_never_leaks(device):
    (found,) = gradients(lambda x: np.where(x > 0, np.sqrt(x), 0), [-4, 0, 9], device=device)
    np.testing.assert_allclose(found, [0, 0, 0.1666667], rtol=1e-6)


def test_a_power_at_base_zero(device):
    found = gradients(np.power, [0, 0, 0, 2], [0, 1, 3, 3], device=device)
    np.testing.assert_allclose(found, [[0, 1, 0, 12], [0, 0, 0, 5.545177]], rtol=1e-6)


def test_kinks(device):
    x = [-3, -2, 0, 5, 6]
    found = gradients(lambda a, b: np.clip(a, -2, 5) + abs(b), x, x, device=device)
    np.testing.assert_array_equal(found, [[0, 1, 1, 1, 0], [-1, -1, 0, 1, 1]])


@pytest.mark.parametrize(
    "function, x, wanted",
    [
        (lambda x: np.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: np.minimum(x, x), [3], [1]),
        (np.max, [2, 1, 2, 2, 2], [0.25, 0, 0.25, 0.25, 0.25]),
        (np.min, [1, 1, 3], [0.5, 0.5, 0]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (np.prod, [0, 0, 3], [0, 0, 0]),
        (lambda x: x[[0, 0, -1, 7]], [1, 2, 3], [2, 0, 1]),
        (lambda x: opgen.top_k(x, 2).values * [1, 10], [1, 3, 1, 0], [10, 1, 0, 0]),
        (np.cumsum, [1, 2, 3], [3, 2, 1]),
        (lambda x: x - x.max(), [1, 2, 3], [1, 1, -2]),
        (lambda x: np.log(x)[1:], [0, 1, 2], [0, 1, 0.5]),
        (lambda x: np.rint(x) + x.astype(np.int32), [1.2], [0]),
    ],
)
def test_ties_zeros_and_indices(function, x, wanted):
    np.testing.assert_array_equal(traced_gradients(function, np.float64(x))[0], wanted)


@pytest.mark.parametrize(
    "name", [name for name, it in OPERATIONS.items() if it.slopes and name not in ("scale", "weigh")]
)
def test_each_operations_slopes_match_central_differences(name):
    special = pytest.importorskip("scipy.special") if not hasattr(np, name) else np
    ufunc = getattr(special, name)
    inputs = [np.array([0.3, 0.8, -0.45]) + (name == "arccosh") * 2, np.array([0.7, -0.35, 2.0])][: ufunc.nin]
    if name in ("power", "sqrt") or name.startswith("log"):
        inputs[0] = abs(inputs[0])
    for place, found in enumerate(traced_gradients(ufunc, *inputs)):
        ahead, behind = (ufunc(*(it + step * (n == place) for n, it in enumerate(inputs))) for step in (1e-6, -1e-6))
        np.testing.assert_allclose(found, (ahead - behind) / 2e-6, rtol=1e-7, atol=1e-9)


@pytest.mark.slow_cases(but="cpu-shape0|vulkan-shape1")
@pytest.mark.parametrize("shape, dtype", [((3, 101, 256), F32), ((263, 4104), BF16)])
def test_a_norms_gradients_read_their_inputs_once(shape, dtype, device):
    (x, dy), (w, b) = normal(2, *shape, dtype=dtype), normal(2, shape[-1], dtype=dtype)
    gradient = opgen.vjp(layers.layer_norm, device=device)
    first, second = gradient.explain(dy, x, w, b).kernels
    assert first.bytes_read == 2 * x.nbytes + w.nbytes and second.bytes_read < x.size * 1.1
    found, again = gradient(dy, x, w, b), gradient(dy, x, w, b)
    x, dy, w = (it.astype(float).reshape(-1, shape[-1]) for it in (x, dy, w))
    root = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    unit, g = (x - x.mean(-1, keepdims=True)) / root, dy * w
    dx = (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True)) / root
    for got, repeated, wanted in zip(found, again, (dx.reshape(shape), (dy * unit).sum(0), dy.sum(0))):
        assert got.dtype == dtype and got.tobytes() == repeated.tobytes()
        np.testing.assert_allclose(got.astype(float), wanted, rtol=1e-5 if dtype == F32 else 2**-8, atol=3e-5)


def cross_entropy_by_hand(x, labels):
    top = x.max(-1, keepdims=True)
    return (top[:, 0] + np.log(np.exp(x - top).sum(-1)) - x[np.arange(len(x)), labels]).mean()


@pytest.mark.slow_cases(but="cpu-cross|vulkan-mean")
@pytest.mark.parametrize("function", [layers.mean_cross_entropy, cross_entropy_by_hand])
def test_a_loss_and_its_gradient_share_a_sweep(function, device):
    x, labels = normal(70, 1001), np.arange(70) * 13
    both = opgen.value_and_grad(function, device=device)
    plan = both.explain(x, labels)
    assert len(plan.kernels[0].reductions) == 1 and plan.bytes_moved < plan.bytes_needed * 1.01
    (loss, dx), wanted = both(x, labels), layers.softmax(x.astype(float))
    wanted[np.arange(70), labels] -= 1
    np.testing.assert_allclose(loss, function(x, labels), rtol=1e-6)
    np.testing.assert_allclose(dx, wanted / 70, rtol=3e-6)


def test_the_gradient_of_halves_is_stored_by_halves():
    plan = opgen.vjp(layers.swiglu).explain(normal(8, 64), normal(8, 128))
    assert [it.length for it in plan.kernels] == [8 * 64]


def test_argnums_several_results_and_nesting():
    def function(x, n, pair, scale=1):
        return x * pair[0] * scale, n, (x + pair[1]).sum()

    x, n = F32([1, 2]), np.arange(2)
    dx, (da, db) = opgen.vjp(function)((x, None, 2.0), x, n, (x + 1, x), scale=3)
    np.testing.assert_array_equal([dx, da, db], [[8, 20], [3, 12], [2, 2]])
    np.testing.assert_array_equal(opgen.vjp(opgen.fuse(np.multiply), argnums=1)(x, x, x), x * x)


def test_a_gradient_has_a_gradient():
    slope = opgen.value_and_grad(lambda x: (x**3).sum())
    assert opgen.vjp(lambda x: slope(x)[1], 0)(F32([1, 1]), F32([2, 5])).tolist() == [12, 30]


X, N = normal(4, 3), np.arange(4)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: opgen.vjp(np.take, 1)(X[0], X, N), "argument 1 has type s64"),
        (lambda: opgen.vjp(np.add, 1)(X, X, 2.0), "argument 1 is not an array"),
        (lambda: opgen.vjp(np.exp, 1)(X, X), "names argument 1"),
        (lambda: opgen.vjp(np.exp)(X[0], X), "dy has the shape 3, but the result has 4x3"),
        (lambda: opgen.vjp(lambda x: (x, x))(X, X), "each of the function's 2 results"),
        (lambda: opgen.vjp(np.negative)(N, N), "nothing to differentiate"),
        (lambda: opgen.value_and_grad(np.exp)(X), "one scalar float, not 4x3 f32"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(opgen.InvalidArgument, match=cause):
        call()


def test_a_large_tables_gradient_is_refused():
    table, ids = np.broadcast_to(F32(0), (50_000, 768)), np.zeros(4096, np.int64)
    with pytest.raises(opgen.Unimplemented, match="embedding table"):
        opgen.vjp(lambda t, i: t[i]).explain(table[:4096], table, ids)


@pytest.mark.parametrize("norm", [np.linalg.norm, np.std, lambda x, axis: np.linalg.norm(x, 3, axis)])
def test_a_row_of_zeros_has_a_norm_with_gradient_zero(norm):
    gradient = opgen.vjp(lambda x: norm(x, axis=-1), 0)(np.ones(2, np.float32), np.float32([[0, 0], [0, 2]]))
    assert gradient[0].tolist() == [0, 0] and gradient[1, 1] > 0
