"""Backward references and kernels agree with finite differences of the forward references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opgen
from opgen_runtime._ops import OPERATORS

X, DY, OTHER = np.random.default_rng(0).standard_normal((3, 2, 3, 4))


def reference(op, *arguments):
    return [it.value for it in OPERATORS[op].definition.reference(*arguments, dtypes=[X.dtype])]


def finite_differences(forward, x, dy, step=1e-6):
    nudges = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([np.sum((forward(x + it) - forward(x - it)) * dy) / (2 * step) for it in nudges], x.shape)


def check(op, arguments, *gradients):
    computed = getattr(opgen, op)(*arguments)
    for results in (reference(op, *arguments), computed if len(gradients) > 1 else [computed]):
        for result, gradient in zip(results, gradients, strict=True):
            assert_allclose(result, gradient, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(op, axis):
    def forward(x):
        return reference(op, x, axis)[0]

    check(f"{op}_backward", (forward(X).astype(np.float64), DY, axis), finite_differences(forward, X, DY))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 4), (2, 3, 4)])
def test_prelu(shape):
    weights = np.resize(OTHER, shape)
    dx = finite_differences(lambda x: reference("prelu", x, weights)[0], X, DY)
    dw = finite_differences(lambda weights: reference("prelu", X, weights)[0], weights, DY)
    check("prelu_backward", (X, weights, DY), dx, dw)


@pytest.mark.parametrize(("reduction", "dy"), [("none", DY), ("none", 1.5), ("sum", 1.5), ("mean", -2.0)])
def test_soft_margin_loss(reduction, dy):
    dx = finite_differences(lambda x: reference("soft_margin_loss", x, OTHER, reduction)[0], X, dy)
    check("soft_margin_loss_backward", (X, OTHER, dy, reduction), dx)


@pytest.mark.parametrize(("reduction", "count"), [("sum", 1), ("mean", X.size)])
def test_a_full_gradient_applies_element_by_element_under_a_reduction(reduction, count):
    dx = finite_differences(lambda x: reference("soft_margin_loss", x, OTHER, "none")[0], X, DY / count)
    check("soft_margin_loss_backward", (X, OTHER, DY, reduction), dx)
