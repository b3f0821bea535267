"""Every ufunc and conversion, on all pairs of a type's awkward values, against NumPy itself."""

import math

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen._lower.arithmetic import Arithmetic
from opgen_runtime._arrays.dtypes import DTYPES, INTEGERS, is_float
from opgen_runtime._graph.operations import APPROXIMATE, COMPARISONS, OPERATIONS, SYNONYMS
from opgen_runtime._graph.tracing import trace
from opgen_runtime._ops.cases import Case

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INEXACT = (*APPROXIMATE, "scale", "weigh")
EXACT = [name for name in (*OPERATIONS, "logical_xor", "logical_not", "fabs") if name not in INEXACT]
# Vulkan does not promise these correctly rounded, and NumPy's degrees are not.
NEARLY_EXACT = ("divide", "reciprocal", "sqrt", "deg2rad", "rad2deg")
MOST_OUTPUTS = 12


def awkward(name):
    dtype = DTYPES[name]
    if name == "bool":
        return np.array([False, True])
    if is_float(dtype):
        sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100.3, 255.9, 300, 60000, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    near = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.bits + 1, info.max // 2 + 1, info.max - 1, info.max]
    return np.array([it for it in (*near, *(-it for it in near[1:]), info.min) if it >= info.min], dtype)


def pairs(first, second):
    return [np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(awkward(first), awkward(second))]


def transformed(functions, *arrays, device):
    """Each function's result, from as few kernels as can hold them."""
    groups = [functions[at : at + MOST_OUTPUTS] for at in range(0, len(functions), MOST_OUTPUTS)]
    calls = [lambda *values, group=group: [function(*values) for function in group] for group in groups]
    results = []
    for call in calls:
        views = Case.from_call("transform", (call, *arrays), {}).planned()[0].outputs
        # With gaps in its outputs a GPU kernel has no vectors, and compiles several times faster.
        outs = [np.zeros((view.size, 1 if device == "cpu" else 2), view.dtype)[:, 0] for view in views]
        results += opgen.transform(call, *arrays, out=outs, device=device)
    return results


def assert_same(got, expected, what, zeros_have_signs=True):
    assert got.dtype == expected.dtype, what
    if is_float(got.dtype):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        signed = ~np.isnan(expected) & zeros_have_signs
        np.testing.assert_array_equal(np.signbit(got) & signed, np.signbit(expected) & signed, what)
    np.testing.assert_array_equal(got, expected, what)


def of_two(name):
    ufunc = getattr(np, name)
    return lambda a, b: ufunc(*(a, b)[: ufunc.nin])


def result_type(name, dtype):
    try:
        return of_two(name)(*[np.ones(1, dtype)] * 2).dtype
    except TypeError:
        return None


@pytest.mark.slow_cases("vulkan", but="s8")
@pytest.mark.parametrize("name", ["bool", "s8", "u64"])
def test_integer_ufuncs_are_exact(name, device):
    a, b = pairs(name, name)
    # The integer reciprocal of 0 is whatever NumPy's C compiler made of it.
    names = [it for it in EXACT if (kind := result_type(it, a.dtype)) and not is_float(kind) and it != "reciprocal"]
    for ufunc, got in zip(names, transformed([*map(of_two, names)], a, b, device=device), strict=True):
        assert_same(got, of_two(ufunc)(a, b), ufunc)


@pytest.mark.slow_cases("vulkan", but="f32")
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_float_ufuncs_that_round_once_are_exact(name, device):
    a, b = pairs(name, name)
    names = [it for it in EXACT if result_type(it, a.dtype)]
    for ufunc, got in zip(names, transformed([*map(of_two, names)], a, b, device=device), strict=True):
        expected = of_two(ufunc)(a, b)
        if ufunc in NEARLY_EXACT:
            np.testing.assert_allclose(got, expected, rtol=3 * np.finfo(a.dtype).eps, err_msg=ufunc)
        else:
            assert_same(got, expected, ufunc, zeros_have_signs="min" not in ufunc and "max" not in ufunc)


