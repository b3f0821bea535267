"""How `transform` and `transform_reduce` are called."""

import math

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen_runtime import functions

PAIR = np.dtype([("x", np.int16), ("y", np.float32)], align=True)
K = 3


@pytest.mark.slow_cases(but="cpu-float64|vulkan-int8")
@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_any_offset_and_length(dtype, device):
    assert opgen.transform(lambda v: v - 50, np.arange(70, dtype=dtype)[3:], device=device)[[0, 32, 66]].tolist() == [
        -47,
        -15,
        19,
    ]
    values = np.arange(200).astype(dtype)
    whole, out = opgen.asarray(values, device), opgen.asarray(np.zeros_like(values), device)
    for start in range(18):
        for end in (start, start + 1, 70, 129, 199):
            opgen.transform(lambda v: v - 50, whole[start:end], out=out[start:end])
            np.testing.assert_array_equal(out.numpy()[start:end], values[start:end] - 50)
            assert out.numpy()[199] == 0


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_whole_powers_of_negative_numbers(dtype, device):
    x, exponents = np.array([-1.5, 0, 2], dtype), (3.0, 2, 0, -2, 9.0, -5.0)
    results = opgen.transform(lambda v: [v**it for it in exponents], x, device=device)
    assert results[0].tolist() == [-3.375, 0, 8]
    with np.errstate(divide="ignore"):
        for got, exponent in zip(results, exponents):
            limit = 4 * float(ml_dtypes.finfo(dtype).eps)
            np.testing.assert_allclose(got.astype(float), x.astype(float) ** exponent, rtol=limit)


def test_what_a_function_captures_is_read_at_each_call(device, monkeypatch):
    x = np.float32([1, 2])

    def scaled(v):
        return v * K

    for value in (3, 5, 0.0, -0.0, 0.0, np.float32(7), np.array(2, np.float32), math.inf, True):
        monkeypatch.setitem(globals(), "K", value)
        assert opgen.transform(scaled, x, device=device).tobytes() == scaled(x).tobytes()


def test_captured_types_divisors_and_functions_may_change_too():
    x = np.int8([100, -7])
    for function, k in [(np.add, 1), (np.add, 1.0), (np.add, np.int32(1)), (np.floor_divide, 2), (np.floor_divide, 3)]:
        got = opgen.transform(lambda v: function(v, k), x)  # noqa: B023
        np.testing.assert_array_equal(got, function(x, k), strict=True)


def test_python_numbers_as_inputs_have_no_type_of_their_own():
    x = np.float32([1, 2])
    np.testing.assert_array_equal(opgen.transform(np.multiply, x, 0.1), x * 0.1, strict=True)
    assert opgen.transform(functions.add, 1.5, 2.0) == 3.5


def test_dtype_and_out_convert_the_result(device):
    x, out = np.int16([1, 32767]), np.zeros(2, np.int32)
    np.testing.assert_array_equal(opgen.transform(functions.add_5, x, dtype="s32", device=device), [6, -32764])
    assert opgen.transform(functions.add_5, x, out=out, device=device) is out and out.tolist() == [6, -32764]


@pytest.mark.parametrize("size", [3, 1000])
def test_outputs_may_be_the_inputs_swapped(size, device):
    a, b = (opgen.asarray(np.arange(size, dtype=np.float32) + start, device) for start in (0, 0.5))
    opgen.transform(lambda a, b: (b, a), a, b, out=(a, b))
    assert (a.numpy() - 0.5).tolist() == b.numpy().tolist() == list(range(size))


def test_discarded_results_are_none_and_the_others_arrive():
    x, out = np.float32([1, 2]), np.zeros(2, np.float32)
    first, second = opgen.transform(lambda v: (v + 1, v * 3), x, out=(opgen.discard, out))
    assert first is None and second is out and out.tolist() == [3, 6]
    assert opgen.transform(lambda i: i * 0, opgen.counting(2**37 - 1), out=opgen.discard) is None


def test_records(device):
    pairs = np.zeros(70, PAIR)
    pairs["x"], pairs["y"] = np.arange(70), np.arange(70) / 2

    def rotated(p):
        result = np.empty_like(p)
        result["x"], result["y"] = p["y"], p["x"]
        result["x"] += 1
        return result

    np.testing.assert_array_equal(opgen.transform(rotated, pairs, device=device), rotated(pairs), strict=True)
    expected, gap = rotated(pairs), pairs.view(np.uint8).reshape(70, -1)[:, 2:4]
    gap[...] = 7
    opgen.transform(rotated, pairs, out=pairs, device=device)
    assert (pairs == expected).all() and (gap == 7).all()


