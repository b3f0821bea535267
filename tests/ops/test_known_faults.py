"""Small inputs that other libraries got wrong, each with a sweep over length, position, axis and type."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import opgen
import oracles
from oracles import FLOATS, assert_same, assert_within

pytestmark = pytest.mark.slow_cases("vulkan-(f32-[13]|bf16-1027)-axis")


def f32(values):
    return np.array(values, np.float32)


class Sweep(NamedTuple):
    """Rows of one length and type, lying along `axis` of a row-major matrix."""

    type: str
    length: int
    axis: int

    @property
    def places(self):
        """Both ends of a row, and both sides of the edges that vectors, subgroups and chunks have."""
        edges = [0, 1, 7, 8, 63, 64, 1024, 2**15] if self.length < 10_000 else [0, 2**15]
        return np.array(sorted({min(edge, self.length - 1) for edge in edges} | {self.length // 2, self.length - 1}))

    def rows(self, background, special=None):
        """One row for each place, with `special` there."""
        rows = np.full((len(self.places), self.length), background, np.float64)
        if special is not None:
            rows[np.arange(len(rows)), self.places] = special
        return rows

    def noise(self, seed=0):
        return self.rows(0) + np.random.default_rng(seed).standard_normal(self.rows(0).shape)

    def stored(self, rows, dtype=None):
        return np.ascontiguousarray(np.moveaxis(rows, 1, self.axis), dtype or FLOATS[self.type])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SWEEPS = [
    *(Sweep("f32", length, 1) for length in (1, 3, 1027, 300_007)),
    Sweep("bf16", 1027, 0),
    *map(slow, [Sweep("f32", 32, 1), Sweep("f32", 3, 0), Sweep("f32", 1027, 0)]),
    *map(slow, [Sweep("f16", 1027, 1), Sweep("f64", 1027, 1)]),
]


@pytest.fixture(params=SWEEPS, ids=lambda it: f"{it.type}-{it.length}-axis{it.axis}")
def sweep(request):
    return request.param


def check_softmax(sweep, rows, device):
    x = sweep.stored(rows)
    y, log_y = (function(x, sweep.axis, device=device) for function in (opgen.softmax, opgen.log_softmax))
    assert_within(y, oracles.softmax(x, sweep.axis))
    assert_within(log_y, oracles.log_softmax(x, sweep.axis))
    return [np.moveaxis(it, sweep.axis, 1).astype(np.float64) for it in (y, log_y)]


def check_extremes(sweep, rows, device):
    """`rows` are written for max; min gets their negatives."""
    for name, x in (("max", sweep.stored(rows)), ("min", sweep.stored(-rows))):
        results = getattr(opgen, name)(x, sweep.axis, device=device)
        for result, expected in zip(results, oracles.extreme(name, x, sweep.axis)):
            assert_same(result, expected)
    return results[1]


def test_start_values(device):
    assert_allclose(opgen.softmax(f32([-310, -311, -313]), device=device), [0.7053845, 0.2594965, 0.03511903], 1e-6)
    assert opgen.min(f32([inf, inf, inf]), device=device) == (inf, 0)
    values, indices = opgen.max(np.int8([[-128, -128], [-128, -127]]), 1, device=device)
    assert (values.tolist(), indices.tolist()) == ([-128, -127], [0, 1])


def test_infinities(device):
    assert_array_equal(opgen.softmax(f32([[-inf] * 3, [-inf, 2, 2]]), device=device), [[nan] * 3, [0, 0.5, 0.5]])
    y = opgen.softmax(f32([-inf] * 4097 + [0.5, 1.5]), device=device)
    assert_allclose(y, [0] * 4097 + [0.2689414, 0.7310586], 1e-6)
    assert_array_equal(opgen.prelu(f32([-inf, -6, inf]), 0.125, device=device), [-inf, -0.75, inf])


def test_nans(device):
    assert_array_equal(opgen.prelu(f32([4, nan, -4]), 0.75, device=device), [4, nan, -3])
    assert_array_equal(opgen.max(f32([2, nan, inf, nan]), device=device), [nan, 1])


def test_precision(device):
    y = opgen.log_softmax(f32([8000000, 8000001, 8000003]), device=device)
    assert_allclose(y, [-3.169846, -2.169846, -0.169846], 1e-6)
    x, target = f32([-120, 95, 0]), f32([1, -1, 1])
    assert_allclose(opgen.soft_margin_loss(x, target, "none", device=device), [120, 95, 0.6931472], 1e-6)
    assert_allclose(opgen.soft_margin_loss_backward(x, target, 1, "none", device=device), [-1, 1, -0.5], 1e-6)
    tiny = opgen.soft_margin_loss(f32([19, -25]), f32([1, -1]), "none", device=device)
    assert_allclose(tiny, [5.602796e-9, 1.388794e-11], 4e-6)


def test_ties_and_kinks(device):
    x = np.zeros(1100, np.float32)
    x[[37, 64, 1099]] = 6
    assert opgen.argmax(x, device=device) == 37
    dx, dw = opgen.prelu_backward(f32([0, -0.0, 2, -2]), f32([0.25]), f32([4, 8, 1, 3]), device=device)
    assert (dx.tolist(), dw.tolist()) == ([1, 2, 1, 0.75], [-6])


def test_one_dimensional_weights_run_along_axis_1(device):
    dx, dw = opgen.prelu_backward(f32([[[-1, -2], [-3, 4]]]), f32([0.5, 2]), np.ones((1, 2, 2), "f4"), device=device)
    assert (dx.tolist(), dw.tolist()) == ([[[0.5, 0.5], [2, 1]]], [-3, -3])


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_weights_run_along_axis_1_when_every_axis_would_fit(device, rank):
    x, dy = np.random.default_rng(rank).standard_normal((2, *[3] * rank), np.float32)
    weights = f32([0.5, 2, -3])
    spread = weights.reshape(1, 3, *[1] * (rank - 2))
    assert_within(opgen.prelu(x, weights, device=device), oracles.prelu(x, spread))
    dx, dw = opgen.prelu_backward(x, weights, dy, device=device)
    assert dw.shape == (3,)
    for result, truth in zip((dx, dw.reshape(spread.shape)), oracles.prelu_backward(x, spread, dy)):
        assert_within(result, truth)


def test_gaps_stay_out_of_a_row(device):
    y = opgen.softmax(f32([[1, 2, 90, 90], [5, 3, 90, 90]])[:, :2], device=device)
    assert_allclose(y, [[0.2689414, 0.7310586], [0.8807971, 0.1192029]], 1e-6)


@pytest.mark.parametrize(("type", "start"), [("f32", 1), ("f32", 2), ("f32", 3), slow("f16", 1), slow("f16", 7)])
def test_arrays_that_start_off_a_vector_boundary(device, type, start):
    """Slices of tensors keep their offsets on a GPU too."""
    y, whole = np.full(1027, -np.log(1027), FLOATS[type]), np.arange(1027 + start, dtype=FLOATS[type])
    for dy in (whole[start:], opgen.asarray(whole, device=device)[start:]):
        dx = np.asarray(opgen.log_softmax_backward(y, dy, device=device))
        assert_within(dx, oracles.log_softmax_backward(y, dy))
        if type == "f32":
            assert_allclose(dx[[0, 513, 1026]], [-513, 0, 513], atol=1e-3, rtol=0)


@pytest.mark.parametrize("type", FLOATS)
@pytest.mark.parametrize(("shape", "axis"), [((3, 0), 1), ((3, 0), 0), ((0,), 0), ((2, 0, 5), -1)])
def test_softmax_of_nothing(device, type, shape, axis):
    x = np.empty(shape, FLOATS[type])
    for result in (
        *(function(x, axis, device=device) for function in (opgen.softmax, opgen.log_softmax)),
        *(function(x, x, axis, device=device) for function in (opgen.softmax_backward, opgen.log_softmax_backward)),
    ):
        assert (result.shape, result.dtype) == (shape, x.dtype)


def test_an_index_beyond_32_bits(device):
    if device == "vulkan":
        pytest.skip("Vulkan does not reach that far into an array")
    x = np.zeros(2**31 + 9, np.int8)  # Pages that are never written take no memory.
    x[-1] = 1
    assert opgen.argmax(x, device=device) == 2147483656
    x[2**31 - 1] = 1
    assert opgen.argmax(x, device=device) == 2**31 - 1


@pytest.mark.parametrize("level", [-310, 90, 30_000, 8e6, -1e30])
def test_softmax_far_from_zero(device, sweep, level):
    level = np.clip(level, -60_000, 60_000) if sweep.type == "f16" else level
    check_softmax(sweep, level + 2 * sweep.noise(), device)


def test_softmax_of_masked_rows(device, sweep):
    before = np.arange(sweep.length) < sweep.places[:, None]
    for rows in (sweep.rows(-inf, 0.5), np.where(before, -inf, sweep.noise())):
        y, log_y = check_softmax(sweep, rows, device)
        assert (y[rows == -inf] == 0).all() and (log_y[rows == -inf] == -inf).all()


@pytest.mark.parametrize(("background", "special"), [(1, nan), (1, inf), (-inf, nan), (-inf, inf), (-inf, -inf)])
def test_softmax_rows_that_are_nan_leave_their_neighbours_alone(device, sweep, background, special):
    for first in (0, 1):
        rows = sweep.rows(background, special)
        rows[first::2] = 2
        assert np.isnan(check_softmax(sweep, rows, device)).sum() == 2 * rows[1 - first :: 2].size


@pytest.mark.parametrize(
    "sweep", [Sweep("f32", 1027, 1), slow(Sweep("f32", 300_007, 1)), slow(Sweep("f32", 1027, 0))], ids=str
)
def test_inf_as_zero_changes_only_rows_of_minus_infinity(device, sweep):
    rows = sweep.rows(-inf, [-inf, nan, inf, 3, *[-inf] * len(sweep.places)][: len(sweep.places)])
    expected = np.where((rows == -inf).all(1, keepdims=True), 0, oracles.softmax(rows).value)
    y = opgen.softmax(sweep.stored(rows), sweep.axis, inf_as_zero=True, device=device)
    assert_array_equal(y, sweep.stored(expected))


def test_extremes_start_from_the_data(device, sweep):
    assert not check_extremes(sweep, sweep.rows(-inf), device).any()
    assert_array_equal(check_extremes(sweep, sweep.rows(-inf, -60_000), device), sweep.places)


@pytest.mark.parametrize("dtype", ["int8", "uint64", *map(slow, ["uint8", "int16", "uint32", "int64"])])
def test_integer_extremes_at_the_limits_of_the_type(device, dtype):
    sweep, limits = Sweep("", 1027, 1), np.iinfo(dtype)
    marks = sweep.stored(sweep.rows(0, 1), dtype)
    name = "max" if dtype in ("int8", "uint32", "int64") else "min"
    low, high = np.array([limits.min, limits.max], dtype)
    spike = np.where(marks, high, low) if name == "max" else np.where(marks, low, high)
    for x in (low + marks, high - marks, low + 0 * marks, high + 0 * marks, spike):
        for result, expected in zip(getattr(opgen, name)(x, device=device), oracles.extreme(name, x)):
            assert_same(result, expected)


@pytest.mark.parametrize(("background", "winner"), [(0, 6), (inf, nan), (-inf, nan), (-1, 0.0)])
def test_the_first_of_several_winners_wins(device, sweep, background, winner):
    rows = sweep.rows(background, winner)
    for row, place in zip(rows, sweep.places):
        row[sweep.places[sweep.places > place]] = -0.0 if winner == 0 else winner
    assert_array_equal(check_extremes(sweep, rows, device), sweep.places)
    assert_array_equal(check_extremes(sweep, np.where(rows == 0, -rows, rows), device), sweep.places)


def test_extremes_order_subnormals(device, sweep):
    smallest = float(np.ones(1, f"u{np.dtype(FLOATS[sweep.type]).itemsize}").view(FLOATS[sweep.type])[0])
    for background, winner in ((0, 1), (-1, 0), (2, 3), (-3, -2)):
        rows = sweep.rows(background * smallest, winner * smallest)
        assert_array_equal(check_extremes(sweep, rows, device), sweep.places)


@pytest.mark.parametrize("special", [-inf, inf, nan, -0.0, 0.0])
def test_prelu_selects(device, sweep, special):
    x = sweep.stored(sweep.rows(-6, special))
    for weight in (0.125, 0):
        with np.errstate(invalid="ignore"):
            assert_same(opgen.prelu(x, weight, device=device), np.where(x > 0, x, x * x.dtype.type(weight)))


def test_prelu_backward_at_the_kink(device, sweep):
    x, dy = sweep.stored(np.rint(sweep.noise())), sweep.stored(sweep.noise(1))
    weights = sweep.stored(sweep.noise(2)[:, :1])
    for result, truth in zip(
        opgen.prelu_backward(x, weights, dy, device=device), oracles.prelu_backward(x, weights, dy)
    ):
        assert_within(result, truth)


@pytest.mark.parametrize("type", ["f32", "f16", slow("bf16"), slow("f64")])
def test_soft_margin_over_every_magnitude(device, type):
    margins = np.concatenate(
        [np.linspace(-130, 130, 2081), np.geomspace(1e-9, 6e4, 501), -np.geomspace(1e-9, 6e4, 501)]
    )
    target = np.resize([1, -1], margins.size).astype(FLOATS[type])
    x = margins.astype(FLOATS[type]) * target
    for reduction in ("none", "mean"):
        loss = opgen.soft_margin_loss(x, target, reduction, device=device)
        assert_within(loss, oracles.soft_margin_loss(x, target, reduction))
        dx = opgen.soft_margin_loss_backward(x, target, 1, reduction, device=device)
        assert_within(dx, oracles.soft_margin_loss_backward(x, target, 1, reduction))
