"""A fused call is recorded as text, which must trace back to the very same formulas."""

import tomllib

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen_runtime._bundle import entry_text, formula_text
from opgen_runtime._graph import graph_of
from opgen_runtime._ops import Case, Planner, announce
from opgen_runtime._ops.fuse import fuse, value_and_grad, vjp
from opgen_runtime._ops.inlined import inlined_call
from opgen_runtime._tensors import view_of_array

pytestmark = pytest.mark.no_compile

TABLE = np.linspace(0, 1, 12, dtype=np.float32)
LABELS = np.arange(6) % 5


def norm(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * w + 1


def rotary(x, w):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * w[:6] - b * w[6:], b * w[:6] + a * w[6:]], -1)


def quantised(x, w):
    blocks = (x * w).reshape(len(x), -1, 4).astype(np.float32)
    scale = np.maximum(abs(blocks).max(-1, keepdims=True), 1e-10) / 448
    return (blocks / scale).astype(ml_dtypes.float8_e4m3fn).reshape(x.shape), scale[..., 0]


def adam(x, w, rate=1e-3):
    moment = 0.9 * x + (1 - 0.9) * w
    return x - rate * moment / (np.sqrt(0.99 * x * x + w**2) + 1e-8), moment


FUNCTIONS = [
    norm,
    rotary,
    quantised,
    adam,
    lambda x, w: x.astype(x.dtype) * TABLE + np.arange(12) * 2,
    lambda x, w: np.logaddexp.reduce(x, -1) - np.take_along_axis(x, LABELS[:, None], -1)[:, 0],
    lambda x, w: opgen.softmax(np.where(w > 0, x / 8, -np.inf)),
    lambda x, w: opgen.log_softmax(opgen.rms_norm(x, w), 0)[LABELS],
    lambda x, w: (x.var(0, ddof=1), x.std(), np.linalg.norm(x * w, axis=1), x.T.argmax(0)),
    lambda x, w: x[::-1, 1::3].prod(1) + np.clip(x, -1, 2).min(1) + np.clip(x, w, None).max(),
    lambda x, w: np.cumsum(x * w, 1) + opgen.top_k(x, 3).values.sum(),
    lambda x, w: np.stack([x**3, 2**x, 2 / x, x**0.5, x**w, x**1.7, 1 - x, np.maximum(0, x)]),
    lambda x, w: 0.5 * x * (1 + np.tanh(0.79 * (x + 0.044 * x**3))) / (1 + np.exp(-w)),
    lambda x, w: np.where(x > 0, 1, 0) * x + np.full_like(x, 3).sum(0) + np.ones_like(w),
    lambda x, w: (x.sum(where=x > w), (x > 0).any(1), (x > 0).sum(0) // 2, x.mean((0, 1), np.float64)),
    lambda x, w: np.logaddexp(x, w) + np.hypot(x, w) + np.arctan2(x, w) + np.sin(x) % 2 + np.log1p(abs(x)),
]


class Listener(Planner):
    """Plans a call, and lets a recording hear of it."""

    _observed = True
    _inlined = staticmethod(inlined_call)


def check_round_trip(call):
    with opgen.record() as calls:
        results = call(listener := Listener())
    (entry,) = calls
    plan, _ = Case.from_entry(tomllib.loads(entry_text(entry))["kernel"][0]).planned()
    assert [(it.formula, it.shape, it.views) for it in plan.problems] == [
        (it.formula, it.shape, it.views) for it in listener.plan.problems
    ]
    return results


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_text_traces_to_the_same_problems(function, dtype):
    x, w = np.ones((6, 12), dtype), np.ones(12, dtype)
    results = check_round_trip(lambda caller: fuse(caller, function)(x, w))
    dy = tuple(np.ones(it.shape, it.dtype) for it in (results if isinstance(results, tuple) else [results]))
    check_round_trip(lambda caller: vjp(caller, function)(dy, x, w))


def test_values_with_gradients_keywords_and_outputs_are_recorded():
    x, w = np.ones((6, 12), np.float32), np.ones(12, np.float32)
    check_round_trip(lambda caller: value_and_grad(caller, lambda x, w: norm(x, w).mean(), (0, 1))(x, w))
    check_round_trip(lambda caller: fuse(caller, norm)(x.T.copy().T, w=w, eps=0.5))
    check_round_trip(lambda caller: fuse(caller, adam)(x, w, out=(x, None)))
    check_round_trip(lambda caller: fuse(caller, lambda k, x: x[::-1] * k)(2.0, x, out=x))
    check_round_trip(lambda caller: fuse(caller, lambda at: at * 2)(opgen.counting(5)))


def test_a_graph_is_heard_by_its_views():
    views = [view_of_array(np.ones(it, np.float32)) for it in ((6, 12), 12)]
    with opgen.record() as calls:
        announce(opgen._operators, graph_of(norm, views), views, [view_of_array(np.ones((12, 6), "f4").T)], "cpu")
    (entry,) = calls
    assert (entry["op"], entry["shape"], entry["out"]["layout"]) == ("fuse", "6x12", "ba")


def test_a_formula_reads_as_source():
    (problem,) = (
        Case.from_entry({"op": "fuse", "shape": "4x8", "function": "sqrt(x0 * 2).sum(1)"}).planned()[0].problems
    )
    assert formula_text(problem.formula).endswith("sum(sqrt((x0 * k0)))")
