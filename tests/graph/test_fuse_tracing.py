"""What a fused function may do with NumPy. The evaluator stands in for kernels, so nothing here compiles."""

import copy
import functools

import ml_dtypes
import numpy as np
import pytest
from random_graphs import assert_near_numpy, bounds_of

import opgen
from opgen_runtime._graph import Written, graph_of, write

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 6, 8)).astype(np.float32)
ROW = X[0, 0].copy()
AT = RANDOM.integers(-4, 4, (4, 3))


def mutated(change):
    def function(x):
        y = x.copy()
        change(y)
        return y

    return function


def in_halves(x):
    y = np.empty_like(x)
    y[..., 1::2], y[..., ::2] = x[..., :4], -x[..., 4:]
    return y


def view_follows_base(x):
    y = x * 2
    view = y.T[::-1]
    y += 1
    return view


def scalar_is_not_shared(x):
    total = kept = x.sum()
    total += 1
    return total, kept


def written_after_a_reshape(x):
    rows = (x * 2).reshape(-1, 8)
    first = rows[0]
    rows -= rows.max(0)
    rows.T[1] = 5
    return rows, first


def array_changed_after_use(x):
    steps = np.arange(8, dtype=np.float32)
    y = x * steps
    steps[:] = 1
    return y + steps


def total_in_a_real_array(x):
    total, y = np.zeros(8), np.empty(x.shape, x.dtype)
    total += x[0, 0]
    y[:] = np.asarray(x, np.float32)
    return total, y, np.array([x.sum(), x.max()])


def with_gaps(x):
    return np.where(X < -0.5, np.nan, x * np.float32([[[np.nan]], [[1]], [[1]], [[1]]]))


def looked_up(at, table=ROW):
    return table[at] + X[0, 0, at]


