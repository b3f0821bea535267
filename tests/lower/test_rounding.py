"""Narrow types widen exactly and round once, checked over all their bit patterns."""

import numpy as np
import pytest

import opgen
from conftest import keeps_subnormals
from oracles import BF16, E4M3, E5M2, assert_same, quiet

NARROW_FLOATS = [np.float16, BF16, E4M3, E5M2]


def converted(values, dtype, device, computing=np.float32):
    """The `select` post-op hands its operand to the store untouched by arithmetic."""
    x, never = np.zeros((values.size, 1), computing), np.zeros((1, 1), np.int8)
    return opgen.softmax(x, dtype=dtype, post_ops=[("select", values[:, None], never)], device=device)[:, 0]


def patterns(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


@quiet
def boundaries(dtype, computing):
    """Every value, every midpoint up to the one where overflow begins, and the numbers on either side of those."""
    values = np.unique(np.nan_to_num(abs(patterns(dtype).astype(np.float64)), posinf=0))
    values = np.append(values, 2 * values[-1] - values[-2])
    middles = ((values[1:] + values[:-1]) / 2).astype(computing)
    around = [values.astype(computing), middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)]
    positive = np.concatenate([*around, np.array([np.inf, np.nan, np.finfo(computing).max], computing)])
    return np.concatenate([positive, -positive])


def not_subnormal_in_f32(values):
    return values[~((values != 0) & (abs(values) < np.finfo(np.float32).tiny))]


@quiet
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_widening_is_exact(device, dtype):
    assert_same(converted(patterns(dtype), np.float32, device), patterns(dtype).astype(np.float32))


@quiet
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_floats_round_to_nearest_even(device, dtype):
    values = boundaries(dtype, np.float32)
    values = values if keeps_subnormals(device) else not_subnormal_in_f32(values)
    expected = values
    if dtype in (E4M3, E5M2):
        values = np.concatenate([values, boundaries(np.float16, np.float32)])
        expected = values.astype(np.float16)
    assert_same(converted(values, dtype, device), expected.astype(dtype))


@quiet
def test_f64_rounds_to_f16_once(device):
    values = boundaries(np.float16, np.float64)
    assert_same(converted(values, np.float16, device, np.float64), values.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers_round_half_to_even_and_saturate(device, dtype):
    halves = np.arange(-600, 600, dtype=np.float32) / 2
    far = np.float32([np.inf, -np.inf, 3e9, -3e9, 1e30, -1e30])
    values = np.concatenate([halves, np.nextafter(halves, 999), np.nextafter(halves, -999), far])
    limits = np.iinfo(dtype)
    assert_same(converted(values, dtype, device), np.clip(np.rint(values), limits.min, limits.max).astype(dtype))


def test_integer_prelu_goes_through_f32(device):
    assert opgen.prelu(np.int8([-5, -3, 7]), 0.5, device=device).tolist() == [-2, -2, 7]
    assert opgen.prelu(np.int8([-128, -100, 127]), -1.5, device=device).tolist() == [127, 127, 127]
    x = np.int32([16777217, 2**31 - 1, -(2**31), -7])
    assert opgen.prelu(x, 2, device=device).tolist() == [16777216, 2147483520, -(2**31), -14]


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_an_extreme_is_an_element_bit_for_bit(device, dtype):
    x = np.stack([patterns(dtype), np.full(2**16, -np.inf, dtype)])
    assert_same(opgen.max(x, 0, device=device)[0], x[0])


def test_f16_subnormals_survive_arithmetic(device):
    x = -patterns(np.float16)[:2048]
    assert_same(opgen.prelu(x, 0.5, device=device), (x.astype(np.float32) / 2).astype(np.float16))


def test_python_numbers_keep_their_digits_in_f64(device):
    x = np.zeros((4, 1), np.float32)
    y = opgen.softmax(x, dtype="f64", post_ops=[("mul", 0.1), ("linear", 1, 0.2)], device=device)
    assert_same(y, np.full((4, 1), 0.1 + 0.2))
