"""The memory-bound layers of today's models, each as a few lines of NumPy. `opgen.fuse` makes kernels of any of them.

Run this file to see the kernels of each, and how far its result is from NumPy's.
"""

import ml_dtypes
import numpy as np

import opgen

FLOAT8 = ml_dtypes.float8_e4m3fn


def layer_norm(x, weights, bias, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    unit = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    return (unit * weights + bias).astype(x.dtype)


def rms_norm(x, weights, eps=1e-6):
    return (x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weights).astype(x.dtype)


def add_and_rms_norm(x, residual, weights):
    total = x + residual
    return total, rms_norm(total, weights)


def to_float8(x):
    """The elements, and a scale for each row."""
    scale = abs(x).max(-1, keepdims=True).astype(np.float32) / 448
    return (x / scale).astype(FLOAT8), scale


def rms_norm_to_float8(x, weights):
    return to_float8(rms_norm(x.astype(np.float32), weights))


def to_float8_by_blocks(x, block=128):
    values, scales = to_float8(x.reshape(*x.shape[:-1], -1, block))
    return values.reshape(x.shape), scales[..., 0]


def cross_entropy(logits, labels):
    x = logits.astype(np.float32)
    return np.logaddexp.reduce(x, -1) - np.take_along_axis(x, labels[:, None], -1)[:, 0]


def mean_cross_entropy(logits, labels):
    return cross_entropy(logits, labels).mean()


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def entropy(logits):
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -(np.exp(logs) * logs).sum(-1)


def masked_softmax(scores, mask):
    return softmax(np.where(mask, scores / 8, -np.inf))


def rotary_embedding(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def silu(x):
    return x / (1 + np.exp(-x))


def swiglu(x):
    gate, up = np.split(x, 2, -1)
    return (silu(gate) * up).astype(x.dtype)


def group_norm_and_silu(x, weights, bias, groups=32, eps=1e-5):
    rows = x.reshape(len(x), groups, -1)
    unit = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + eps)
    return silu(unit.reshape(x.shape) * weights[:, None, None] + bias[:, None, None])


def channel_statistics(x):
    return x.var((0, 2, 3)), x.mean((0, 2, 3))


def adamw(p, grad, m, v, step=1, rate=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.01):
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2
    update = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return p * (1 - rate * decay) - rate * update, m, v


def main():
    random = np.random.default_rng(0)
    x, other = random.standard_normal((2, 300, 256), np.float32)
    row, labels, images = other[0], random.integers(0, 256, 300), x.reshape(3, 64, 20, 20)
    calls = [
        (layer_norm, x, row, row),
        (add_and_rms_norm, x, other, row),
        (to_float8_by_blocks, x),
        (cross_entropy, x, labels),
        (entropy, x),
        (masked_softmax, x, other > 0),
        (rotary_embedding, x, np.cos(other), np.sin(other)),
        (swiglu, x),
        (group_norm_and_silu, images, row[:64], row[:64]),
        (channel_statistics, images),
        (adamw, x, other, x, abs(other)),
    ]
    for function, *arguments in calls:
        fused = opgen.fuse(function)
        found, wanted = (it if isinstance(it, tuple) else (it,) for it in (fused(*arguments), function(*arguments)))
        distance = max(abs(a.astype(float) - b.astype(float)).max() for a, b in zip(found, wanted))
        print(f"{function.__name__}, within {distance:.1g} of NumPy\n{fused.explain(*arguments)}\n")
    print("The gradients of layer_norm", opgen.vjp(layer_norm).explain(other, x, row, row), sep="\n")


if __name__ == "__main__":
    main()