FUNCTIONS = [
    total_in_a_real_array,
    lambda x: (looked_up(x.argmax(-1)), np.take(X, x.argmin(0), 1), np.linspace(0, 1, 8)[x.argmax(-1)]),
    lambda x: (x.sum(), x.sum((0, -1), keepdims=True), np.sum(x > 0, 1), x.sum(0, where=x > 0, initial=2)),
    lambda x: (x.mean(1), np.mean(x > 0), x.mean(-1, np.float64), x.mean(0, where=x > -2)),
    lambda x: (x.var(1, ddof=1), np.std(x, (0, 2)), x.astype(np.int16).var()),
    lambda x: (x.prod(1), x.max(), np.amin(x, 0), np.ptp(x, -1), x[:0].max(0, initial=-1), x[:0].sum(0)),
    lambda x: (x.argmax(), x.argmin(1, keepdims=True), (x > 2).any(0), np.all(x, (0, 1)), np.count_nonzero(x > 0, 1)),
    lambda x: (np.add.reduce(x), np.maximum.reduce(x, None), np.logical_or.reduce(x > 1, 2), np.logaddexp.reduce(x, 1)),
    lambda x: tuple(np.linalg.norm(x, order, -1) for order in (None, 0, 1, 3, np.inf, -np.inf)),
    lambda x: (np.linalg.norm(x), *(np.linalg.norm(x, order, (2, 0), True) for order in ("fro", 1, -np.inf))),
    lambda x: (np.cumsum(x), x.cumsum(1), np.add.accumulate(x > 0)),
    lambda x: x / x.shape[-1] + x.ndim + x.size + len(x) + np.size(x, 1),
    lambda x: (x[1], x[-1, ::-2, None], x[..., 5:1:-3], x[1, 2, 3], x[9:], x[None, ..., None]),
    lambda x: (x.reshape(6, -1), x.reshape((8, 24), order="F"), x.ravel(), x.T.flatten()),
    lambda x: (x.transpose(1, 0, 2), x.mT, x.swapaxes(0, -1), np.moveaxis(x, (0, 1), (-1, 0))),
    lambda x: (x[:1].squeeze(), np.expand_dims(x, (0, -1)), np.broadcast_to(x[0], (3, 6, 8)), np.flip(x, (0, 2))),
    lambda x: (*np.split(x, 2, -1), *np.split(x, [1, 5], 1), *np.array_split(x, 3), *x[0]),
    lambda x: (np.concatenate([x, x > 0, X], 1), np.stack([x, -x], -1), np.hstack([x, x]), np.vstack([x[0, 0], ROW])),
    lambda x: (np.repeat(x, 2, 1), np.tile(x[0], (2, 1, 3)), np.roll(x, (1, -2), (0, 2)), np.roll(x, 5)),
    lambda x: (np.pad(x, ((0, 0), (1, 2), (3, 0))), np.diff(x, 2), np.tril(x, -1), np.triu(x), np.outer(x[0], ROW)),
    lambda x: (x[AT], x[:, AT], x[1, :, AT], x[..., [0, -1]], x[AT, AT], x[np.arange(4), :, AT[:, 0]]),
    lambda x: (x[np.arange(4)[:, None], AT], x[:, x[0].argmax(0)], x[x[:, 0, 0].argmax()]),
    lambda x: (np.take(x, AT), x.take(AT, 1), np.take(x, AT * 3, 0, mode="wrap"), np.take(x, AT * 3, 0, mode="clip")),
    lambda x: tuple(np.pad(x, ((0, 1), (2, 0), (3, 5)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
    lambda x: tuple(it(with_gaps(x), -1) for it in (np.nansum, np.nanprod, np.nanmean, np.nanmax, np.nanmin)),
    lambda x: (np.nanvar(with_gaps(x), 0, ddof=1), np.nanstd(with_gaps(x), keepdims=True), np.nanmax(x.argmax(0))),
    lambda x: (np.average(x, 2, abs(ROW)), np.average(x > 0, (2, 0), abs(x[:, 0].T)), np.average(x, weights=x * x)),
    lambda x: (np.vecdot(x, ROW), np.vecdot(x, x[:1], axis=1), np.subtract.outer(x[0], ROW), np.mean([x, X], axis=0)),
    lambda x: (np.dstack([x[0], x[1]]), np.column_stack([x[0, 0], x[0].T]), np.append(x, 1), *np.hsplit(x, 2)),
    lambda x: (np.rot90(x), np.rot90(x, -1, (2, 1)), np.allclose(x, x + 1), np.array_equal(x, X), *np.vsplit(x, 2)),
    lambda x: np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    lambda x: x * np.arange(x.shape[-1]) + ROW + [1] * 8,
    lambda x: (np.zeros_like(x, shape=(2, 3)), np.full_like(x, 2, np.int8), np.ones_like(x)),
    lambda x: (np.sinc(x), np.ldexp(x, (x * 40).astype(np.int32) - 20), np.logaddexp2(x, ROW), np.isclose(x, True)),
    mutated(lambda y: y[1:3, ::2].__iadd__(1)),
    mutated(lambda y: y.T.__setitem__(np.s_[::-3, 2], 7)),
    mutated(lambda y: y.reshape(4, 2, 3, 8).__setitem__(np.s_[:, 1], ROW)),
    mutated(lambda y: y.__setitem__(y[..., 0] > 0, 0)),
    mutated(lambda y: np.exp(y[0], out=y[1])),
    mutated(lambda y: y.view(np.uint32).__iand__(0x7FFFFFFF)),
    mutated(lambda y: y.astype(np.float32, copy=False).__imul__(2)),
    mutated(lambda y: copy.copy(y).fill(0)),
    in_halves,
    view_follows_base,
    scalar_is_not_shared,
    written_after_a_reshape,
    array_changed_after_use,
]
INLINED = [
    lambda x: (opgen.softmax(x), opgen.softmax(x, dim=1), opgen.log_softmax(x, (0, 2))),
    lambda x: (opgen.softmax_backward(x, x * 2), opgen.log_softmax_backward(x, x * 2)),
    lambda x: (opgen.rms_norm(x, ROW), *opgen.rms_norm_backward(x, ROW, -x)),
    lambda x: (opgen.prelu(x, ROW[:6]), *opgen.prelu_backward(x, ROW[:6], x + 1)),
    lambda x: (opgen.soft_margin_loss(x, -x), opgen.soft_margin_loss_backward(x, -x, 2.0)),
    lambda x: (*opgen.max(x, 1), opgen.argmin(x), *opgen.top_k(x, 3), opgen.cumsum(x, 0)),
    lambda x: (opgen.transform(np.add, x, ROW), opgen.transform_reduce(np.abs, x), opgen.fuse(np.exp)(x)),
]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", FUNCTIONS + INLINED, ids=lambda it: f"line{it.__code__.co_firstlineno}")
def test_a_trace_means_what_the_function_does(function):
    wanted, results = [np.asarray(it) for it in as_tuple(function(X))], graph_of(function, [X]).results
    assert [(it.shape, it.dtype) for it in results] == [(it.shape, it.dtype) for it in wanted]
    for numpys, bounds in zip(wanted, bounds_of(function, [X])):
        assert np.mean(bounds.unsure) < 0.1 if numpys.size else True
        assert_near_numpy(numpys, bounds)


@pytest.mark.parametrize(("mask", "unsure"), [(0x7F800000, [False, True, True]), (0x7F800001, [True] * 3)])
def test_the_exponent_of_a_rounded_value_is_sure_away_from_a_power_of_two(mask, unsure):
    x = np.float32([0.3, np.log(2), np.nan])
    (bounds,) = bounds_of(lambda v: np.exp(v).view(np.int32) & mask, [x])
    assert bounds.unsure.tolist() == unsure and bounds.value[0] & ~1 == 0x3F800000


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda it: f"line{it.__code__.co_firstlineno}")
def test_a_graph_written_as_text_reads_back(function):
    graph = graph_of(function, [X])
    inputs = [X, *graph.captured]
    text = write(graph.results, graph.scalars, inputs)
    again = graph_of(Written(text), inputs)
    assert write(again.results, again.scalars, inputs) == text


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int8, np.uint16, bool])
def test_reductions_have_numpys_types(dtype):
    x = np.ones((2, 3), dtype)
    for function in (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.any, np.argmin, np.cumsum, np.linalg.norm):
        assert graph_of(functools.partial(function, axis=1), [x]).results[0].dtype == function(x, axis=1).dtype


