"""Softmax's scales and post-ops, against their formulas."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
import oracles
from conftest import usable
from opgen_runtime._graph import Expected, Precision
from opgen_runtime._ops.post_ops import apply_reference, parse_post_ops

A, B = 0.75, 1.5
V = np.concatenate([np.arange(-48, 49) / 8, [-200, -30, -1e-4, 1e-4, 30, 80, 200]]).astype(np.float32)


def sigmoid(v):
    return 1 / (1 + np.exp(-v))


ELTWISE = {
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "square": np.square,
    "round": np.rint,
    "logistic": sigmoid,
    "relu": lambda v: np.where(v > 0, v, A * v),
    "elu": lambda v: np.where(v > 0, v, A * (np.exp(v) - 1)),
    "linear": lambda v: A * v + B,
    "pow": lambda v: A * v**B,
    "clip": lambda v: np.minimum(np.maximum(v, A), B),
    "swish": lambda v: v * sigmoid(A * v),
    "soft_relu": lambda v: np.log1p(np.exp(A * v)) / A,
    "mish": lambda v: v * np.tanh(np.log1p(np.exp(v))),
    "hardsigmoid": lambda v: np.clip(A * v + B, 0, 1),
    "hardswish": lambda v: v * np.clip(A * v + B, 0, 1),
    "gelu_erf": lambda v: v / 2 * (1 + np.vectorize(math.erf)(v / math.sqrt(2))),
    "gelu_tanh": lambda v: v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
}
ALIASES = ["clip_v2", "clip_v2_dst", "relu_dst", "elu_dst", "tanh_dst", "sqrt_dst", "logistic_dst", "exp_dst"]
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}


@pytest.fixture(params=["cpu", pytest.param("vulkan", marks=pytest.mark.slow), "cuda"])
def each_device(request):
    """Every post-op is a kernel of its own."""
    return usable(request.param)


def applied(post_op, device):
    """The softmax of one element is 1, so multiplying by V first makes V the post-op's argument."""
    return opgen.softmax(np.zeros((V.size, 1), np.float32), post_ops=[("mul", V[:, None]), post_op], device=device)[
        :, 0
    ]


@pytest.mark.slow_cases(but="-(relu|relu_dst|clip|clip_v2|pow|gelu_erf|mish)$")
@oracles.quiet
@pytest.mark.parametrize("name", [*ELTWISE, *ALIASES])
def test_eltwise(each_device, name):
    expected = ELTWISE[name.removesuffix("_dst").removesuffix("_v2")](V.astype(np.float64))
    post_ops, precision = parse_post_ops([(name, A, B)], V.dtype), Precision.above(V.dtype)
    bound = apply_reference(post_ops, Expected(precision.widen(V), np.zeros(V.shape)), V.dtype).error
    oracles.assert_within(applied((name, A, B), each_device), (expected, bound / precision.eps))


@pytest.mark.slow_cases(but="-(sub|min|ge)$")
@oracles.quiet
@pytest.mark.parametrize("name", BINARY)
def test_binary(each_device, name):
    u = np.where(np.arange(V.size) % 3, V[::-1], V)
    expected = BINARY[name](V.astype(np.float64), u).astype(np.float64)
    oracles.assert_within(applied((name, u[:, None]), each_device), (expected, 10 * abs(expected)))


def test_constants_are_zero_by_default(device):
    assert_array_equal(applied("relu", device), np.maximum(V, 0))
    assert_array_equal(applied(("linear", 2), device), 2 * V)


def test_the_source_scale_multiplies_the_result(device):
    x = np.full((1, 4), 3, np.float32)
    y = opgen.softmax(x, 1, dtype="s8", src_scale=64, dst_scale=0.5, post_ops=[("linear", 0.5, 2)], device=device)
    assert y.dtype == np.int8 and y.tolist() == [[20] * 4]


def test_quantised_input_with_a_scale(device):
    x = np.uint8([[255, 254, 250, 0]])
    value, allowed = oracles.log_softmax(x)
    oracles.assert_within(opgen.log_softmax(x, dtype="f32", dst_scale=0.25, device=device), (4 * value, 4 * allowed))


def test_operands_broadcast_by_every_mask_and_apply_in_order(device):
    """Sixteen arrays, of several types, are also more than a kernel can bind one by one."""
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 3, 4, 5), np.float32)
    expected, post_ops = oracles.softmax(x, 2).value, []
    for mask in range(16):
        shape = [extent if mask >> axis & 1 else 1 for axis, extent in enumerate(x.shape)]
        operand = random.integers(1, 4, shape).astype([np.float32, np.int8, oracles.BF16, np.uint8, np.int32][mask % 5])
        name = ("add", "mul", "add", "div")[mask % 4]
        post_ops.append((name, operand))
        expected = BINARY[name](expected, operand.astype(np.float64))
    assert_allclose(opgen.softmax(x, 2, post_ops=post_ops, device=device), expected, 2e-6)


@pytest.mark.parametrize("mode", ["strict", "relaxed", "any"])
def test_every_accumulation_mode_is_strict(mode):
    x = V.astype(np.float16)
    oracles.assert_same(opgen.softmax(x, accumulation=mode), opgen.softmax(x))
