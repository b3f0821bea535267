"""A program written for the first release. Every later one must run it unchanged.

`python program.py` compiles on first use, and `python program.py BUNDLE [DEVICE]` needs only the runtime.
"""

import sys

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import opgen_runtime

X, DY = np.random.default_rng(0).standard_normal((2, 6, 40), np.float32)
WEIGHTS = np.linspace(-1, 2, 40, dtype=np.float32)
GAIN = 3.0


def close(got, expected):
    assert got.dtype == np.float32
    assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


def softmax(ops):
    y = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    close(ops.softmax(X, axis=-1), y)
    close(ops.log_softmax(X, 1), np.log(y))
    close(ops.softmax_backward(y, DY, axis=1), y * (DY - (DY * y).sum(1, keepdims=True)))
    close(ops.log_softmax_backward(np.log(y), DY), DY - y * DY.sum(1, keepdims=True))
    out = np.empty(X.shape, np.uint8)
    assert ops.softmax(X, src_scale=200, post_ops=[("linear", 1, 2)], out=out) is out
    assert_array_equal(out, np.rint(200 * y + 2))


def prelu(ops):
    close(ops.prelu(X, WEIGHTS), np.where(X > 0, X, X * WEIGHTS))
    dx, dw = ops.prelu_backward(X, WEIGHTS, DY)
    close(dx, np.where(X > 0, DY, DY * WEIGHTS))
    close(dw, np.where(X > 0, 0, X * DY).sum(0))


def rms_norm(ops):
    scale = 1 / np.sqrt((X**2).mean(1, keepdims=True) + 1e-3)
    close(ops.rms_norm(X, WEIGHTS, eps=1e-3), X * scale * WEIGHTS)
    dx, dw = ops.rms_norm_backward(X, WEIGHTS, DY, eps=1e-3)
    close(dx, scale * (DY * WEIGHTS - X * scale**2 * (DY * WEIGHTS * X).mean(1, keepdims=True)))
    close(dw, (DY * X * scale).sum(0))


def soft_margin_loss(ops):
    target = np.sign(DY)
    close(ops.soft_margin_loss(X, target, reduction="mean"), np.logaddexp(0, -X * target).mean())
    close(ops.soft_margin_loss_backward(X, target, 2.0, "sum"), -2 * target / (1 + np.exp(X * target)))


def extremes(ops):
    values, indices = ops.max(X, axis=1)
    assert_array_equal(values, X.max(1))
    assert_array_equal(indices, X.argmax(1))
    indices = ops.argmin(X, 0, keepdims=True, index_dtype="s32")
    assert_array_equal(indices, X.argmin(0, keepdims=True).astype(np.int32), strict=True)


def blend(a, b):
    return np.where(a > 0, a * GAIN, np.exp(b))


def transform(ops):
    close(ops.transform(blend, X, WEIGHTS), blend(X, WEIGHTS))
    quotient, rest = ops.transform(lambda i: divmod(i, 3), opgen_runtime.counting(5, -2), dtype=("s8", "f32"))
    assert_array_equal(quotient, np.int8([-1, -1, 0, 0, 0]), strict=True)
    close(rest, [1, 2, 0, 1, 2])
    points = np.array([(3, 4), (5, 12)], [("x", "f4"), ("y", "f4")])
    polar = ops.transform(lambda p: {"r": np.hypot(p["x"], p["y"]), "up": p["y"] > 10}, points)
    close(polar["r"], [5, 13])
    assert polar["up"].tolist() == [False, True]
    nothing, cubes = ops.transform(lambda v, n: (-v, v**3 + n), X, 2, out=(opgen_runtime.discard, None))
    assert nothing is None
    close(cubes, X**3 + 2)


def transform_reduce(ops):
    close(ops.transform_reduce(lambda a, b: (a - b) ** 2, X, DY), ((X - DY) ** 2).sum())
    assert ops.transform_reduce(lambda v: abs(v), np.int16([3, -9, 4]), op="max") == 9


def tensors(ops):
    blocked = ops.asarray(X, layout="aB16b")
    assert isinstance(blocked, opgen_runtime.Tensor)
    assert (blocked.shape, blocked.dtype, blocked.layout) == ((6, 40), np.float32, "aB16b")
    assert blocked.storage().size == 6 * 48
    assert_array_equal(blocked.wait().numpy(), X)
    prepared = ops.prepare("softmax", opgen_runtime.Descriptor((6, 40), "f32", "ab"), axis=1)
    assert (prepared.kind, prepared.direction) == ("softmax", "forward_training")
    out = ops.empty((6, 40), "f32")
    prepared(ops.asarray(X), out=out)
    assert_array_equal(out.numpy(), ops.softmax(X))


def errors(ops):
    try:
        ops.softmax(X, axis=2)
    except opgen_runtime.InvalidArgument as error:
        assert isinstance(error, opgen_runtime.OpgenError)
    else:
        raise AssertionError("axis 2 was accepted")


PARTS = [softmax, prelu, rms_norm, soft_margin_loss, extremes, transform, transform_reduce, tensors, errors]

if __name__ == "__main__":
    if sys.argv[1:]:
        operators = opgen_runtime.load(*sys.argv[1:])
    else:
        import opgen as operators
    for part in PARTS:
        part(operators)