@pytest.mark.parametrize(
    "function, error, cause",
    [
        (lambda x: x.sum(3), opgen.InvalidArgument, "axis 3 is out of range"),
        (lambda x: x.sum((0, 0)), opgen.InvalidArgument, "twice"),
        (lambda x: x + x.T, opgen.InvalidArgument, "4x6x8, 8x6x4 do not broadcast"),
        (lambda x: x.reshape(5, -1), opgen.InvalidArgument, "cannot be reshaped"),
        (lambda x: x[4], opgen.InvalidArgument, "no index for an axis of extent 4"),
        (lambda x: x[0, 0, 0, 0], opgen.InvalidArgument, "too many"),
        (lambda x: x[x], opgen.InvalidArgument, "must be integers"),
        (lambda x: x[: x.argmax()], opgen.InvalidArgument, "traced once"),
        (lambda x: x[:0].max(0), opgen.InvalidArgument, "empty"),
        (lambda x: np.split(x, 3), opgen.InvalidArgument, "equal parts"),
        (lambda x: np.concatenate([x, x[0]]), opgen.InvalidArgument, "cannot be joined"),
        (lambda x: x if x.sum() > 0 else -x, opgen.InvalidArgument, "np.where"),
        (lambda x: float(x.sum()), opgen.InvalidArgument, "traced once"),
        (lambda x: x.softmax(-1), opgen.InvalidArgument, "NumPy's arrays"),
        (lambda x: ROW.__iadd__(x[0, 0]), opgen.InvalidArgument, "zeros_like"),
        (mutated(lambda y: y[0].__iadd__(y)), opgen.InvalidArgument, "does not store the shape"),
        (mutated(lambda y: np.broadcast_to(y, y.shape).fill(0)), opgen.InvalidArgument, "read-only"),
        (lambda x: x.reshape(-1).fill(0) or x + 1, opgen.Unimplemented, "share memory"),
        (lambda x: x[x > 0], opgen.InvalidArgument, "np.where"),
        (lambda x: x @ x[..., :1, :], opgen.InvalidArgument, "the summed axes"),
        (lambda x: f"{x.sum():.2f}", opgen.InvalidArgument, "traced once"),
        (np.sort, opgen.Unimplemented, "np.sort"),
        (lambda x: opgen.softmax(x, dropout=0.5), opgen.InvalidArgument, "dropout"),
    ],
)
def test_what_cannot_be_traced_is_named(function, error, cause):
    with pytest.raises(error, match=cause) as raised:
        opgen.fuse(function)(X)
    assert str(raised.value).count("test_fuse_tracing.py, line") == (function is not np.sort)


def test_a_refusal_quotes_the_line_of_a_helper():
    def helper(x):
        return x @ x[..., :1, :]

    with pytest.raises(opgen.InvalidArgument, match=r"line \d+: return x @ x\[..., :1, :\]$"):
        opgen.fuse(lambda x: opgen.fuse(helper)(x) + 1)(X)


def test_a_long_chain_of_views_follows_its_base():
    def function(x):
        y = view = x.copy()
        for _ in range(1501):
            view = view.T
        y += 1
        view *= 2
        return y

    assert_near_numpy(function(X), bounds_of(function, [X])[0])
