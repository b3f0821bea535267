"""What a function may do with an open extent."""

import functools
import math
from math import sqrt

import numpy as np
import pytest

import opgen
from opgen import Dim

TABLE = np.arange(40, dtype=np.float32) / 7


def data(*shape, dtype=np.float32):
    return (3 * np.random.default_rng(sum(shape)).standard_normal(shape)).astype(dtype)


def exported(function, example=(6, 6), **limits):
    dims = {0: Dim("m", min=1, max=100), 1: Dim("n", **{"min": 1, "max": 40} | limits)}
    return opgen.export(function, (data(*example),), dynamic_shapes=(dims,), variants={"cpu": 0})


def assert_as_numpy(function, program, *shapes):
    for shape in shapes:
        found, wanted = program(data(*shape)), function(data(*shape))
        for got, own in zip(*(it if isinstance(it, tuple) else (it,) for it in (found, wanted)), strict=True):
            assert (got.shape, got.dtype) == (own.shape, own.dtype)
            np.testing.assert_allclose(got, own, rtol=2e-5, atol=2e-5)


def as_numbers(x):
    m, n = x.shape
    return (
        x / n + m,
        x * n**-0.5 + x / math.sqrt(n) + sqrt(m) * math.log(n, 2),
        x / np.sqrt(n),
        x / np.float32(n) + x.astype(np.float32) * float(m) + int(n * 0.7),
        x / len(x) / x.size + n % 3 + math.ceil(n / 4) + min(n, 5),
        x / np.prod(x.shape),
        (x > 0) * n + round(n / 2) + round(m * -0.3),
    )


def as_shapes(x):
    m, n = x.shape
    return (
        x * np.arange(n) + np.arange(1, 2 * m, 2, dtype=np.float32)[:, None],
        x + TABLE[:n] + np.linspace(0, 1, n, dtype=np.float32),
        np.where(np.tri(m, n, dtype=bool), x, np.full((m, n), n, np.float32)) + np.eye(m, n, 1, np.float32),
        x + np.indices(x.shape).sum(0) + np.subtract(*np.meshgrid(TABLE[:n], np.arange(m))),
        x[np.arange(m), np.zeros(m, int)] + np.tile(TABLE[:2], (m, 1))[:, 1],
    )