@pytest.mark.parametrize("name", [it for it in (*OPERATIONS, *SYNONYMS) if hasattr(np, it)])
def test_every_loop_has_numpys_type_and_a_program(name):
    ufunc, arrays = getattr(np, name), [np.ones(1, dtype) for dtype in DTYPES.values()]
    others = [(it,) for it in (*arrays, 2, 2.5, True)] if ufunc.nin == 2 else [()]
    built = set()
    for operands in ((first, *other) for first in arrays for other in others):
        try:
            expected = ufunc(*operands).dtype
        except TypeError:
            with pytest.raises(opgen.InvalidArgument):
                trace(ufunc, operands)
            continue
        result, _ = trace(ufunc, operands)
        assert result.dtype == expected, operands
        if (loop := tuple((arg.dtype, arg.op == "constant") for arg in result.args)) not in built:
            built.add(loop)
            (problem,) = Case.from_call("transform", (ufunc, *operands), {}).planned()[0].problems
            assert Arithmetic.of(problem.formula, "u32").stores


def test_each_approximate_function_is_the_one_of_its_name():
    a, b = pairs("f32", "f32")
    names = [name for name in APPROXIMATE if hasattr(np, name)]
    for name, got in zip(names, transformed([*map(of_two, names)], a, b, device="cpu"), strict=True):
        expected = of_two(name)(a.astype(np.float64), b.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, expected, rtol=2e-6, atol=np.finfo(np.float32).tiny, err_msg=name)


def test_scipy_functions():
    special, x = pytest.importorskip("scipy.special"), awkward("f32")
    for got, function in zip(transformed([special.erf, special.expit], x, device="cpu"), [special.erf, special.expit]):
        np.testing.assert_allclose(got, function(x), rtol=1e-6, atol=np.finfo(np.float32).tiny)


def test_unsigned_and_signed_64_bits_compare_exactly(device):
    a, b = pairs("u64", "s64")
    functions = [*map(of_two, COMPARISONS), *(lambda a, b, it=it: getattr(np, it)(b, a) for it in COMPARISONS)]
    for function, got in zip(functions, transformed(functions, a, b, device=device)):
        assert_same(got, function(a, b), "comparison")


def test_integer_division_by_numbers_and_powers(device):
    a, b = pairs("s32", "s32")
    functions = [lambda a, b, k=k, f=f: f(a, k) for k in (0, -1, 7, -8) for f in (np.floor_divide, np.remainder)]
    functions += [lambda a, b: a**21, lambda a, b: a**0, lambda a, b: a ** (b & 0x7FFFFFFF)]
    *results, negative = transformed([*functions, lambda a, b: a ** (b | -(2**31))], a, b, device=device)
    for function, got in zip(functions, results):
        assert_same(got, function(a, b), "by a number")
    # NumPy raises here, which a kernel cannot.
    np.testing.assert_array_equal(negative, np.where(a == 1, 1, np.where(a == -1, 1 - 2 * (b & 1), 0)))


@pytest.mark.slow_cases("vulkan", but="f16")
@pytest.mark.parametrize("name", ["u64", "f16", "f64"])
def test_conversions(name, device):
    x, targets = awkward(name), [DTYPES[it] for it in (*INTEGERS, "f16", "bf16", "f32", "f64")]
    if is_float(x.dtype):  # NumPy leaves the others to the processor.
        x = x[np.isfinite(x)]
    functions = [lambda x, dtype=dtype: x.astype(dtype) for dtype in targets]
    for dtype, got in zip(targets, transformed(functions, x, device=device)):
        wraps = is_float(x.dtype) and not is_float(dtype)
        assert_same(got, (x.astype(np.int64) if wraps else x).astype(dtype), str(dtype))


