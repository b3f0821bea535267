"""Writes at indices, which only a Graph's text and torch's operators can ask for."""

import ml_dtypes
import numpy as np
import pytest
from random_graphs import assert_within, bounds_of

import opgen
from opgen._jit import resolve_target
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import Written, graph_of, write
from opgen_runtime._launch import make_plan
from opgen_runtime._ops import explanation_of
from opgen_runtime._partition import STRATEGIES, Request, partition
from opgen_runtime._verify import fused_problem
from opgen_runtime._verify.fused_problem import check_problem

RANDOM = np.random.default_rng(0)
PLAIN = "scatter(x0, x1, x2 * 2, {})"


def values(*shape, dtype=np.float32):
    return RANDOM.integers(-50, 50, shape).astype(dtype)


def distinct(shape, axis, extent):
    """Some are out of range, at either end."""
    order = RANDOM.random((*shape[:axis], extent + 4, *shape[axis + 1 :])).argsort(axis) - 2
    at = order.take(range(shape[axis]), axis)
    return np.where(at == extent + 1, 2**40, at)


def put(x, at, new, axis):
    roomy = np.concatenate([x, x.take([0], axis)], axis)
    np.put_along_axis(roomy, np.where((at >= 0) & (at < x.shape[axis]), at, -1), new, axis)
    return roomy.take(range(x.shape[axis]), axis)


def plan_of(text, arrays, aliases=(), strategy="fitted"):
    results, views = graph_of(Written(text), arrays).results, tuple(map(view_of, arrays))
    outs = tuple(views[dict(aliases)[it]] if it in dict(aliases) else None for it in range(len(results)))
    return make_plan(partition, Request(results, aliases, strategy), views, outs)


SHAPES = {
    "tokens": ((2, 3, 40, 32), (1, 1, 9, 1), (2, 3, 9, 32), 2),
    "one token": ((2, 3, 40, 16), (2, 1, 1, 1), (2, 3, 1, 16), 2),
    "odd rows": ((20, 37), (11, 1), (11, 37), 0),
    "short rows": ((300, 3), (200, 1), (1, 3), 0),
    "last axis": ((7, 50), (7, 19), (7, 19), 1),
    "shared columns": ((7, 50), (1, 32), (7, 1), 1),
    "each element": ((9, 64), (5, 64), (5, 64), 0),
    "one place": ((1, 48), (3, 1), (3, 48), 0),
}


@pytest.mark.slow_cases(".", but="cpu.*(tokens|last axis)-float32|vulkan.*tokens-float32")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
@pytest.mark.parametrize("name", SHAPES)
def test_it_writes_what_numpy_does(device, name, dtype):
    shape, indices, written, axis = SHAPES[name]
    x, at, new = values(*shape, dtype=dtype), distinct(indices, axis, shape[axis]), values(*written, dtype=dtype)
    function, wanted = Written(PLAIN.format(axis)), put(x, at, new * 2, axis)
    (bounds,) = bounds_of(function, [x, at, new])
    assert not bounds.unsure.any() and np.array_equal(bounds.value, wanted)
    np.testing.assert_array_equal(opgen.fuse(function)(x, at, new, device=device), wanted)
    opgen.fuse(function)(x, at, new, out=x, device=device)
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("lay", [np.asfortranarray, lambda x: x.repeat(2, 1)[::-1, ::2][::-1], lambda x: x[::-1]])
def test_in_place_in_any_view(device, lay):
    x, at, new = lay(values(20, 32)), distinct((11, 1), 0, 20), values(11, 32)
    wanted = put(x, at, new * 2, 0)
    opgen.fuse(Written(PLAIN.format(0)))(x, at, new, out=x, device=device)
    np.testing.assert_array_equal(x, wanted)


# Of x, indices, values and a second array like x: the aliases, the kernels, and whether all of an array is written.
WRITE = "t = scatter(x0, x1, x2, 0); "
VIEWED = "scatter(x0.reshape(20, 2, 16).T, x1.T[None], x2.reshape(5, 2, 16).T, 2).T.reshape(20, 32)"
PLANS = {
    "alone": (WRITE + "t", ((0, 0),), 1, False),
    "no alias": (WRITE + "t", (), 2, True),
    "another's alias": (WRITE + "t", ((0, 3),), 3, True),
    "new value read": (WRITE + "t, t.T[:, 2:].sum(1)", ((0, 0),), 2, False),
    "old value read": (WRITE + "t, x0.sum(0)", ((0, 0),), 2, False),
    "both read": (WRITE + "t, (t - x0).sum(0)", ((0, 0),), 3, True),
    "written from itself": ("scatter(x0, x1, x0[:5] + x2, 0)", ((0, 0),), 2, False),
    "chain": (WRITE + "scatter(t, x1 + 1, x2 * 3, 0)", ((0, 0),), 2, False),
    "chain that reads": (WRITE + "scatter(t, x1 + 1, t[3:8], 0), t.max(0)", ((0, 0),), 4, False),
    "fork": (WRITE + "scatter(t, x1 + 1, x2, 0), scatter(t, x1 + 2, x2, 0)", ((0, 0),), 3, True),
    "through views": (VIEWED, ((0, 0),), 1, False),
    "keys and values": (WRITE + "t, scatter(x3, x1, -x2, 0)", ((0, 0), (1, 3)), 1, False),
    "swapped": (WRITE + "scatter(x3, x1, -x2, 0), t", ((0, 0), (1, 3)), 3, True),
    "temporary": ("scatter(x0 * x3, x1, x2, 0).sum(1)", (), 3, True),
}


