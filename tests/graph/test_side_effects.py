"""A traced function runs once, its effects reach the real things, and a write that cannot is refused."""

import gc
import pickle
import threading
import types
import weakref

import numpy as np
import pytest
from random_graphs import assert_traced_as_numpy

import opgen
from opgen_runtime._graph import graph_of, trace
from opgen_runtime._revisions import UNNAMED, planning_as

X, AT = np.float32([1, 2, 3]), np.array([2, 0, -1])
SOURCE = """
import numpy as np, opgen
from numpy import zeros
TABLE, count, log = np.float32([10, 20, 30]), 0, []

class State:
    step = 0

    def bump(self):
        global count
        count *= 10

    def method(self, at):
        return TABLE[at]

    __call__ = method

def looked_up(at):
    looked_up.calls += 1
    return TABLE[at]

def filled(x, make=np.zeros):
    y = np.empty((2, 3))
    y[0], y[1] = 1, x
    return y

looked_up.calls, state, method, fused = 0, State(), State().method, opgen.fuse(looked_up)

def f(x, at, own=state):
    global count, last
    own.step += 1
    count += 1
    own.bump()
    count += 1
    log.append(1)
    last = count
    return RESULT
"""


def defined(source):
    space = {"__name__": __name__}
    exec(source, space)
    return space


@pytest.mark.parametrize(
    "result",
    [
        "TABLE[at]",
        "looked_up(at)",
        "fused(at)",
        "method(at)",
        "sum(map(looked_up, [at, at]))",
        "(TABLE * 2).T[at] + TABLE.take(at) + np.take(TABLE, at) + np.arange(3)[at]",
        "np.asarray(x) + np.array([x[0], 1, 2]) + np.mean([x, TABLE], 0)",
        "filled(x)",
        "sum(map(filled, [x]))",
        "np.concatenate([x, x], out=zeros(6))",
        "np.add(x, 1, out=zeros(3))",
        "opgen.vjp(lambda v: v * TABLE[at], 0)(x, x)",
    ],
)
def test_a_function_runs_once_and_its_writes_are_real(result):
    space = defined(SOURCE.replace("RESULT", result))
    graph_of(space["f"], [X, AT])
    assert (space["state"].step, space["count"], space["last"], space["log"]) == (1, 11, 11, [1])
    assert space["looked_up"].calls == {"looked_up(at)": 1, "fused(at)": 1}.get(result, 2 * ("map(looked" in result))
    gc.collect()
    assert space["count"] == 11
    if "fused" not in result and "vjp" not in result:
        assert_traced_as_numpy(space["f"], X, AT)


@pytest.mark.parametrize("name", ["method", "state"])
def test_methods_and_callable_objects_can_index_tables(name):
    assert_traced_as_numpy(defined(SOURCE)[name], AT)


def test_cells_are_the_real_ones():
    table, count, scale = X * 10, 0, X.copy()

    def grow():
        nonlocal scale
        scale = scale * 2

    def function(at):
        nonlocal count
        count += 1
        grow()
        return table[at] * scale[at]

    graph = graph_of(function, [AT])
    assert count == 1 and type(scale) is np.ndarray and scale.tolist() == graph.captured[1].tolist() == [2, 4, 6]


def test_a_cell_that_changes_unseen_is_refused():
    scale = X

    def grow():
        nonlocal scale
        scale = scale * 2

    hidden = [grow]
    with pytest.raises(opgen.InvalidArgument, match="giving scale a new value"):
        graph_of(lambda x: hidden[0]() or x * scale, [X])


def test_globals_get_plain_arrays_even_after_an_error():
    space = defined(
        "import numpy as np\nA, B = np.ones(3), 1\n"
        "def f(at):\n global A, B, C\n A += 1\n C = np.arange(3.0)\n del B\n return (A[at] + C[at]).sum(5)"
    )
    before = space["A"]
    with pytest.raises(opgen.InvalidArgument, match="axis 5"):
        graph_of(space["f"], [AT])
    assert space["A"] is before and before.tolist() == [2, 2, 2] and type(space["C"]) is np.ndarray and "B" not in space


def test_a_copy_keeps_no_global_alive():
    space = defined("import numpy as np\nbig = np.ones(3)\ndef f(x):\n global seen\n seen = 1\n return x")
    reference = weakref.ref(space["big"])
    graph_of(space["f"], [X])
    del space["big"]
    assert reference() is None


def test_other_threads_see_no_substitutes():
    space = defined("import numpy as np\nT = np.ones(3)\ndef f(at, look):\n look()\n return T[at]")
    seen = []

    def look():
        thread = threading.Thread(target=lambda: seen.extend([type(space["T"]), space["np"]]))
        thread.start()
        thread.join()

    opgen.fuse(space["f"]).explain(AT, look)
    assert seen[0] is np.ndarray and seen[1] is np


def relu(x):
    return np.maximum(x, 0)


def scaled(x):
    return x * X


CHOICE = types.SimpleNamespace(helper=relu, table_user=scaled, reduction=np.max, library=np)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: relu(x) * (CHOICE.helper is relu),
        lambda x: scaled(x) * (CHOICE.table_user is scaled),
        lambda x: scaled(x) * (CHOICE.table_user == scaled) * {scaled: 2}[CHOICE.table_user],
        lambda x: np.max(x) * (CHOICE.reduction is np.max) * (CHOICE.reduction in (np.min, np.max)),
        lambda x: x * (CHOICE.library is np),
        lambda x: x * (CHOICE.library == np) * (np.__name__ == "numpy") * np.random.default_rng(0).permutation(X),
        lambda x: x * float(np.ones(3).sum()) * np.linalg.inv(np.eye(3) * 2)[0] * X.tolist()[1] * len(X),
        lambda x: x * np.nonzero(X)[0] * np.sort(np.array(object=[3, 1, 2])) * np.zeros(3, order="F").size,
    ],
)
def test_substitutes_pass_for_the_real_things(function):
    assert_traced_as_numpy(function, X)


