"""A trace gives NumPy's result or refuses. Nothing here needs more than the evaluator."""

import copy

import numpy as np
import pytest
from random_graphs import assert_near_numpy

import opgen
from opgen_runtime._graph import evaluate, trace

V = np.float32([-1, 0, 0.25, 100, 70000])


def assert_as_numpy(function, x=V):
    with np.errstate(all="ignore"):
        wanted, (result, scalars) = function(x.copy()), trace(function, [x])
        assert result.dtype == wanted.dtype
        assert_near_numpy(wanted, *evaluate([result], [x], scalars))


def test_type_names_are_numpys():
    found = opgen.transform(lambda v: v.astype("u8") ** 2, np.array([100, 70000]))
    assert found.dtype == np.uint64 and found.tolist() == [10000, 4900000000]
    for name in ("u8", "i8", "f8", "u1", "f2", "float32", None, int):
        assert_as_numpy(lambda v, name=name: np.zeros_like(v, name) + abs(v).clip(0, 99).astype(name))
    assert_as_numpy(lambda v: np.add(v, 1, dtype="f8").view("u8"))


def test_our_names_serve_where_numpy_has_none():
    assert [trace(lambda v, it=it: v.astype(it), [V])[0].dtype.name for it in ("s8", "bf16")] == ["int8", "bfloat16"]
    with pytest.raises(opgen.Unimplemented, match=r"np\.float16"):
        trace(lambda v: v.astype("f16"), [V])


@pytest.mark.parametrize(
    "alias",
    [
        lambda y: y.view(np.uint32),
        lambda y: y.view(np.int32).view(np.float32)[...],
        lambda y: y.astype(np.float32, copy=False),
        lambda y: np.astype(y, y.dtype, copy=False),
        lambda y: y.astype(np.float64, copy=False),
        lambda y: y.astype(y.dtype),
        lambda y: y.view(),
        lambda y: y[:],
        lambda y: y.real,
        lambda y: y.conj(),
        np.real,
        np.conj,
        np.positive,
        np.copy,
        np.nan_to_num,
        np.round,
        lambda y: y.clip(None, None),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_a_write_reaches_just_what_shares_memory(alias):
    def through_the_alias(v):
        y = v.copy()
        other = alias(y)
        other //= 2
        return y

    def through_the_base(v):
        y = v.copy()
        other = alias(y)
        y *= 2
        return other

    assert_as_numpy(through_the_alias, V[2:])
    assert_as_numpy(through_the_base, V[2:])


def test_clearing_the_sign_through_a_view():
    def function(v):
        y = v.copy()
        bits = y.view(np.uint32)
        bits &= 0x7FFFFFFF
        return y

    assert opgen.transform(function, V).tolist() == abs(V).tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v * 2 if isinstance(v, np.ndarray) else v,
        lambda v: v if np.isscalar(v) or isinstance(v, float | np.generic) else v * 2,
        lambda v: v if hasattr(v, "detach") else v * v.itemsize,
        lambda v: np.round(v, 400),
        lambda v: np.round(v, -400),
        lambda v: np.isclose(v, True),
        lambda v: np.isclose(False, v),
        np.sinc,
        lambda v: np.ldexp(v, 100),
        lambda v: np.ldexp(1.5, v.astype(np.int32)),
        lambda v: np.logaddexp2(v, -np.inf),
        lambda v: np.logaddexp2(v, v),
    ],
)
def test_questions_and_edges(function):
    assert_as_numpy(function)


@pytest.mark.parametrize("name", [it for it in dir(np.ndarray) if not it.startswith("_")])
def test_every_attribute_is_right_or_refused(name):
    def function(v):
        found = getattr(v, name)
        return v + (found() if callable(found) else found)

    try:
        function(V.copy())
    except (TypeError, ValueError):
        return  # It needs arguments, or gives no number.
    try:
        assert_as_numpy(function)
    except opgen.OpgenError as error:
        assert name in str(error) or "shape" in str(error) or "transpose" in str(error) or name in ("flatten", "mT")


def test_mistaken_calls_are_named():
    with pytest.raises(opgen.InvalidArgument, match="before the arrays"):
        opgen.transform(V, np.exp)
    torch = pytest.importorskip("torch")
    for function in (torch.nn.functional.silu, torch.sigmoid):
        with pytest.raises(opgen.InvalidArgument, match=f"PyTorch's {function.__name__}"):
            opgen.transform(function, torch.ones(3))