def as_slices(x):
    n = x.shape[1]
    y = np.zeros(x.shape, np.float32)
    y[:, ::2] = x[:, n // 2 :]
    return np.concatenate([-x[:, n // 2 :], x[:, : n // 2]], 1) + y, x[-3:, :-1].reshape(-1)


def branches(x):
    m, n = x.shape
    if n % 2 == 0:
        return x[:, : n // 2] * x[:, n // 2 :]
    return x + 1 if m == n else x * 2 if n > 8 else x * 3


@pytest.mark.parametrize("function", [as_numbers, as_shapes, as_slices, branches])
def test_a_function_uses_its_extents(function):
    assert_as_numpy(function, exported(function), (6, 6), (1, 1), (5, 5), (3, 9), (2, 2), (100, 40), (1, 7), (7, 1))


@pytest.mark.parametrize("example", [(1, 1), (4, 4), (1, 5)])
def test_extents_that_are_equal_or_1_in_the_example_bind_nothing(example):
    def centred(x):
        return x - x.mean(0) + x.T.sum(0)[:, None]

    program = exported(centred, example)
    assert len(program.regions.found) == 1
    assert_as_numpy(centred, program, (3, 7), (1, 1))


def test_a_gradient_uses_extents_too():
    def loss(x):
        return (np.tanh(x[:, : x.shape[1] // 2]).sum() + x.var(1, ddof=1).sum()) / len(x)

    program = exported(opgen.value_and_grad(loss), min=2)
    for shape in (1, 2), (9, 13):
        for found, wanted in zip(program(data(*shape)), opgen.value_and_grad(loss)(data(*shape))):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@functools.cache
def cached_scale(n):
    return 1 / n


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[:, it] for it in range(x.shape[1])),
        lambda x: x * {6: 2}.get(x.shape[1], 1),
        lambda x: x * (x.shape[1] in {5, 6, 7}),
        lambda x: x * cached_scale(x.shape[1]),
        lambda x: x * math.factorial(x.shape[1]),
        lambda x: x + np.hanning(x.shape[1]),
        lambda x: np.stack(list(x.T)),
    ],
)
def test_what_needs_a_plain_number_is_refused_with_its_line(function):
    with pytest.raises(
        opgen.Unimplemented, match=rf"(?s)the extent n is open.*line {function.__code__.co_firstlineno}"
    ):
        exported(function)


def test_a_short_range_gets_a_plan_for_each_plain_number():
    def unrolled(x):
        return sum(x[:, it] * it for it in range(x.shape[1]))

    assert_as_numpy(unrolled, exported(unrolled, min=5, max=6), (3, 5), (2, 6))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x[:, 2], "fails at m=1, n=1"),
        (lambda x: x + x.T, "fails at m=., n=.*do not broadcast"),
        (lambda x: x.reshape(-1, 2), "fails at m=1, n=1.*cannot be reshaped"),
        (lambda x: x[:, ::2] + x[:, 1::2], "fails at m=1, n=5.*2 \\* Dim"),
        (lambda x: x + np.ones(6), "fails at m=1, n=2"),
        (lambda x: x.squeeze(), "results differ in number, type or rank"),
        (lambda x: x * (1 / (x.shape[1] - 30)), "fails at m=1, n=30.*ZeroDivisionError"),
    ],
)
def test_export_fails_if_the_function_does_anywhere_in_range(function, message):
    with pytest.raises(opgen.InvalidArgument, match=f"(?s){message}.*line {function.__code__.co_firstlineno}"):
        exported(function)


def test_too_many_branches_are_refused():
    def halving(x):
        n = x.shape[1]
        while n > 1:
            x, n = x * 2, n - 1
        return x

    with pytest.raises(opgen.Unimplemented, match=f"(?s)more than.*line {halving.__code__.co_firstlineno + 2}"):
        exported(halving, max=100_000)


def test_an_empty_array_gives_what_the_source_gives():
    dims = {0: Dim("m"), 1: Dim("n")}
    program = opgen.export(lambda x: (x.sum(0), x.max(1)), (data(2, 3),), dynamic_shapes=(dims,), variants={"cpu": 0})
    total, best = program(data(0, 3))
    assert total.tolist() == [0, 0, 0] and best.shape == (0,)
    with pytest.raises(opgen.InvalidArgument, match=r"at m=2, n=0: .*empty"):
        program(data(2, 0))


def test_derived_extents_and_torchs_own_dims():
    torch = pytest.importorskip("torch")
    for half in Dim("half", min=1, max=50), torch.export.Dim("half", min=1, max=50):
        program = opgen.export(
            lambda x, y: x[::2] * x[1::2] + y[1:], (data(8), data(5)), dynamic_shapes=({0: 2 * half}, [half + 1])
        )
        assert program.signature.extents == {"half": (1, 50)}
        np.testing.assert_allclose(program(data(6), data(4)), data(6)[::2] * data(6)[1::2] + data(4)[1:], rtol=1e-6)
        with pytest.raises(opgen.InvalidArgument, match=r"x has the shape 7 .* declared as f32\[2\*half\]"):
            program(data(7), data(4))
    hinted = opgen.export(np.add, (data(8), data(8)), dynamic_shapes=[{0: torch.export.Dim.AUTO}] * 2)
    assert hinted.signature.extents == {"extent0": (0, None)}


@pytest.mark.parametrize(
    "dynamic_shapes, message",
    [
        ({"y": {0: Dim("n")}}, "names 'y', which is no argument"),
        ({"x": {2: Dim("n")}}, "names the axis 2 of x"),
        ({"x": {0: Dim("n", min=3)}}, "axis 0 of x has the extent 2 in the example"),
        ({"x": {0: Dim("n"), 1: Dim("n")}}, "makes n 3 in the example, and an earlier axis 2"),
        ({"x": {0: "n"}}, "needs a Dim or None"),
        (({0: Dim("n")}, None), "needs an entry for each of x"),
    ],
)
def test_a_wrong_declaration_is_refused(dynamic_shapes, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        opgen.export(lambda x: x + 1, (data(2, 3),), dynamic_shapes=dynamic_shapes)