def arguments():
    return [values(20, 32), np.array([[3], [-1], [19], [0], [7]]), values(5, 32), values(20, 32)]


@pytest.mark.no_compile
@pytest.mark.parametrize("name", PLANS)
def test_only_the_written_elements_are_touched_where_that_is_safe(name):
    (text, aliases, kernels, copies), arrays = PLANS[name], arguments()
    plan = plan_of(text, arrays, aliases)
    assert len(plan.problems) == kernels
    assert any(it.bytes_written >= arrays[0].nbytes for it in explanation_of(plan).kernels) == copies
    graph = graph_of(Written(text), arrays)
    assert graph_of(Written(write(graph.results, graph.scalars, ())), arrays).results == graph.results
    assert all(plan_of(text, arrays, aliases, it).scatters for it in STRATEGIES)


@pytest.mark.slow_cases(".", but="cpu.*chain that reads")
@pytest.mark.parametrize("name", PLANS)
def test_readers_get_the_value_that_they_name(device, name):
    (text, aliases, *_), arrays = PLANS[name], arguments()
    function = Written(text)
    wanted = bounds_of(function, [it.copy() for it in arrays])
    arrays = [opgen.asarray(it, device) for it in arrays]
    out = tuple(arrays[dict(aliases)[it]] if it in dict(aliases) else None for it in range(len(wanted)))
    found = opgen.fuse(function)(*arrays, out=out if len(out) > 1 else out[0])
    for got, bounds in zip(found if len(out) > 1 else [found], wanted, strict=True):
        assert not bounds.unsure.any()
        assert_within(got.numpy(), bounds)


@pytest.mark.no_compile
def test_the_evaluator_is_unsure_where_different_values_compete():
    arrays = [np.zeros(4, np.float32), np.array([0, 0, 2, 2, 3]), np.float32([1, 2, 5, 5, np.nan])]
    (bounds,) = bounds_of(Written("scatter(x0, x1, x2, 0)"), arrays)
    assert bounds.unsure.tolist() == [True, False, False, False]


@pytest.mark.slow
def test_a_check_makes_a_bad_index_an_error_and_nothing_is_written_for_it(device):
    checked = opgen.fuse(Written("scatter(x0, check_index(x1, is_index(u64(x1), 20)), x2, 0)"))
    x, at, new, _ = arguments()
    with pytest.raises(opgen.BadIndex):
        checked(x, at, new, device=device)
    np.testing.assert_array_equal(checked(x, abs(at), new, device=device), put(x, abs(at), new, 0))


def exported_attention():
    text = "k = scatter(x0, x1[None, None, :, None], x2 * 2, 2); k, attention(x2, k, k, None, False, 0.01)"
    batch, tokens, length = (opgen.Dim(it, min=1, max=999) for it in ("batch", "tokens", "length"))
    function, arrays = Written(text), (values(2, 3, 40, 16), np.arange(5), values(2, 3, 5, 16))
    open_axes = ({0: batch, 2: length}, {0: tokens}, {0: batch, 2: tokens})
    return function, opgen.export(lambda k, i, q: function(k, i, q), arrays, dynamic_shapes=open_axes)


@pytest.mark.slow
def test_with_open_extents(device):
    function, program = exported_attention()
    for batch, tokens, length in ((1, 1, 1), (3, 7, 50)):
        arrays = [values(batch, 3, length, 16), distinct((tokens,), 0, length), values(batch, 3, tokens, 16)]
        for got, bounds in zip(program(*arrays, device=device), bounds_of(function, arrays), strict=True):
            assert_within(got, bounds)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "cpu:aarch64"])
def test_it_compiles_for(target, tmp_path):
    function, rows = Written(PLAIN.format(0)), opgen.Dim("rows", min=1, max=999)
    arrays = values(20, 32), np.arange(5)[:, None], values(5, 32)
    program = opgen.export(lambda x, i, v: function(x, i, v), arrays, dynamic_shapes=(None, {0: rows}, {0: rows}))
    (variant,) = program.program_on(resolve_target(target)).variants
    assert len(variant.steps) == 2 and opgen.save({"f": program}, tmp_path / "f.opgen", [target]).exists()


@pytest.mark.slow_cases(".", but="tokens")
@pytest.mark.parametrize("name", SHAPES)
def test_verify_judges_a_scattering_kernel(name, monkeypatch):
    shape, indices, written, axis = SHAPES[name]
    arrays = [values(*shape), distinct(indices, axis, shape[axis]), values(*written)]
    (problem,) = plan_of(PLAIN.format(axis), arrays, ((0, 0),)).problems
    assert check_problem(opgen._operators, problem, "cpu").status == "passed"
    staged = fused_problem.staged(problem)
    scalars = [it._replace(value=it.value - (it.dtype == "u64")) for it in staged.problem.scalars]  # A shorter axis.
    spoilt = staged._replace(problem=staged.problem._replace(scalars=tuple(scalars)))
    monkeypatch.setattr(fused_problem, "staged", lambda *arguments: spoilt)
    assert check_problem(opgen._operators, problem, "cpu").status == "failed"


@pytest.mark.slow
def test_a_clipped_index_gathers_the_nearest_element(device):
    x, at = np.float32([3, 5, 7]), np.int32([-(2**31), -1, 0, 2, 3, 2**31 - 1])
    gathered = opgen.fuse(Written("gather(x0, clip_index(x1, 3), 0), gather(x0, clip_index(x1, 4), 0)"))
    same_extent, longer = gathered(x, at, device=device)
    np.testing.assert_array_equal(same_extent, [3, 3, 3, 7, 7, 7])
    np.testing.assert_array_equal(longer, [3, 3, 3, 7, np.nan, np.nan])
