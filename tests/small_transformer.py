"""The layers of a small transformer, as plain NumPy. Run with a bundle's path, it checks every length up to 300."""

import sys

import numpy as np

WIDTH, HEADS, TOKENS = 64, 4, 211


def embed(table, tokens):
    return table[tokens]


def add_norm(x, residual, w, b):
    total = x + residual
    centred = total - total.mean(-1, keepdims=True)
    return total, centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * w + b


def rms(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


def rotary(x, cos, sin):
    a, b = np.split(x.reshape(*x.shape[:2], HEADS, -1).transpose(0, 2, 1, 3), 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attention(scores):
    at = np.arange(scores.shape[-1])
    masked = np.where(at[:, None] >= at, scores / 4, scores.dtype.type(-np.inf))
    powers = np.exp(masked - masked.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def swiglu(x):
    gate, value = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * value


def gelu(x, b):
    x = x + b
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def loss(logits, labels):
    return (np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]).mean()


def calls(length, batch=1, dtype=np.float32):
    """Each layer with its arguments."""
    random = np.random.default_rng(length)

    def normal(*shape):
        return random.standard_normal(shape).astype(dtype)

    x, w, tokens = normal(batch, length, WIDTH), normal(WIDTH), random.integers(0, TOKENS, (batch, length))
    half = WIDTH // HEADS // 2
    return [
        (embed, normal(TOKENS, WIDTH), tokens),
        (add_norm, x, normal(*x.shape), w, normal(WIDTH)),
        (rms, x, w),
        (rotary, x, normal(length, half), normal(length, half)),
        (attention, normal(batch, HEADS, length, length)),
        (swiglu, normal(batch, length, 8 * WIDTH)),
        (gelu, normal(batch, length, 4 * WIDTH), normal(4 * WIDTH)),
        (loss, normal(batch, length, TOKENS), tokens),
    ]


def infer(ops, length, batch=1, dtype=np.float32):
    return [ops.fuse(layer)(*arguments) for layer, *arguments in calls(length, batch, dtype)]


def train(ops, length, batch=1, dtype=np.float32):
    for (layer, *arguments), y in zip(calls(length, batch, dtype), infer(ops, length, batch, dtype)):
        dy = tuple(np.ones(it.shape, it.dtype) for it in (y if isinstance(y, tuple) else [y]))
        yield ops.vjp(layer)(dy, *arguments)


def check(ops, lengths):
    for length in lengths:
        for (layer, *arguments), y in zip(calls(length), infer(ops, length)):
            expected = layer(*(it.astype(float) if it.dtype.kind == "f" else it for it in arguments))
            np.testing.assert_allclose(y, expected, rtol=2e-5, atol=2e-6, err_msg=f"{layer.__name__} at {length}")


if __name__ == "__main__":
    import opgen_runtime

    check(opgen_runtime.load(sys.argv[1]), range(1, 301))
    print("Every length from 1 to 300 is served.")