def test_ways_to_return_a_record():
    x, packed = np.int16([1, 2]), np.dtype([("x", np.int16), ("y", np.float32)])
    expected = np.array([(1, 0.5), (2, 1)], packed)
    for function, dtype in [
        (lambda v: {"x": v, "y": v / np.float32(2)}, None),
        (lambda v: (v, v / np.float32(2)), packed),
    ]:
        np.testing.assert_array_equal(opgen.transform(function, x, dtype=dtype), expected, strict=True)
    assert opgen.transform(functions.add_5, expected).tolist() == [(6, 5.5), (7, 6)]
    assert opgen.transform(lambda v: v, x, dtype="a:s8,b:f64").tolist() == [(1, 1), (2, 2)]


def test_counting_inputs_broadcast_and_wrap(device):
    rows, columns = opgen.counting((3, 1), -1), opgen.counting(300, 250, "u8")
    got = opgen.transform(lambda i, j: i * 1000 + j, rows, columns, device=device)
    np.testing.assert_array_equal(got, np.arange(-1, 2)[:, None] * 1000 + np.arange(250, 550) % 256, strict=True)


def test_a_size_limit_changes_nothing(device):
    x = np.random.default_rng(0).standard_normal(200_003).astype(np.float32)
    total = opgen.transform_reduce(lambda v: v * 3, x, device=device)
    for limit in (1, 4096, 100_000, 2**40):
        np.testing.assert_array_equal(opgen.transform(lambda v: v * 3, x, size_limit=limit, device=device), x * 3)
        assert opgen.transform_reduce(lambda v: v * 3, x, size_limit=limit, device=device) == total
    assert abs(total - (x * 3).sum(dtype=float)) < 1e-2


def test_more_inputs_than_bindings(device):
    arrays = [np.arange(5, dtype=np.int32) * n for n in range(20)]
    np.testing.assert_array_equal(opgen.transform(lambda *values: sum(values), *arrays, device=device), sum(arrays))


def test_layouts_scalars_and_empty_arrays():
    x = np.arange(2 * 5 * 3 * 3, dtype=np.float32).reshape(2, 5, 3, 3)
    blocked = opgen.transform(functions.add_5, opgen.asarray(x, layout="nChw8c"))
    assert blocked.layout == "aBcd8b" and (blocked.numpy() == x + 5).all() and blocked.storage().sum() == (x + 5).sum()
    assert opgen.transform(functions.add_5, x.T).flags.f_contiguous
    assert opgen.transform(functions.add_5, np.float32(1)).shape == ()
    assert opgen.transform(functions.add, x[:0], x[0]).shape == (0, 5, 3, 3)


@pytest.mark.parametrize("op", ["min", "max"])
def test_reduced_extremes_see_nan_and_subnormals_anywhere(op, device):
    sign = 1 if op == "max" else -1
    for special in (np.nan, -np.nan, sign * 1e-42, sign * np.inf):
        for place in (0, 37, 4098):
            x = np.zeros(4099, np.float32)
            x[place] = special
            np.testing.assert_array_equal(opgen.transform_reduce(lambda v: v, x, op=op, device=device), x[place])
    assert (
        opgen.transform_reduce(lambda v: v, np.full(4099, -sign * np.inf, "f4"), op=op, device=device) == -sign * np.inf
    )


@pytest.mark.slow_cases("vulkan", but="sum-i1")
@pytest.mark.parametrize("op, dtype", [("sum", "i1"), ("sum", "?"), ("sum", "f2"), ("max", "u1"), ("all", "f4")])
def test_reductions_have_numpys_types(op, dtype, device):
    x = np.random.default_rng(0).integers(1, 128, (7, 90)).astype(dtype)[:, ::2]
    expected = getattr(np, op)(x.astype(np.float32)).astype(getattr(np, op)(x).dtype)
    np.testing.assert_array_equal(opgen.transform_reduce(lambda v: v, x, op=op, device=device), expected, strict=True)


def test_reductions_of_nothing_of_constants_and_in_a_given_type():
    empty = np.zeros((3, 0), np.float32)
    assert [opgen.transform_reduce(abs, empty, op=op).item() for op in ("sum", "any", "all")] == [0, False, True]
    assert opgen.transform_reduce(lambda v: 2, np.zeros(1000)) == 2000
    assert opgen.transform_reduce(lambda v: v, np.full(3, 100, np.int8), dtype="s8") == 44


def test_counting_past_32_bits():
    indices = opgen.counting(2**32 + 9)
    assert opgen.transform_reduce(np.equal, indices, 2**32 + 8, op="any")
    assert not opgen.transform_reduce(np.equal, indices, 2**32 + 9, op="any")


