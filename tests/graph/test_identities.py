"""Algebra that holds for ordinary numbers alone, which a driver must not be left to apply."""

import numpy as np
import pytest

import opgen


def identities(x):
    y = x + 1
    return x / x, y / y, x - x, y - y, x * 0, y * 0, (x + y) - y, np.where(y < x, y, x), x + -x, (x * x) / x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_value_does_not_cancel_itself(device, dtype):
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, -1, 2, 2.0**-60], dtype)
    with np.errstate(invalid="ignore"):
        expected = identities(x)
    found = opgen.fuse(identities)(x, device=device)
    assert [repr(it.tolist()) for it in found] == [repr(it.tolist()) for it in expected]
