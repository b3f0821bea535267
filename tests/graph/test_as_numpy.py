"""Writes, Python numbers of every range, and every type: a trace gives NumPy's result or refuses."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from random_graphs import assert_central_differences, assert_traced_as_numpy, assert_within, bounds_of
from wild_graphs import WildFunction

import opgen
from opgen_runtime._graph import graph_of

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.array([[1.5, -2], [3, 4.25]])
BYTES = np.uint8([0, 44, 200])


def batches(quick, slow, size):
    marks = [[]] * quick + [pytest.mark.slow] * slow
    return [pytest.param(range(n * size, (n + 1) * size), marks=it, id=str(n)) for n, it in enumerate(marks)]


def traceable(seeds, smooth=False):
    """A few are refused, and a few fail in NumPy once a later write has changed a value."""
    functions = []
    for seed in seeds:
        function = WildFunction(seed, smooth)
        with contextlib.suppress(opgen.OpgenError):
            try:
                function(*function.inputs)
            except (ValueError, OverflowError):
                continue
            graph_of(function, function.inputs)
            functions.append(function)
    assert len(functions) > 0.7 * len(seeds)
    return functions


@pytest.mark.parametrize("seeds", batches(2, 14, 500))
def test_a_wild_graph_means_what_the_function_does(seeds):
    for function in traceable(seeds):
        assert_traced_as_numpy(function, *function.inputs)


@pytest.mark.parametrize("seeds", batches(1, 7, 200))
def test_gradients_pass_through_writes(seeds):
    numbers = np.random.default_rng(0)
    for function in traceable(seeds, smooth=True):
        dy = [numbers.standard_normal(np.shape(it)) for it in function(*function.inputs)]
        count, gradient = len(dy), opgen.vjp(function)
        found = bounds_of(lambda *it, n=count, g=gradient: g(it[:n], *it[n:]), [*map(np.asarray, dy), *function.inputs])
        assert_central_differences(function, function.inputs, dy, [np.asarray(it.value) for it in found], numbers)


@pytest.mark.parametrize("seeds", batches(0, 4, 10))
def test_a_wild_graphs_kernels_agree_with_the_evaluator(seeds):
    for function in traceable(seeds):
        for found, bounds in zip(opgen.fuse(function)(*function.inputs), bounds_of(function, function.inputs)):
            assert_within(found, bounds)


def test_a_number_written_into_f64():
    def function(x):
        y = np.zeros_like(x)
        y[0] = 1
        y[1] = x[1]
        return y

    def cleared(x):
        y = x.copy()
        y[:, 0] = 0
        return y

    found = opgen.fuse(function)(X[0])
    assert found.dtype == np.float64 and found.tolist() == [1, -2]
    assert opgen.vjp(function, 0)(X[1], X[0]).tolist() == [0, 4.25]
    assert_traced_as_numpy(cleared, X)


@pytest.mark.no_compile
@pytest.mark.parametrize("dtype", [np.int8, bool, ml_dtypes.bfloat16])
def test_conj_shares_memory_as_in_numpy_with_a_copy_of_a_type_too(dtype):
    """Unpickling makes such a copy."""

    def function(x):
        y = x.copy()
        y.conj()[0] = 0
        return y.view(f"u{y.itemsize}")

    assert_traced_as_numpy(function, np.ones(53, np.dtype(dtype, copy=True)))


def test_a_comparison_with_a_number_out_of_range_has_every_element():
    assert opgen.fuse(lambda a: (a < 256).sum())(BYTES) == 3
    for number in (256, -1, 2**64, -(2**70)):
        assert_traced_as_numpy(lambda a, n=number: (a < n, n <= a[None], np.cumsum(a != n), (a == n).mean()), BYTES)


def through_an_alias(x):
    y = alias = np.zeros_like(x, shape=())
    total = kept = x.sum()
    view = total[...]
    alias += total
    total += 1
    view *= 2
    return y, kept, view


@pytest.mark.parametrize(
    "function",
    [
        through_an_alias,
        lambda x: x * np.isscalar(x.sum()) + 2 * np.isscalar(x[0, 0]) + 4 * np.isscalar(x[0, 0, ...]),
        lambda x: x * isinstance(x.sum(), float) + 2 * isinstance(x.sum(), np.ndarray),
        lambda x: x * isinstance(x.argmax(), np.integer) + 2 * np.isscalar(np.where(x[0, 0], 1, 2)),
        lambda x: np.concatenate([x.astype(np.float32), 2.5], None),
        lambda x: (np.round(narrow := x.astype(ml_dtypes.bfloat16), 1), np.vecdot(narrow, narrow)),
    ],
)
def test_scalars_and_rare_types(function):
    assert_traced_as_numpy(function, X)


def test_operators_take_a_traced_scalar_for_no_number():
    graph = graph_of(lambda x: (opgen.rms_norm(x, x[0], eps=x.var()), opgen.layer_norm(x, eps=x.var())), [X])
    assert [it.shape for it in graph.results] == [X.shape] * 2


class Labelled(np.ndarray):
    def __array_finalize__(self, source):
        self.label = getattr(source, "label", None)


class Saturating(np.ndarray):
    def __add__(self, other):
        return np.minimum(super().__add__(other), 1)


@pytest.mark.parametrize(
    "array", [X.view(np.matrix), np.ma.masked_less(X, 0), np.ma.masked, X.view(Saturating)], ids=lambda it: type(it)
)
def test_a_subclass_that_computes_otherwise_is_refused(array):
    calls = [
        lambda: opgen.fuse(lambda a: a * a + 1)(array),
        lambda: opgen.fuse(lambda a: a["k"] * 2)({"k": array}),
        lambda: opgen.vjp(lambda a: a * a)(X, array),
        lambda: opgen.transform(lambda a: a * a + 1, array),
        lambda: opgen.fuse(lambda x: x * array + 1)(X),
        lambda: opgen.fuse(lambda x: np.where(x > 0, array, x))(X),
    ]
    for call in calls:
        with pytest.raises(opgen.InvalidArgument, match="computes differently"):
            call()


def test_other_subclasses_are_arrays(tmp_path):
    stored = np.memmap(tmp_path / "x", X.dtype, "w+", shape=X.shape)
    for array in (stored, X.view(Labelled)):
        assert opgen.fuse(lambda a, array=array: a * array).explain(array).bytes_needed == 3 * X.nbytes


@pytest.mark.parametrize(
    "function, name",
    [
        (lambda x, special: special.gammaln(x), "gammaln is not"),
        (lambda x, special: special.xlogy.reduce(x), "xlogy.reduce is not"),
        (lambda x, special: special.xlogy.accumulate(x), "xlogy.accumulate in"),
        (lambda x, special: special.erf(x, casting="no"), "erf with"),
        (lambda x, special: np.linalg.inv(x), "np.linalg.inv is not"),
        (lambda x, special: np.fft.fft(x), "np.fft.fft is not"),
        (lambda x, special: np.spacing(x), "np.spacing is not"),
    ],
)
def test_a_refusal_names_a_function_that_exists(function, name):
    special = pytest.importorskip("scipy.special")
    with pytest.raises(opgen.Unimplemented) as raised:
        graph_of(lambda x: function(x, special), [X])
    assert str(raised.value).removeprefix("scipy.special.").startswith(name)


@pytest.mark.parametrize(
    "function, operation",
    [
        (lambda x: x * 2 > x, "greater"),
        (lambda x: x > x * 2, "greater"),
        (lambda x: x > x.T, "less"),
        (lambda x: x * 2 > x.T, "less"),
        (lambda x: x < x.T, "greater"),
        (lambda x: x * 2 > np.where(x.any(), 1.0, 2), "greater"),
        (lambda x: x > x.sum().reshape(()), "less"),
        (lambda x: x > np.nanmax(x, 0), "greater"),
    ],
)
def test_comparisons_keep_the_order_that_stored_bundles_have(function, operation):
    assert graph_of(function, [X]).results[0].op == operation
