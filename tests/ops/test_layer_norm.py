import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen_runtime._ops import Case, on_graph

RANDOM = np.random.default_rng(0)
X, DY = RANDOM.standard_normal((2, 12, 67), np.float32)
W, B = RANDOM.standard_normal((2, 67), np.float32)
SIZES = np.array([1e-33, 1e-23, 1e-19, 1e-9, 1e-3, 1, 1e9, 1e15, 3e18, 1e20, 1e30, 8e37], np.float32)[:, None]


def results(x, dy=DY, **keywords):
    return opgen.layer_norm(x, W, B, **keywords), *opgen.layer_norm_backward(x, W, dy, **keywords)


def assert_like_torch(got, x, dy=DY, eps=1e-5):
    """Compare y, dx, dw and db with torch's in f64, each row on its own scale."""
    torch = pytest.importorskip("torch")
    *inputs, dy = (torch.tensor(it.astype(np.float64), requires_grad=True) for it in (x, W, B, dy))
    y = torch.nn.functional.layer_norm(inputs[0], W.shape, *inputs[1:], eps)
    for ours, theirs in zip(got, (y, *torch.autograd.grad(y, inputs, dy)), strict=True):
        size = abs(theirs := theirs.detach().numpy()).max(-1, keepdims=True)
        assert_allclose(ours / size, theirs / size, rtol=0, atol=6e-7, equal_nan=False)


@pytest.mark.parametrize("eps", [0, 2e-38, 1e-5, 3e38])
def test_rows_of_any_size_agree_with_torch(device, eps):
    x, dy = X * SIZES, DY * np.where(SIZES > 1e29, np.float32(1e6), 1)  # So that dx is a normal number.
    assert_like_torch(results(x, dy, eps=eps, device=device), x, dy, eps)


def test_a_large_mean_does_not_cancel(device):
    y = opgen.layer_norm(np.array([500000, 500001, 500005], np.float32), device=device)
    assert_allclose(y, [-0.9258191, -0.4629096, 1.388729], rtol=1e-6)
    x = X + np.float32(1e6)
    assert_like_torch(results(x, device=device), x)


@pytest.mark.parametrize(
    ("dtype", "length"), [(np.float32, 7), (np.float32, 67), (ml_dtypes.bfloat16, 100003), (np.float16, 100003)]
)
def test_a_constant_row_is_zeros(dtype, length):
    info = ml_dtypes.finfo(dtype)
    values = np.array([777.7, 0.1, 0, -1 / 3, info.max, -info.max, info.tiny], dtype)
    assert not opgen.layer_norm(np.repeat(values[:, None], length, 1)).any()


def test_a_constant_row_gives_the_bias_and_the_gradient_of_a_row_of_zeros(device):
    y, dx, dw, _ = results(np.repeat(SIZES * np.float32(3.3), 67, 1), device=device)
    assert_array_equal(y, np.broadcast_to(B, X.shape))
    assert_allclose(dx, results(0 * X, device=device)[1], rtol=1e-6)
    assert not dw.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ends_of_the_range(dtype):
    info, signs = np.finfo(dtype), np.tile(np.array([1, -1, -1, -1], dtype), 17)
    x = np.array([[info.max], [4 * info.tiny]], dtype) * signs
    assert_allclose(opgen.layer_norm(x, eps=0), [np.where(signs > 0, 3**0.5, -(3**-0.5))] * 2, rtol=4 * info.eps)


def test_infinity_and_nan_stay_in_their_rows(device):
    x = X.copy()
    x[1, 3], x[2, 66] = np.inf, np.nan
    y = opgen.layer_norm(x, W, B, device=device)
    assert np.isnan(y[1:3]).all()
    assert_array_equal(y[3:], opgen.layer_norm(X, W, B, device=device)[3:])


def test_in_place():
    y, dx, *_ = results(X)
    x, dy = X.copy(), DY.copy()
    opgen.layer_norm_backward(x, W, dy, out=(dy, None, None))
    assert opgen.layer_norm(x, W, B, out=x) is x
    assert_array_equal([x, dy], [y, dx])


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_a_row_is_reduced_twice_and_read_once(dtype):
    for op, out in (("layer_norm", "x"), ("layer_norm_backward", ["dy", "weights", {"shape": "4096"}])):
        plan = Case.from_entry({"op": op, "shape": "32768x4096", "dtype": dtype, "out": out}).planned()[0]
        (rows,) = (it for it in plan.problems if np.prod(it.shape) == 2**27)
        assert len(rows.formula.passes) == 2
        assert sum(it.nbytes for it in plan.temporaries) < plan.outputs[0].nbytes / 10


def test_a_repeated_call_is_not_traced(monkeypatch):
    opgen.layer_norm(X, W, B)
    monkeypatch.setattr(on_graph, "graph_of", None)
    assert_allclose(opgen.layer_norm(X, W, B, eps=1e30), np.broadcast_to(B, X.shape))


def test_inside_a_fused_function_and_its_gradient():
    x = X * SIZES
    x[7] = 1e18
    y, *gradients = results(x)
    norm = opgen.fuse(lambda x, w, b: opgen.layer_norm(x, w, b))
    assert_array_equal(norm(x, W, B), y)
    for got, expected in zip(opgen.vjp(norm)(DY, x, W, B), gradients):
        size = abs(expected).max(-1, keepdims=True) + 1e-30
        assert_allclose(got / size, expected / size, atol=1e-6)


@pytest.mark.parametrize("eps", [0, 1e-6])
def test_rms_norm_keeps_its_range_inside_a_fused_function(eps):
    x = X * SIZES
    both = opgen.fuse(lambda x, dy: (opgen.rms_norm(x, W, eps), *opgen.rms_norm_backward(x, W, dy, eps)))
    for got, expected in zip(both(x, DY), (opgen.rms_norm(x, W, eps), *opgen.rms_norm_backward(x, W, DY, eps))):
        size = abs(expected).max(-1, keepdims=True) + 1e-30
        assert_allclose(got / size, expected / size, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0]}, opgen.InvalidArgument, "at least one axis"),
        ({"x": X.astype(np.int32)}, opgen.Unimplemented, "x has type s32"),
        ({"weights": W[:1]}, opgen.InvalidArgument, "weights.* must have 67"),
        ({"bias": B[None]}, opgen.InvalidArgument, "bias.* must have 67"),
        ({"weights": None, "bias": B.astype(np.int8)}, opgen.Unimplemented, "bias has type s8"),
        ({"out": X.astype(np.float16)}, opgen.InvalidArgument, "out has"),
        *(({"eps": it}, opgen.InvalidArgument, "eps must be") for it in (-1, np.nan, 1e-50, "1e-6", None)),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        opgen.layer_norm(**{"x": X, "weights": W, "bias": B} | change)


def test_errors_of_the_gradient():
    for dy, message in ((DY[0], "dy has the shape"), (DY.astype(np.float16), "dy has type f16")):
        with pytest.raises(opgen.InvalidArgument, match=message):
            opgen.layer_norm_backward(X, W, dy)


def test_files_on_the_command_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", x=X, weights=W, bias=B)
    assert command("run layer_norm in.npz in.npz in.npz -o y.npy --set eps=0.5")[0] == 0
    assert_array_equal(np.load("y.npy"), opgen.layer_norm(X, W, B, 0.5))