def test_floats_beyond_an_integer_type_give_defined_results(device):
    x = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 1e19, 1e30], np.float32)
    narrow, word, long, unsigned = transformed(
        [lambda x, it=it: x.astype(it) for it in ("s8", "s32", "s64", "u64")], x, device=device
    )
    assert narrow.tolist() == [0] * 7 and word.tolist() == [-(2**31)] * 7
    assert long.tolist() == [-(2**63)] * 3 + [3 * 10**9, -3 * 10**9] + [-(2**63)] * 2
    assert unsigned.tolist() == [2**63] * 3 + [3 * 10**9, 2**64 - 3 * 10**9, int(x[5]), 2**63]


def test_composite_functions(device):
    a, b = pairs("f32", "f32")

    def in_place(a, b):
        y = a.copy()
        alias = y
        y += b
        y[y < 0] = 3
        np.multiply(y, b, out=y, where=a > 1)
        return alias

    functions = [
        in_place,
        lambda a, b: np.clip(a, -1, b) + 0,
        lambda a, b: a.clip(max=2.5),
        lambda a, b: np.round(a),
        lambda a, b: np.nan_to_num(a, nan=4),
        lambda a, b: np.select([a > 2, b > 2], [a, b], 9),
        lambda a, b: np.isclose(a, b, rtol=0.3),
        lambda a, b: np.full_like(a, 2.7, np.int16),
        lambda a, b: np.where(a, 1, 0.5),
        lambda a, b: divmod(a, 2)[1],
        lambda a, b: (abs(a).view(np.uint32) >> 23 << 23).view(np.float32),
        lambda a, b: np.add(a, 0.1, dtype=np.float64),
    ]
    for number, (function, got) in enumerate(zip(functions, transformed(functions, a, b, device=device))):
        assert_same(got, function(a, b), f"function {number}", zeros_have_signs=False)


@pytest.mark.parametrize("dtype, large", [(np.float16, 2048), (ml_dtypes.bfloat16, 256)])
def test_narrow_intermediates_stay_in_f32_until_astype(dtype, large, device):
    functions = [lambda x: (x + 1) - x, lambda x: (x + 1).astype(dtype) - x, lambda x: x / large / 10 == 0.1]
    functions.append(lambda x: (x / large / 10).astype(dtype) == 0.1)
    results = transformed(functions, np.full(40, large, dtype), device=device)
    assert [it.dtype for it in results[:2]] == [dtype, dtype]
    # The number takes the array's type, except beside bf16 in older releases of ml_dtypes, where it is f32.
    takes_the_type = bool(np.array(0.1, dtype)[None] == 0.1)
    assert [set(it.tolist()) for it in results] == [{1}, {0}, {not takes_the_type}, {takes_the_type}]


def test_arithmetic_rounds_step_by_step(device):
    x = np.random.default_rng(0).uniform(1, 2, 500).astype(np.float32)
    functions = [lambda a, b: np.sqrt(a * a - b * b), lambda a, b: (a + 2.0**23) - 2.0**23]
    functions.append(lambda a, b: np.floor(a * 100) * 3 / 3)
    for function, got in zip(functions, transformed(functions, x, x.copy(), device=device)):
        assert_same(got, function(x, x), "rounding")


def test_division_beside_exp_keeps_the_whole_range(device):
    a = np.array([-80, -20, 0, 20, 87.5, 88.5, 200, -200], np.float32)
    got = opgen.transform(lambda a: 3e38 / np.exp(a) / 1e30 * np.exp(-abs(a) / 100), a, device=device)
    expected = (np.float32(3e38) / np.exp(a) / 1e30).astype(np.float64) * np.exp(-abs(a) / 100)
    np.testing.assert_allclose(got, expected, rtol=110 * 2.0**-23)
    assert 0 < got[5] < math.inf


def test_minimum_and_maximum_order_subnormals(device):
    a = np.array([1, 2, 0x80000003, 0], np.uint32).view(np.float32)
    low, high = transformed([np.minimum, np.maximum], a, a[::-1].copy(), device=device)
    assert low.view(np.uint32).tolist() == [0, 0x80000003, 0x80000003, 0]
    assert high.view(np.uint32).tolist() == [1, 2, 2, 1]
