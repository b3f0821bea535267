import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen


def arrays(dtype=np.float32, weights_dtype=np.float32):
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, 3, 4, 67)).astype(dtype)
    return x, random.standard_normal(67).astype(weights_dtype), dy


def results(x, w, dy, **keywords):
    return opgen.rms_norm(x, w, **keywords), *opgen.rms_norm_backward(x, w, dy, **keywords)


def assert_like_torch(got, x, w, dy, eps=1e-6):
    """Compare y, and dx and dw if they are given, with torch's in f64, each row on its own scale."""
    torch = pytest.importorskip("torch")
    tx, tw, tdy = (torch.tensor(it.astype(np.float64, order="C"), requires_grad=True) for it in (x, w, dy))
    y = torch.nn.functional.rms_norm(tx, tw.shape, tw, eps)
    for ours, theirs, model in zip(got, (y, *torch.autograd.grad(y, (tx, tw), tdy)), (x, x, w)):
        assert (ours.shape, ours.dtype) == (model.shape, model.dtype)
        theirs = theirs.detach().numpy()
        size = abs(theirs).max(-1, keepdims=True)
        tolerance = float(ml_dtypes.finfo(ours.dtype).eps) * (1 if ours.itemsize == 2 else 4)
        assert_allclose(ours.astype(np.float64) / size, theirs / size, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("eps", [1e-6, 0, 2.5])
def test_agrees_with_torch_and_its_autograd(device, eps):
    assert_like_torch(results(*arrays(), eps=eps, device=device), *arrays(), eps)


def test_narrow_rows_with_wide_weights():
    given = arrays(ml_dtypes.bfloat16)
    assert_like_torch(results(*given), *given)
    x, w, dy = arrays(np.float16)
    assert_like_torch([opgen.rms_norm(x * 1000, w)], x * 1000, w, dy)


@pytest.mark.parametrize("eps", [0, 2e-38, 1e-6, 3e38])
def test_rows_whose_squares_overflow_or_underflow(device, eps):
    x, w, dy = arrays()
    sizes = np.array([1e-33, 1e-23, 1e-19, 8e-16, 1e-15, 1, 1e15, 1.2e15, 3e18, 1e20, 1e30, 8e37], np.float32)
    sizes = np.maximum(sizes, np.float32(1e-30 * eps**0.5)).reshape(3, 4, 1)  # So that y is a normal number,
    x, dy = x * sizes, dy * np.where(sizes > 1e29, np.float32(1e6), 1)  # and dx too.
    assert_like_torch(results(x, w, dy, eps=eps, device=device), x, w, dy, eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ends_of_the_range(dtype):
    x, info = np.zeros((4, 67), dtype), np.finfo(dtype)
    x[0], x[1], x[2, 5], x[3, 66] = info.max, info.tiny, -info.max, info.tiny
    expected = np.sign(x) * np.array([[1], [1], [67**0.5], [67**0.5]])
    assert_allclose(opgen.rms_norm(x, np.ones(67, dtype), 0), expected, rtol=4 * info.eps)


def test_zeros_infinity_and_nan_stay_in_their_rows(device):
    x, w = np.ones((4, 67), np.float32), np.ones(67, np.float32)
    x[0], x[1, 3], x[2, 66] = 0, np.inf, np.nan
    expected = np.repeat([[0], [0], [np.nan], [0.5]], 67, 1)
    expected[1, 3] = np.nan
    assert_allclose(opgen.rms_norm(x, w, 3, device=device), expected, rtol=1e-6)


def test_views_and_gaps_in_out():
    x, w, dy = arrays()
    x, w, whole = x[::-1, :, ::2], w[::-2], np.full((3, 4, 68), 7, np.float32)
    assert_like_torch([opgen.rms_norm(x, w, out=whole[..., ::2])], x, w, dy[..., ::2])
    assert (whole[..., 1::2] == 7).all()


@pytest.mark.parametrize("overwritten", [0, 2])
def test_in_place(device, overwritten):
    y, dx, dw = results(*arrays(), device=device)
    x, w, _ = (opgen.asarray(it, device) for it in arrays())
    assert opgen.rms_norm(x, w, out=x) is x
    assert_array_equal(x.numpy(), y)
    given = [opgen.asarray(it, device) for it in arrays()]
    opgen.rms_norm_backward(*given, out=(given[overwritten], given[1]))
    assert_array_equal(given[overwritten].numpy(), dx)
    assert_array_equal(given[1].numpy(), dw)


@pytest.mark.parametrize("shape", [(0, 67), (3, 0), (0,)])
def test_empty(shape):
    x, w = np.ones(shape, np.float32), np.ones(shape[-1], np.float32)
    dx, dw = opgen.rms_norm_backward(x, w, x, out=(None, w.copy()))
    assert opgen.rms_norm(x, w).shape == dx.shape == shape
    assert_array_equal(dw, 0 * w, strict=True)


X, W, DY = arrays()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0, 0]}, opgen.InvalidArgument, "at least one axis"),
        ({"x": X.astype(np.int32)}, opgen.Unimplemented, "x has type s32"),
        ({"weights": W[:1]}, opgen.InvalidArgument, "weights.* must have 67"),
        ({"weights": W[None]}, opgen.InvalidArgument, "weights.* must have 67"),
        ({"weights": W.astype(np.int8)}, opgen.Unimplemented, "weights has type s8"),
        ({"dy": DY[0]}, opgen.InvalidArgument, "dy has the shape"),
        ({"dy": DY.astype(np.float16)}, opgen.InvalidArgument, "dy has type f16"),
        ({"out": (None, W.astype(np.float16))}, opgen.InvalidArgument, "dw has type f16"),
        ({"out": X}, opgen.InvalidArgument, "tuple of 2"),
        *(({"eps": it}, opgen.InvalidArgument, "eps must be") for it in (-1, np.nan, 1e39, 1e-50, "1e-6", None)),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        opgen.rms_norm_backward(**{"x": X, "weights": W, "dy": DY} | change)
