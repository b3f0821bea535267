"""A program written for the release 834c00f. Every later one must run it unchanged.

`fixed.toml` is a recording of `FIXED`, and `dynamic.toml` one of `DYNAMIC`, both with the default extents.
"""

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal


def arrays(rows, columns):
    x, dy = np.random.default_rng(0).standard_normal((2, rows, columns), np.float32)
    return x, dy, np.linspace(-1, 2, columns, dtype=np.float32), np.arange(rows) * 7 % columns


def close(got, expected):
    assert got.dtype == np.float32
    assert_allclose(got, expected, rtol=2e-5, atol=2e-5)


def check_gradients(function, inputs, dy, gradients):
    """Against central differences in f64, along a few directions. The inputs that have gradients come first."""
    wide = [it.astype(np.float64) if it.dtype == np.float32 else it for it in inputs]
    for place, gradient in enumerate(gradients):
        assert (gradient.shape, gradient.dtype) == (inputs[place].shape, np.float32)
        for direction in np.random.default_rng(1).standard_normal((3, *gradient.shape)):
            moved = (function(*wide[:place], wide[place] + it * direction, *wide[place + 1 :]) for it in (1e-7, -1e-7))
            slope, terms = (np.subtract(*moved) * dy).sum() / 2e-7, gradient * direction
            assert abs(terms.sum() - slope) <= 1e-5 * abs(terms).sum() + 1e-6


def check_fused(ops, function, *inputs):
    close(y := ops.fuse(function)(*inputs), function(*inputs))
    dy = np.random.default_rng(2).standard_normal(y.shape, np.float32)
    check_gradients(function, inputs, dy, ops.vjp(function)(dy, *inputs))


def normalised(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * w


def mean_loss(x, labels):
    return (np.logaddexp.reduce(x, -1) - np.take_along_axis(x, labels[:, None], -1)[:, 0]).mean()


def norm(ops, rows=12, columns=40):
    x, _, w, _ = arrays(rows, columns)
    check_fused(ops, normalised, x, w)


def loss(ops, rows=12, columns=40):
    x, _, _, labels = arrays(rows, columns)
    value, gradient = ops.value_and_grad(mean_loss)(x, labels)
    close(value, mean_loss(x, labels))
    check_gradients(mean_loss, (x, labels), 1, [gradient])


def gathers(ops):
    x, _, w, labels = arrays(12, 40)
    tokens = np.int32([[3, -1, 0], [11, 3, 5]])
    close(ops.fuse(lambda table, at: table[at] * 2)(x, tokens), x[tokens] * 2)
    close(ops.fuse(lambda at: w[at])(labels), w[labels])
    close(ops.fuse(lambda x, at: x[np.arange(12), at])(x, labels), x[np.arange(12), labels])
    assert_array_equal(ops.fuse(lambda x, at: np.take(x, at, 0).argmax(-1))(x, tokens), x[tokens].argmax(-1))
    check_fused(ops, lambda x, at: np.take_along_axis(x, at[:, None], -1), x, labels)


def exponentials(a, b):
    size = abs(a) + 0.5
    logs = np.log(size) + np.log2(size) + np.log10(size) + np.log1p(size) + np.logaddexp(a, b)
    roots = np.sqrt(size) + np.cbrt(size) + np.hypot(a, b) + size**b + np.reciprocal(size) + np.square(b)
    return np.exp(a) + np.exp2(b) + np.expm1(a) + np.tanh(a) / size + logs + roots


def angles(a, b):
    return np.sin(a) * np.cos(b) + np.tan(a / 8) + np.arcsin(a / 8) + np.arccos(b / 8) + np.arctan2(a, b) + np.arctan(a)


def hyperbolic(a, b):
    return np.sinh(a) + np.cosh(b) + np.arcsinh(a) + np.arccosh(b * b + 2) + np.arctanh(a / 8)


def choices(a, b):
    extremes = np.maximum(a, b) - np.minimum(a, 0.25) + np.fmax(a, -b) + np.clip(b, -1, 1)
    return np.where(a > b, a, -b) + extremes + np.copysign(a, b) + np.floor(a) + a % 1.5


def slopes(ops):
    x, dy, _, _ = arrays(12, 40)
    for function in (exponentials, angles, hyperbolic, choices):
        check_fused(ops, function, x, dy)


def by_hand_softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def reductions(ops):
    x, _, w, _ = arrays(12, 40)
    check_fused(ops, by_hand_softmax, x)
    check_fused(ops, lambda x: x.var(0) + x.min(0) + np.linalg.norm(x, axis=0), x)
    check_fused(ops, lambda x, w: (x * w).sum() + np.cumsum(x, 1)[:, 9], x, w)


def rotated(x):
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1) + x[::-1] + np.pad(x[:, 1:-1], ((0, 0), (1, 1)))