def test_an_array_that_the_function_kept_stays_an_array():
    kept = []
    graph_of(lambda x: kept.append(np.ones(3) * X) or x, [X])
    assert type(kept[0] + 1) is type(pickle.loads(pickle.dumps(kept[0]))) is np.ndarray
    assert_traced_as_numpy(lambda x: x * kept[0], X)


def through_views(x):
    y = np.ones((2, 3)) * 2
    rows, column = list(y), y.T[1]
    y[0, 0] = 7
    rows[1] += x
    column *= x[:2]
    return y, rows[0], np.concatenate([y, x[None]]), -y.sum(0)


def filled_and_masked(x):
    y, z = np.arange(3.0), np.full(3, 5, np.int8)
    y[x > 1] = 9
    z.fill(x[0])
    total = np.zeros(())
    alias = total
    total += x.sum()
    return y, z, alias, np.full((2,), x[1])


@pytest.mark.parametrize("function", [through_views, filled_and_masked])
def test_an_array_that_the_function_made_takes_traced_values(function):
    assert_traced_as_numpy(function, X)


def test_its_old_elements_cannot_be_read_afterwards():
    def function(x):
        y = np.zeros(3)
        y += x
        return x * CHOICE.library.asarray(y)

    with pytest.raises(opgen.OpgenError):
        graph_of(function, [X])


def test_an_older_bundle_still_gets_the_graph_that_it_was_built_for():
    def function(at):
        return X[at] * np.ones(3)

    with planning_as(UNNAMED):
        assert len(graph_of(function, [AT]).captured) == 1
        assert len(graph_of(lambda x: x * np.ones(3), [X]).captured) == 1


def function_of(body):
    return defined("import numpy as np, opgen\ndef f(w, g):\n " + body.replace("; ", "\n "))["f"]


@pytest.mark.parametrize(
    "body",
    [
        "w -= 0.1 * g; return g * 2",
        "w -= 0.1 * g",
        "w[...] = g; return g.sum()",
        "new = w - g; w[:] = new; return new * w.shape[0]",
        "w[0] = 0; return w[1:]",
        "w += 1; y = w * 2; w += 1; return y",
        "w -= g; unused = w.sum(); return g",
        "np.subtract(w, g, out=w); return g",
        "w.T[::-1] *= 2; return g",
        "w.ravel()[:] = 0; return g",
        "w[w < 0] = 0; return g",
        "return opgen.fuse(lambda a, b: (a.fill(0), b)[1])(w, g) + w",
    ],
)
def test_a_write_that_no_result_shows_is_refused(body):
    function = function_of(body)
    with pytest.raises(opgen.InvalidArgument, match="out="):
        opgen.fuse(function)(X, X + 1)
    with pytest.raises(opgen.InvalidArgument, match="out="):
        opgen.vjp(function)(X, X, X + 1)


def test_it_is_refused_in_transform_and_at_rank_0_too():
    function = function_of("w -= 0.1 * g; return g")
    with pytest.raises(opgen.InvalidArgument, match="out="):
        trace(function, [X, X])
    with pytest.raises(opgen.InvalidArgument, match="out="):
        opgen.fuse(function)(np.array(1.0), np.array(2.0))


@pytest.mark.parametrize(
    "body",
    [
        "w -= 0.1 * g; return w",
        "w -= w.max(); np.exp(w, out=w); return w / w.sum()",
        "w[0] = g[1]; return w[:2]",
        "view = w[::-1]; w[:] = g; return view",
        "w[:] = w[::-1]; return w + g",
        "w[...] = w; return g",
        "flat = w.ravel(); flat += g; return flat",
    ],
)
def test_an_argument_serves_as_scratch_memory(body):
    assert_traced_as_numpy(function_of(body), X, X + 1)


def test_a_gradient_need_not_depend_on_the_write():
    assert len(graph_of(opgen.vjp(function_of("w += 1; return w + g")), [X, X, X]).results) == 2


@pytest.mark.parametrize("held", [np.asarray, opgen.asarray])
def test_an_inlined_function_reads_captured_weights_as_they_are(held):
    weights, x = held(np.ones((64, 64), np.float16)), np.ones(64, np.float32)
    project = opgen.fuse(lambda w, x: (w.astype(np.float32) * x).sum(-1))
    (inner,), (outer,) = (
        project.explain(weights, x).kernels,
        opgen.fuse(lambda x: project(weights, x)).explain(x).kernels,
    )
    assert outer.bytes_read == inner.bytes_read


def test_an_inlined_function_leaves_its_arguments_alone():
    inner = opgen.fuse(function_of("w += g; return w"))
    assert graph_of(lambda x: (inner(x, x * 2), x), [X]).results[1].op == "input"


@pytest.mark.parametrize("call", [opgen.transform, lambda function, *arrays: opgen.fuse(function)(*arrays)])
def test_a_write_that_would_show_in_another_argument_is_refused(call):
    for other in (X, X[::-1]):
        with pytest.raises(opgen.InvalidArgument, match="shares memory"):
            call(function_of("w += 1; return w * g"), X, other)
    assert call(function_of("w += g; return w"), X, X).tolist() == [2, 4, 6]
