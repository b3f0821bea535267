"""A kept trace never outlives what it was made from."""

import functools
import math
import types

import numpy as np
import pytest

import opgen
from opgen_runtime import functions
from opgen_runtime._graph import memo, tracing

X = np.float32([1, 2, 3])
SCALE = 2


@pytest.fixture
def traces(monkeypatch):
    """The functions that are traced from here on."""
    seen, trace_terms = [], tracing.trace_terms
    monkeypatch.setattr(memo, "_traces", {})
    monkeypatch.setattr(tracing, "trace_terms", lambda *given: seen.append(given[0]) or trace_terms(*given))
    return seen


def defined(source, **names):
    space = {"np": np, "math": math, **names}
    exec(source, space)
    return space["f"], space


def assert_as_numpy(function, *inputs):
    for _ in range(2):
        found, wanted = opgen.transform(function, *inputs), function(*inputs)
        assert found.dtype == wanted.dtype and found.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    "function",
    [
        functions.silu_mul,
        np.add,
        lambda a, b: np.where(a > SCALE, abs(b), a / math.sqrt(2)).astype(a.dtype),
        lambda a, b, terms=(1.5, 2): a * terms[0] + b * terms[1],
    ],
)
def test_a_function_of_constants_is_traced_once(function, traces):
    for _ in range(3):
        np.testing.assert_allclose(opgen.transform(function, X, X), function(X, X), rtol=1e-6)
    assert len(traces) == 1


def test_a_lambda_written_in_a_loop_is_traced_once(traces):
    assert [opgen.transform(lambda x: x * 2, X)[0] for _ in range(3)] == [2, 2, 2]
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("f = lambda x: x * k", "k = 3"),
        ("f = lambda x: x * k", "k = 2.0"),
        ("k = 0.0; f = lambda x: x * k", "k = -0.0"),
        ("k = [2]; f = lambda x: x * k[0]", "k[0] = 3"),
        ("k = ([2],); f = lambda x: x * k[0][0]", "k[0][0] = 3"),
        ("k = np.array(2); f = lambda x: x * k", "k[()] = 3"),
        ("box.e = 2; f = lambda x: x * box.e", "box.e = 3"),
        ("g = lambda x: x * k; f = lambda x: g(x)", "k = 3"),
        ("f = lambda x: (lambda: x * k)()", "k = 3"),
        ("f = lambda x: sum(x * k for _ in range(2))", "k = 3"),
        ("f = lambda x: x * globals()['k']", "k = 3"),
        ("f = lambda x: x * eval('k')", "k = 3"),
        ("f = lambda x: abs(x)", "abs = np.negative"),
        ("g = np.negative; f = lambda x: g(x)", "g = np.square"),
        ("f = lambda x, k=2: x * k", "f.__defaults__ = (3,)"),
        ("f = lambda x, k=[2]: x * k[0]", "f.__defaults__[0][0] = 3"),
        ("f = lambda x, *, k=2: x * k", "f.__kwdefaults__['k'] = 3"),
        ("f = lambda x: x * 2", "f.__code__ = (lambda x: x * 3).__code__"),
        ("f = (lambda k: lambda x: x * k)(2)", "f.__closure__[0].cell_contents = 3"),
        ("f = (lambda k: lambda x: x * k[0])([2])", "f.__closure__[0].cell_contents[0] = 3"),
        ("make = lambda k: lambda x: x * k; f = make(2)", "f = make(3)"),
        ("f = partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
        ("f = lambda x: x * len(np.geterr()['under'])", "np.seterr(under='warn')"),
        ("def f(x):\n from numpy import geterr\n return x * len(geterr()['under'])", "np.seterr(under='warn')"),
    ],
)
def test_a_change_is_seen(source, change):
    _, space = defined(source, k=2, box=types.SimpleNamespace(), partial=functools.partial)
    whole = np.int32([1, 2, 3])
    with np.errstate(under="ignore"):
        assert_as_numpy(space["f"], whole)
        before = space["f"](whole)
        exec(change, space)
        assert space["f"](whole).tobytes() != before.tobytes()
        assert_as_numpy(space["f"], whole)


@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n global k\n k = k + 1\n return x * k",
        "def make(k):\n def f(x):\n  nonlocal k\n  k = k + 1\n  return x * k\n return f\nf = make(k)",
        "f = lambda x: x * np.random.random()",
    ],
)
def test_a_function_with_effects_runs_at_every_call(source):
    function, _ = defined(source, k=0)
    assert len({opgen.transform(function, X)[0] for _ in range(3)}) == 3


def test_equal_numbers_of_other_types_or_signs_are_told_apart():
    for number in (1, 1.0, True, 0.0, -0.0, 0):
        assert_as_numpy(lambda x, k: x * k, np.int8([1, 2]), number)


def test_counting_inputs_keep_their_own_starts():
    for start in (0, 5, 0):
        assert opgen.transform(functions.add_5, opgen.counting(2, start)).tolist() == [start + 5, start + 6]
    assert opgen.transform(functions.add_5, np.uint64([7, 9])).tolist() == [12, 14]


def test_an_empty_cell_that_is_not_read():
    def function(x):
        return x * 2 if x.dtype == np.float32 else later

    assert_as_numpy(function, X)
    later = None


def test_few_traces_are_kept(traces):
    for number in range(2 * memo._MAX_TRACES):
        assert opgen.transform(lambda x, k: x + k, X, number)[0] == number + 1
    assert len(memo._traces) <= memo._MAX_TRACES
