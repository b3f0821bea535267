"""Any view is an input; outputs go where they are told and nowhere else."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import opgen
import oracles
from oracles import assert_same, assert_within

SHAPE = (6, 40)


def noise(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def holding(view, values):
    view[...] = values
    return view


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


# Each picks an f32 array of SHAPE from bytes.
WRITABLE_VIEWS = {
    "sliced": lambda memory: np.ndarray((13, 125), "f4", memory)[1::2, 4::3][:, :40],
    "transposed": lambda memory: np.ndarray((40, 7), "f4", memory).T[1:],
    "reversed": lambda memory: np.ndarray(SHAPE, "f4", memory, 64)[::-1, ::-1],
    "unaligned": lambda memory: np.ndarray(SHAPE, "f4", memory, 1),
    "packed-field": lambda memory: np.ndarray(SHAPE, "u1,f4,u2", memory)["f1"],
}
MEMORY_BYTES = 8192
VIEWS = {
    **{
        name: lambda values, pick=pick: holding(pick(np.full(MEMORY_BYTES, 0xFF, np.uint8)), values)
        for name, pick in WRITABLE_VIEWS.items()
    },
    "repeated-rows": lambda values: np.broadcast_to(values[0], SHAPE),
    "repeated-element": lambda values: np.broadcast_to(values[0, 0], SHAPE),
    "windows": lambda values: sliding_window_view(values.ravel()[:45], 40),
    "read-only": read_only,
    "big-endian": lambda values: values.astype(">f4"),
}


@pytest.mark.slow_cases("vulkan|repeated-rows|read-only", but="reversed")
@pytest.mark.parametrize("kind", VIEWS)
def test_any_view_is_an_input_and_stays_as_it_was(device, kind):
    x = VIEWS[kind](noise())
    plain = np.array(x, np.float32)
    assert_within(opgen.softmax(x, device=device), oracles.softmax(plain))
    assert_array_equal(x, plain)


@pytest.mark.slow_cases()
@pytest.mark.parametrize(
    "kind", [it if it == "packed-field" else pytest.param(it, marks=pytest.mark.slow) for it in VIEWS]
)
@pytest.mark.slow_cases("vulkan")
def test_the_other_families_take_any_view_too(device, kind):
    x, other, weights = VIEWS[kind](noise()), noise(seed=1), noise((6, 1), 2)
    plain = np.array(x, np.float32)
    gradients = opgen.prelu_backward(x, weights, other, device=device)
    for result, truth in zip(gradients, oracles.prelu_backward(plain, weights, other)):
        assert_within(result, truth)
    assert_within(opgen.soft_margin_loss(other, x, device=device), oracles.soft_margin_loss(other, plain))
    for result, expected in zip(opgen.max(x, device=device), oracles.extreme("max", plain)):
        assert_same(result, expected)
    assert_array_equal(x, plain)
    assert_array_equal(other, noise(seed=1))


@pytest.mark.slow_cases("vulkan", but="transposed")
@pytest.mark.parametrize("kind", WRITABLE_VIEWS)
def test_only_the_elements_of_out_are_written(device, kind):
    x, pick = noise(), WRITABLE_VIEWS[kind]
    memory = np.full(MEMORY_BYTES, 0xA5, np.uint8)
    out, expected = pick(memory), memory.copy()
    assert opgen.softmax(x, out=out, device=device) is out
    assert_within(out, oracles.softmax(x))
    pick(expected)[...] = out
    assert_array_equal(memory, expected)


@pytest.mark.slow_cases("vulkan", but="inner-float16")
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("window", [np.s_[1:-1, 3:-3], np.s_[::-2, 1::2]], ids=["inner", "spaced"])
def test_gaps_in_a_tensor_are_not_written(device, dtype, window):
    expected = np.full((7, 81), 77, dtype)
    whole, x = opgen.asarray(expected.copy(), device=device), (10 * noise(expected[window].shape)).astype(dtype)
    opgen.prelu(opgen.asarray(x, device=device), 2, out=whole[window])
    expected[window] = np.minimum(x, 2 * x)
    assert_array_equal(whole.numpy(), expected)


@pytest.mark.slow_cases(but="cpu-shape[02]|vulkan-shape1")
@pytest.mark.parametrize(("shape", "axis"), [((5, 3), 1), ((5, 1027), 1), ((2, 300_007), 1), ((1027, 9), 0)])
def test_in_place_gives_the_same_bits_every_time(device, shape, axis):
    x, dy = noise(shape), noise(shape, 1)
    weights = noise([1 if at == axis else extent for at, extent in enumerate(shape)], 2)
    calls = [
        (lambda x, out=None: [opgen.softmax(x, axis, out=out and out[0])], [x], [0]),
        (lambda y, dy, out=None: [opgen.softmax_backward(y, dy, axis, out=out and out[0])], [x, dy], [1]),
        (opgen.prelu_backward, [x, weights, dy], [2, 1]),
    ]
    for call, inputs, overwritten in calls:
        first, second = ([opgen.asarray(it.copy(), device=device) for it in inputs] for _ in range(2))
        expected = call(*first)
        call(*second, out=[second[place] for place in overwritten])
        for place, result, again in zip(overwritten, expected, call(*first)):
            assert_same(second[place], result)
            assert_same(again, result)


def test_numpy_arrays_work_in_place(device):
    x, target = noise(), np.sign(noise(seed=1))
    truth = oracles.soft_margin_loss(x, target, "none")
    assert_within(opgen.soft_margin_loss(x, target, "none", out=x[...], device=device), truth)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (lambda a: a[:-1], lambda a: a[1:]),
        (lambda a: a, lambda a: a.transpose()),
        (lambda a: a, lambda a: a[::-1]),
        (lambda a: a[:, 1:], lambda a: a[:, :-1]),
    ],
)
def test_other_overlaps_are_refused(device, source, target):
    x = noise((8, 8))
    for array in (x.copy(), opgen.asarray(x.copy(), device=device)):
        # The same call on separate memory comes first, so that the refusal cannot depend on a first-time check.
        if isinstance(array, np.ndarray) and device == "cpu":
            opgen.prelu(source(array), 0.5, out=target(x.copy()))
        with pytest.raises(opgen.InvalidArgument, match="overlap"):
            opgen.prelu(source(array), 0.5, out=target(array), device=device)
        assert_array_equal(array, x)


def test_interleaved_arrays_do_not_overlap(device):
    both = noise((6, 80))
    x = both[:, ::2].copy()
    opgen.prelu(both[:, ::2], 0.5, out=both[:, 1::2], device=device)
    assert_array_equal(both[:, ::2], x)
    assert_array_equal(both[:, 1::2], np.maximum(x, x / 2))


@pytest.mark.slow_cases("vulkan")
def test_rank_0(device):
    x = np.float32(-2)
    assert_same(opgen.prelu(x, 0.25, device=device), np.float32(-0.5))
    assert opgen.prelu_backward(x, 0.25, 3, device=device) == (0.75, -6)
    for reduction in ("none", "sum", "mean"):
        assert_within(opgen.soft_margin_loss(x, 1, reduction, device=device), oracles.soft_margin_loss(x, 1))
        dx = opgen.soft_margin_loss_backward(x, 1, 2, reduction, device=device)
        assert_within(dx, oracles.soft_margin_loss_backward(x, 1, 2))


def test_empty_arrays(device):
    x = np.empty((0, 3), np.float32)
    assert_same(opgen.soft_margin_loss(x, x, "sum", device=device), np.float32(0))
    assert_same(opgen.soft_margin_loss(x, x, "mean", device=device), np.float32("nan"))
    assert_same(opgen.soft_margin_loss(x, x, "none", device=device), x)
    assert_same(opgen.soft_margin_loss_backward(x, x, 1, device=device), x)
    assert_same(opgen.prelu(x, [1, 2, 3], device=device), x)
    dw = np.ones(3, np.float32)
    opgen.prelu_backward(x, [1, 2, 3], x, out=(None, dw), device=device)
    assert not dw.any()
    assert [it.shape for it in opgen.max(x, 1, device=device)] == [(0,), (0,)]


@pytest.mark.slow_cases(but="cpu--3|cpu-[12]|vulkan--1")
@pytest.mark.parametrize("axis", range(-3, 3))
def test_every_axis_from_either_end(device, axis):
    x = noise((3, 5, 7))
    assert_within(opgen.softmax(x, axis, device=device), oracles.softmax(x, axis))
    assert_same(opgen.argmin(x, axis, keepdims=True, device=device), x.argmin(axis, keepdims=True))


def test_numpy_gives_numpy_and_tensors_give_tensors(device):
    assert type(opgen.softmax(noise(), device=device)) is np.ndarray
    y = opgen.softmax(opgen.asarray(noise(), device=device))
    assert isinstance(y, opgen.Tensor) and y.device.startswith(device)


@pytest.mark.slow_cases("vulkan", but="ABcd")
@pytest.mark.parametrize(
    ("layout", "batch", "offset", "length"),
    [
        ("abcd", 2, 553, 570),
        ("nhwc", 2, 549, 570),
        ("acbd", 2, 563, 570),
        ("nChw16c", 2, 929, 960),
        ("ABx16a16b", 3, 7185, 7680),
        ("ABcd4b16a4b", 3, 7173, 7680),
    ],
)
def test_where_a_layout_stores_an_element(device, layout, batch, offset, length):
    x = 1 + np.arange(batch * 19 * 3 * 5, dtype=np.float32).reshape(batch, 19, 3, 5)
    tensor = opgen.asarray(x, device=device, layout=layout)
    storage = tensor.storage()
    assert (storage.size, storage[offset], np.count_nonzero(storage)) == (length, x[1, 17, 2, 3], x.size)
    assert_same(tensor.numpy(), x)


@pytest.mark.slow_cases(but="cpu-1|vulkan-3")
@pytest.mark.parametrize("axis", [1, 3])
def test_padding_is_left_out_of_a_row_and_ends_as_zero(device, axis):
    x = noise((2, 19, 3, 5)) - 20
    # Fills the pool's next buffer of that size, so that zeros are no accident.
    opgen.asarray(np.full((2, 32, 3, 5), np.nan, np.float32), device=device, layout="nChw16c")
    y = opgen.log_softmax(opgen.asarray(x, device=device, layout="nChw16c"), axis)
    assert y.layout == "aBcd16b" and np.count_nonzero(y.storage()) == x.size
    assert_within(y, oracles.log_softmax(x, axis))


def test_long_sums_are_trees(device):
    """A running f32 total of these would be off by several percent."""
    count = 2**22 + 5
    x = np.full(count, -0.1, np.float32)
    target = np.ones_like(x)
    each = oracles.soft_margin_loss(x[0], 1)
    total = opgen.soft_margin_loss(x, target, "sum", device=device)
    assert_within(total, (count * each.value, count * each.allowed))
    assert_within(opgen.prelu_backward(x, 0.5, target, device=device)[1], (count * float(x[0]), count))


def test_a_mean_is_finite_where_the_sum_is_not(device):
    x = np.full(1000, -3e38, np.float32)
    assert_within(opgen.soft_margin_loss(x, np.ones_like(x), device=device), oracles.soft_margin_loss(x, 1))


@pytest.mark.slow_cases(but="0-dense|[14]-strided")
@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::2, ::-1]], ids=["dense", "strided"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: [opgen.softmax(x)],
        lambda x: [opgen.softmax(x.T)],
        lambda x: opgen.prelu_backward(x, 0.5, x),
        lambda x: [opgen.soft_margin_loss(x, x)],
        lambda x: opgen.max(x),
    ],
)
def test_a_call_copies_no_array(call, view):
    x = read_only(noise((1024, 1027)))[view]
    call(x)
    tracemalloc.start()
    try:
        results = call(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - sum(it.nbytes for it in results) < x.nbytes / 64


@pytest.mark.parametrize(("size", "unit"), [(2**20 + 3, 64), (2**25 + 3, 2**21)])
def test_large_results_start_on_a_cache_line_or_a_huge_page(size, unit):
    result = opgen.transform(lambda x: x + 5, np.zeros(size, np.int8))
    assert result.ctypes.data % unit == 0 and result.shape == (size,) and (result == 5).all()
