"""Over random shapes, strides, offsets, layouts and types, the scheduled form, the linalg form and NumPy agree.

Nearly every example is a kernel to compile, so there are few; OPGEN_TEST_EXAMPLES asks for more.
"""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import opgen
import oracles
from conftest import usable
from opgen._jit.forms import operators_for
from oracles import FLOATS, assert_same, assert_within

examples = settings(max_examples=int(os.environ.get("OPGEN_TEST_EXAMPLES", 4)), phases=[Phase.generate])
# Few examples from Hypothesis' own strategies would all be its simplest ones, so it only draws the seed.
generators = st.integers(0, 2**32).map(np.random.default_rng)


@pytest.fixture(params=["cpu", "vulkan", "cuda", "linalg"])
def backend(request):
    """The operators of a form, and their device."""
    return (operators_for("linalg"), "cpu") if request.param == "linalg" else (opgen, usable(request.param))


def pick(random, choices):
    return list(choices)[random.integers(len(choices))]


def any_shape(random):
    shape = random.choice([1, 2, 3, 5, 8], random.integers(1, 5))
    shape[random.integers(len(shape))] = pick(random, [4, 7, 16, 33, 64, 129, 1000])
    return tuple(map(int, shape))


def any_values(random, shape, dtype):
    """Coarse, so that ties and zeros are common."""
    values = np.rint(8 * random.standard_normal(shape))
    return values.astype(np.int64).astype(dtype) if np.dtype(dtype).kind in "iu" else (values / 4).astype(dtype)


def placed(random, values, device):
    """A tensor with these values: row-major, in a layout with blocks, or a permuted window with any steps."""
    order, kind = random.permutation(values.ndim), pick(random, ["plain", "blocked", "window", "window"])
    if kind == "plain":
        return opgen.asarray(values, device=device)
    if kind == "blocked":
        split = random.choice(values.ndim, random.integers(1, 3))
        outer = "".join("ABCD"[axis] if axis in split else "abcd"[axis] for axis in order)
        inner = "".join(f"{pick(random, [2, 3, 4, 16])}{'abcd'[axis]}" for axis in split)
        return opgen.asarray(values, device=device, layout=outer + inner)
    steps, starts = random.choice([1, 1, 1, 2, -1, -3], values.ndim), random.integers(1, 4, values.ndim)
    reaches = starts + values.shape * abs(steps)
    window = tuple(
        slice(start, end, step) if step > 0 else slice(end, start, step)
        for start, end, step in zip(starts, reaches, steps)
    )
    whole = np.full(reaches[order] + 1, 99, values.dtype).transpose(np.argsort(order))
    whole[window] = values
    return opgen.asarray(whole, device=device)[window]


@pytest.mark.slow_cases("linalg|vulkan")
@examples
@given(generators)
def test_softmax(backend, random):
    (operators, device), shape = backend, any_shape(random)
    op = pick(random, ["softmax", "log_softmax", "softmax_backward", "log_softmax_backward"])
    dtype, axis = pick(random, FLOATS.values()), random.integers(-len(shape), len(shape))
    inputs = [any_values(random, shape, dtype) for _ in range(1 + op.endswith("backward"))]
    out = placed(random, np.zeros(shape, dtype if dtype is np.float64 else pick(random, [dtype, np.float32])), device)
    getattr(operators, op)(*(placed(random, it, device) for it in inputs), axis, out=out)
    assert_within(out, getattr(oracles, op)(*inputs, axis))


@pytest.mark.slow_cases("linalg|vulkan")
@examples
@given(generators)
def test_prelu(backend, random):
    (operators, device), shape, dtype = backend, any_shape(random), pick(random, FLOATS.values())
    x, dy = (any_values(random, shape, dtype) for _ in range(2))
    weights = any_values(random, [pick(random, [1, extent]) for extent in shape], pick(random, [dtype, np.float32]))
    tensors = [placed(random, it, device) for it in (x, weights, dy)]
    if random.integers(3) == 0:
        assert_within(operators.prelu(*tensors[:2]), oracles.prelu(x, weights))
    else:
        for result, truth in zip(operators.prelu_backward(*tensors), oracles.prelu_backward(x, weights, dy)):
            assert_within(result, truth)


@pytest.mark.slow_cases("linalg|vulkan")
@examples
@given(generators)
def test_soft_margin_loss(backend, random):
    (operators, device), shape, dtype = backend, any_shape(random), pick(random, FLOATS.values())
    op, count = pick(random, [("soft_margin_loss", 2), ("soft_margin_loss_backward", 3)])
    inputs, reduction = [any_values(random, shape, dtype) for _ in range(count)], pick(random, ["none", "sum", "mean"])
    result = getattr(operators, op)(*(placed(random, it, device) for it in inputs), reduction)
    assert_within(result, getattr(oracles, op)(*inputs, reduction))


@pytest.mark.slow_cases("linalg")
@examples
@given(generators)
def test_extremes(backend, random):
    (operators, device), shape, name = backend, any_shape(random), pick(random, ["min", "max"])
    x = any_values(random, shape, pick(random, [*FLOATS.values(), np.int8, np.uint16, np.int32, np.uint64]))
    axis = random.integers(-len(shape), len(shape))
    for result, expected in zip(
        getattr(operators, name)(placed(random, x, device), axis), oracles.extreme(name, x, axis)
    ):
        assert_same(result, expected)