X = np.float32([1, 2])


def endless(v):
    while True:
        v = v + 1


@pytest.mark.parametrize(
    "function, error, advice",
    [
        (lambda v: v if v > 0 else -v, opgen.InvalidArgument, "np.where"),
        (lambda v: max(v, 0), opgen.InvalidArgument, "np.maximum"),
        (lambda v: 0 < v < 1, opgen.InvalidArgument, "&"),
        (lambda v: math.exp(v), opgen.InvalidArgument, "np.exp"),
        (lambda v: np.float64(v), opgen.InvalidArgument, "astype"),
        (lambda v: np.array([v, v]), opgen.InvalidArgument, "traced once"),
        (lambda v: X[v.astype(int)], opgen.InvalidArgument, "np.where"),
        (lambda v: v + X, opgen.InvalidArgument, "one more input"),
        (lambda v: X * v, opgen.InvalidArgument, "one more input"),
        (lambda v: v - v.max(), opgen.Unimplemented, "transform_reduce"),
        (lambda v: np.cumsum(v), opgen.Unimplemented, "np.cumsum"),
        (lambda v: np.add.reduce(v), opgen.Unimplemented, "np.add.reduce"),
        (lambda v: np.nextafter(v, 0), opgen.Unimplemented, "np.nextafter"),
        (lambda v: np.modf(v), opgen.Unimplemented, "np.modf"),
        (lambda v: np.zeros_like(v, shape=3), opgen.Unimplemented, "another shape"),
        (lambda v: v[0], opgen.Unimplemented, "indexing"),
        (lambda v: v * 1j, opgen.Unimplemented, "complex"),
        (lambda v: v + "1", opgen.InvalidArgument, "'1'"),
        (lambda v: v["x"], opgen.InvalidArgument, "no field 'x'"),
        (lambda v: v << 1, opgen.InvalidArgument, "no left_shift of f32"),
        (lambda v: v.astype("s8") + 300, opgen.InvalidArgument, "300 does not fit s8"),
        (lambda v: v.astype("s8") ** -1, opgen.InvalidArgument, "negative powers"),
        (lambda v: None, opgen.InvalidArgument, "returns None"),
        (lambda a, b: a, opgen.InvalidArgument, "1 input"),
        (np.add, opgen.InvalidArgument, "1 input"),
        ("v + 1", opgen.InvalidArgument, "must be a function"),
        (lambda v: [v + n for n in range(15)], opgen.Unimplemented, "at most 1"),
        (endless, opgen.Unimplemented, "1,000 operations"),
    ],
)
def test_a_function_that_cannot_be_traced_gets_advice(function, error, advice):
    with pytest.raises(error, match=advice):
        opgen.transform(function, X)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: opgen.transform(np.add, X, np.zeros(3)), "do not broadcast"),
        (lambda: opgen.transform(np.add, X, np.zeros(3), out=opgen.discard), "do not broadcast"),
        (lambda: opgen.transform(abs), "inputs"),
        (lambda: opgen.transform(abs, X, out=np.zeros(3, "f4")), "shape"),
        (lambda: opgen.transform(abs, X, dtype="f64", out=X.copy()), "type"),
        (lambda: opgen.transform(lambda v: (v, v), X, out=X.copy()), "2 results"),
        (lambda: opgen.transform(abs, X, out=X[::-1]), "overlaps"),
        (lambda: opgen.transform(abs, X, size_limit=0), "size_limit"),
        (lambda: opgen.transform(abs, np.zeros(2, PAIR), dtype="f32"), "record"),
        (lambda: opgen.transform(abs, np.array(["a"])), "type"),
        (lambda: opgen.transform_reduce(abs, X, op="mean"), "unknown op"),
        (lambda: opgen.transform_reduce(abs, X[:0], op="min"), "empty"),
        (lambda: opgen.transform_reduce(lambda v: (v, v), X), "one number"),
        (lambda: opgen.counting(-1), "negative"),
        (lambda: opgen.counting(1e3), "whole"),
        (lambda: opgen.counting(2**60), "at most"),
        (lambda: opgen.counting(5, 300, "u8"), "does not fit"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(opgen.InvalidArgument, match=cause):
        call()


def test_a_value_kept_from_another_call_is_refused():
    kept = []
    opgen.transform(lambda v: kept.append(v * 2) or v * 2, X)
    for function in (lambda v: v + kept[0], lambda v: kept[0]):
        with pytest.raises(opgen.InvalidArgument, match="another call"):
            opgen.transform(function, X)