def overwritten(x):
    y = x.copy()
    y[:, 0] = 0
    y[1] += x[2]
    y[y > 1] = 1
    z = np.zeros_like(x)
    z[0] = 1
    z[1] = x[1]
    return y + z


def views_and_writes(ops):
    x, dy, _, _ = arrays(12, 40)
    check_fused(ops, rotated, x)
    check_fused(ops, overwritten, x)
    y = x.copy()
    ops.fuse(lambda w, g: w - 0.1 * g)(y, dy, out=y)
    close(y, x - 0.1 * dy)


def types(ops):
    def integers(a, b):
        return (a < 100).sum(), np.clip(a, 1, 99) + 3, a // b + a % 7, np.where(a == 44, 0, b)

    a, b = np.uint8([0, 44, 200, 7]), np.int32([3, -5, 9, 1])
    for got, expected in zip(ops.fuse(integers)(a, b), integers(a, b), strict=True):
        assert_array_equal(got, expected, strict=True)
    x, _, w, _ = arrays(12, 40)
    for narrow in (x.astype(np.float16), x.astype(ml_dtypes.bfloat16)):
        y = ops.fuse(lambda x, w: normalised(x, w).astype(x.dtype))(narrow, w)
        assert y.dtype == narrow.dtype
        assert_allclose(y.astype(np.float32), normalised(narrow.astype(np.float32), w), rtol=5e-3, atol=1e-3)


def layer_norm(ops, rows=12, columns=40):
    x, dy, w, _ = arrays(rows, columns)
    close(ops.layer_norm(x, w, w), normalised(x, w) + w)
    check_gradients(lambda x, w, b: normalised(x, w) + b, (x, w, w), dy, ops.layer_norm_backward(x, w, dy))


def by_hand_rms_norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * w


def rms_norm(ops):
    for x, dy, w, _ in (arrays(12, 40), arrays(600, 512)):  # The larger sums its weights' gradient in bands.
        close(ops.rms_norm(x, w, eps=1e-3), by_hand_rms_norm(x, w))
        check_gradients(by_hand_rms_norm, (x, w), dy, ops.rms_norm_backward(x, w, dy, eps=1e-3))


def cross_entropy(ops, rows=12, columns=40):
    x, _, _, labels = arrays(rows, columns)
    close(ops.cross_entropy(x, labels), mean_loss(x, labels))
    check_gradients(mean_loss, (x, labels), 2, [ops.cross_entropy_backward(x, labels, 2.0)])


def weighted_cross_entropy(ops):
    x, dy, w, labels = arrays(12, 40)
    w, dy, options = abs(w), dy[:, 0].copy(), {"ignore_index": 7, "label_smoothing": 0.1, "reduction": "none"}

    def losses(x):
        shares = 0.9 * (labels[:, None] == np.arange(40)) + 0.1 / 40
        return (shares * w * (np.logaddexp.reduce(x, -1, keepdims=True) - x)).sum(-1) * (labels != 7)

    close(ops.cross_entropy(x, labels, w, **options), losses(x))
    check_gradients(losses, (x,), dy, [ops.cross_entropy_backward(x, labels, dy, w, **options)])


def ordered(ops, rows=12, columns=40):
    x = arrays(rows, columns)[0]
    values, indices = ops.top_k(x, 3)
    assert_array_equal(indices, np.argsort(-x)[:, :3])
    assert_array_equal(values, -np.sort(-x)[:, :3])
    close(ops.cumsum(x), x.astype(np.float64).cumsum(-1))


def operators_within_functions(ops):
    x, dy, w, labels = arrays(12, 40)

    def function(x, w, labels):
        y = ops.log_softmax(ops.rms_norm(ops.layer_norm(x, w), w, eps=1e-3))
        return ops.cross_entropy(y, labels) + ops.top_k(x, 2)[0].sum() + (ops.softmax(ops.cumsum(x)) * dy).sum()

    def by_hand(x, w, labels):
        y = by_hand_rms_norm(normalised(x, w), w)
        return mean_loss(y, labels) + np.sort(x)[:, -2:].sum() + (by_hand_softmax(x.cumsum(-1)) * dy).sum()

    value, gradients = ops.value_and_grad(function, (0, 1))(x, w, labels)
    close(value, by_hand(x, w, labels))
    check_gradients(by_hand, (x, w, labels), 1, gradients)


DYNAMIC = [norm, loss, layer_norm, cross_entropy, ordered]
FIXED = [*DYNAMIC, gathers, slopes, reductions, views_and_writes, types, rms_norm, weighted_cross_entropy]
FIXED += [operators_within_functions]
