"""Random functions on random views. The oracle is the same function, applied by NumPy."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import opgen
from opgen._jit.forms import operators_for
from opgen_runtime._arrays.dtypes import DTYPES, FLOATS, INTEGERS, is_float
from opgen_runtime._arrays.views import dense
from opgen_runtime._ops import transform_reference as reference
from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.check import check_case
from opgen_runtime._verify.compare import compare

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = [*FLOATS, *INTEGERS, "bool"]
EXACT = [
    *("add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum", "fmin", "logical_or"),
    *("less", "greater_equal", "equal", "not_equal", "bitwise_and", "bitwise_xor", "left_shift", "right_shift"),
    *("negative", "absolute", "sign", "square", "invert", "logical_not", "floor", "isnan"),
]
ROUNDED = ["divide", "sqrt", "exp", "log1p", "tanh", "sin", "tan", "arctan", "hypot"]


def build(tree, values):
    """Rounding each step to its own type changes nothing in NumPy, and switches off opgen's wider intermediates."""
    if not isinstance(tree, tuple):
        return values[int(tree[1])] if isinstance(tree, str) else tree
    name, *operands = tree[0], *(build(it, values) for it in tree[1:])
    if name in TYPES:
        (x,) = operands
        if is_float(x.dtype) and name in INTEGERS:  # Beyond the type, NumPy's result depends on the processor.
            x = np.where(abs(x) < 100, abs(x), abs(np.zeros_like(x)))
        return x.astype(DTYPES[name])
    try:
        result = getattr(np, name)(*operands)
    except (TypeError, OverflowError, opgen.InvalidArgument):  # Both must refuse the same operations.
        return next(it for it in operands if not isinstance(it, int | float | np.generic))
    return result.astype(result.dtype)


def trees(names):
    numbers = st.sampled_from([0, 1, 2, -3, 7, 100, 300, -(2**40), 0.1, -2.5, True, np.int16(5), np.float32(0.3)])

    def extend(inner):
        def call(name):
            if getattr(np, name).nin == 1:
                return st.tuples(st.just(name), inner)
            return st.tuples(st.just(name), inner, inner | numbers) | st.tuples(st.just(name), numbers, inner)

        ufuncs = st.sampled_from(names).flatmap(call)
        choices = st.tuples(st.just("where"), inner, inner | st.sampled_from([0, 7, 0.1]), inner)
        return st.one_of(ufuncs, ufuncs.map(tuple), choices, st.tuples(st.sampled_from(TYPES), inner))

    return extend(extend(st.recursive(st.sampled_from(["x0", "x1", "x2"]), extend, max_leaves=4)))


def functions(names, results):
    forests = st.lists(trees(names), min_size=results, max_size=results)
    return forests.map(lambda forest: lambda *values: tuple(build(tree, values) for tree in forest))


@st.composite
def inputs(draw, views=True):
    """Three arrays that broadcast together: permuted, reversed, with gaps and unaligned."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape, made = (*random.integers(1, 6, random.integers(0, 3)).tolist(), int(random.integers(20, 70))), []
    shapes = [shape, *(draw(arrays.broadcastable_shapes(shape, min_dims=1, max_dims=len(shape))) for _ in "12")]
    for extents in shapes:
        dtype = DTYPES[str(random.choice(TYPES))]
        values = reference.data("x", dense(extents, dtype), {}, random)
        if views:
            steps, order = random.choice([1, 1, -1, 2], len(extents)), random.permutation(len(extents))
            whole = (np.array(extents) * abs(steps))[order]
            memory = np.zeros(whole.prod() * dtype.itemsize + 1, np.uint8)
            view = np.ndarray(whole, dtype, memory, random.integers(2)).transpose(np.argsort(order))
            view = view[tuple(slice(None, None, step) for step in steps)]
            view[...], values = values, view
        made.append(values)
    return made


def assert_as_numpy(operators, function, arrays, device):
    shape = np.broadcast_shapes(*(it.shape for it in arrays))
    for got, expected in zip(operators.transform(function, *arrays, device=device), function(*arrays), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, shape)
        wide = np.float64 if is_float(got.dtype) else got.dtype
        np.testing.assert_array_equal(got.astype(wide), np.broadcast_to(expected, shape).astype(wide))


@settings(max_examples=4)
@given(functions(EXACT, 3), inputs())
def test_exact_functions_equal_numpy(device, function, arrays):
    assert_as_numpy(opgen, function, arrays, device)


@settings(max_examples=4)
@given(functions([name for name in EXACT if name not in ("multiply", "square")], 3), inputs())
def test_exact_functions_equal_numpy_in_the_linalg_form(function, arrays):
    """That form leaves the compiler free to fuse a product with a sum."""
    assert_as_numpy(operators_for("linalg"), function, arrays, "cpu")


@pytest.mark.slow_cases("linalg")
@pytest.mark.parametrize("form", ["scheduled", "linalg"])
@settings(max_examples=3)
@given(functions(EXACT + ROUNDED * 3, 2), inputs())
def test_rounded_functions_pass_the_verifier(form, device, function, arrays):
    outcome = check_case(operators_for(form), Case.from_call("transform", (function, *arrays), {}), device)
    if outcome.status == "unsupported" and "hangs on a rounding" in outcome.message:
        reject()
    assert outcome.status == "passed", outcome.message


@settings(max_examples=150)
@given(functions(EXACT + ROUNDED * 2, 1), inputs(views=False))
def test_the_reference_admits_numpy_and_has_its_types(function, arrays):
    (expected,), (view,) = function(*arrays), Case.from_call("transform", (function, *arrays), {}).planned()[0].outputs
    assert view.dtype == expected.dtype
    try:
        (admitted,) = reference.each(function, arrays, dtypes=[view.dtype])
    except opgen.Unimplemented:
        reject()
    verdict = compare(np.broadcast_to(expected, view.shape), admitted)
    assert not verdict.wrong, verdict.where


@settings(max_examples=100)
@given(functions(EXACT + ROUNDED + ["power"], 2), inputs())
def test_an_entry_reads_back_as_the_same_kernel_and_scalars(function, arrays):
    def kernel(case):
        plan, scalars = case.planned()
        (problem,) = plan.problems
        return problem.formula, problem.views, [scalars[it.argument].tobytes() for it in problem.scalars]

    recorded = Case.from_call("transform", (function, *arrays), {})
    live = Case("transform", recorded.arguments | {"function": function})
    assert kernel(Case.from_entry(recorded.entry())) == kernel(live)
