"""An index that NumPy refuses is an error in a fused function, and one that it accepts is none."""

import numpy as np
import pytest

import opgen
from opgen_runtime._arrays import view_of
from opgen_runtime._faults import FAULTS
from opgen_runtime._graph import Written, first_fault, graph_of, write
from opgen_runtime._partition import STRATEGIES, Request, partition
from opgen_runtime._problems import MAX_BINDINGS

TABLE = np.arange(160, dtype=np.float32).reshape(5, 32)
SOUND, BAD = np.array([0, -5, 4, 2]), np.array([0, 5, 4, 2])

# With the kernels that each takes: a check costs one only if the results do not take in every index.
FUNCTIONS = {
    "plain": (lambda x, i: x[i].argmax(-1), 1),
    "some columns": (lambda x, i: x[i][:, :7] * 2, 1),
    "reshaped": (lambda x, i: x[i].reshape(2, 2, 4, 8)[..., 1:3, :].T, 1),
    "concatenated": (lambda x, i: np.concatenate([x[i], x]).sum(0), 1),
    "untaken branch": (lambda x, i: np.where(i[:, None] < 5, x[i], 0), 1),
    "last row": (lambda x, i: x[i][-1], 2),
    "merged, then cut": (lambda x, i: x[i].reshape(-1)[:32], 2),
    "dropped part": (lambda x, i: np.concatenate([x[i], x])[4:] * 2, 2),
    "gathered again": (lambda x, i: x[i][i[:1]], 2),
    "unused": (lambda x, i: (x[i], x[i - 0], x * 2)[2], 2),
    "empty": (lambda x, i: x[i][:0], 1),
    "empty rows": (lambda x, i: np.take(x[:, :0], i, 0), 1),
}
DEFAULT = ("plain", "last row", "empty")


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.slow] * (it not in DEFAULT)) for it in FUNCTIONS])
def test_numpys_errors_are_ours(name):
    function = FUNCTIONS[name][0]
    with pytest.raises(IndexError):
        function(TABLE, BAD)
    with pytest.raises(opgen.BadIndex):
        opgen.fuse(function)(TABLE, BAD)
    np.testing.assert_array_equal(opgen.fuse(function)(TABLE, SOUND), function(TABLE, SOUND))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_plan_and_the_text_keep_the_check(name):
    function, kernels = FUNCTIONS[name]
    graph, views = graph_of(function, [TABLE, BAD]), (view_of(TABLE), view_of(BAD))
    assert first_fault(graph.results, [TABLE, BAD], graph.scalars) is FAULTS["check_index"]
    assert first_fault(graph.results, [TABLE, SOUND], graph.scalars) is None
    assert graph_of(Written(write(graph.results, graph.scalars, ())), [TABLE, BAD]).results == graph.results
    plans = [partition(Request(graph.results, strategy=it), views, (None,)) for it in STRATEGIES]
    assert len(plans[0].problems) == kernels and all(it.checks for it in plans)


@pytest.mark.parametrize("index", [5, -6, 2**32, 2**40, -(2**63), 2**63 - 1])
def test_however_far_out(device, index):
    lookup = opgen.fuse(FUNCTIONS["plain"][0])
    with pytest.raises(IndexError) as error:
        lookup(TABLE, np.array([0, 1, 2, index]), device=device)
    assert isinstance(error.value, opgen.OpgenError)
    assert lookup(TABLE, SOUND, device=device).tolist() == [31] * 4


def test_an_empty_table_has_no_index():
    with pytest.raises(opgen.BadIndex):
        opgen.fuse(lambda x, i: x[i])(TABLE[:0], SOUND)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i[:0]],
        lambda x, i: x[i[1:2], i[:0]],
        lambda x, i: np.take_along_axis(x[:, :0], i[:, None], 0),
        lambda x, i: np.take(x, i, 0, mode="clip"),
        lambda x, i: np.take(x, i, 0, mode="wrap"),
        lambda x, i: x[i[2:]],
    ],
)
def test_what_numpy_lets_pass(function):
    function(TABLE, BAD)
    graph = graph_of(function, [TABLE, BAD])
    assert first_fault(graph.results, [TABLE, BAD], graph.scalars) is None


def test_a_fixed_index_is_an_index_error_too():
    with pytest.raises(opgen.BadIndex):
        opgen.fuse(lambda x: x[5])(TABLE)


def test_a_gradient_checks_the_indices_that_it_scatters_by():
    gradient, dy = opgen.vjp(lambda x, i: x[i], 0), TABLE[:4]
    assert len(gradient.explain(dy, TABLE, BAD).kernels) == 1
    with pytest.raises(opgen.BadIndex):
        gradient(dy, TABLE, BAD)


def test_a_gradient_checks_the_indices_that_it_does_not_need():
    gradient = opgen.vjp(lambda x, w, i: x[i + x.argmax() * 0] + w, (1,))
    for at, fault in ((BAD, FAULTS["check_index"]), (SOUND, None)):
        graph = graph_of(gradient._plain, inputs := [TABLE[:4], TABLE, TABLE[0], at])
        assert first_fault(graph.results, inputs, graph.scalars) is fault


def test_the_status_fits_beside_many_arrays():
    results = graph_of(lambda i, *tables: [it[i] for it in tables], arrays := [SOUND, *[TABLE] * 30]).results
    for problem in partition(Request(results), tuple(map(view_of, arrays)), (None,) * 30).problems:
        assert problem.formula.checks and len(problem.bindings) <= MAX_BINDINGS
