"""Every function of `opgen._lower.maths`, on each device, against NumPy in a wider type."""

import math
import sys
import types

import numpy as np
import pytest

import opgen
from conftest import keeps_subnormals
from opgen._lower.values import call
from opgen_runtime._problems.problems import Operand, Plan, problem

REFERENCES = {
    name: getattr(np, name)
    for name in "exp exp2 expm1 log log2 log10 log1p cbrt tanh sinh cosh arcsinh arccosh arctanh "  # noqa: SIM905
    "sin cos tan arcsin arccos arctan arctan2 hypot logaddexp fmod copysign".split()
} | {
    "pow": np.power,
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)).astype(x.dtype),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
BINARY = ("pow", "arctan2", "hypot", "logaddexp", "fmod", "copysign")
# A kernel computes several functions, since compiling takes longer than running.
GROUPS = [tuple(REFERENCES)[start::3] for start in range(3)]


def evaluate(program):
    x, y = program.element("x"), program.element("y")
    for name in program.options:
        program.store(name, call(name, x, y) if name in BINARY else call(name, x))


@pytest.fixture(autouse=True)
def maths_program(monkeypatch):
    monkeypatch.setitem(sys.modules, "opgen._lower.formulas.maths", types.SimpleNamespace(evaluate=evaluate))


def plan(names, inputs, outs):
    x, y = inputs
    operands = [Operand("x", "input", x, 0), Operand("y", "input", y, 1)]
    operands += [Operand(name, "output", x, number) for number, name in enumerate(names, 2)]
    return Plan((x,) * len(names), (problem("maths.evaluate", x.shape, operands, options=names),))


def run(name, x, y, device):
    names = next(group for group in GROUPS if name in group)
    # One length for all calls, so that they share a kernel.
    padded = [np.resize(it, 2**16) for it in (x, y)]
    assert x.size <= 2**16
    return opgen._operators.call(plan, names, padded, [None] * len(names), device)[names.index(name)][: x.size]


def arguments(dtype, subnormals):
    """Special values against each other, then random ones of every size."""
    info, random, count = np.finfo(dtype), np.random.default_rng(0), 6000
    edges = [
        0,
        0.5,
        1,
        1 - info.epsneg,
        1 + info.eps,
        1.5,
        2,
        3,
        2**info.nmant + 1,
        info.tiny,
        info.max,
        np.inf,
        np.nan,
    ]
    # The ends of exp's range, and the floats closest to a multiple of pi / 2.
    edges += [np.log(info.max) * 0.99999, np.log(info.max) + 0.69, -np.log(info.tiny) * 0.99999, np.pi, np.pi / 2]
    edges += [16367173 * 2.0**72 if dtype == np.float32 else 6381956970095103 * 2.0**797]
    edges += [info.smallest_subnormal, info.tiny / 3, -np.log(info.smallest_subnormal)] * subnormals
    edges = np.array([*edges, *(-it for it in map(float, edges))], dtype)

    def uniform(limit):
        return random.uniform(-limit, limit, count)

    def any_size():
        return np.ldexp(random.uniform(1, 1.999, count), random.integers(info.minexp, info.maxexp, count)) * np.sign(
            uniform(1)
        )

    near_one, base = 1 + uniform(0.45) * 2.0 ** -random.integers(0, info.nmant, count), random.uniform(0.6, 1.5, count)
    reach = float(np.log(info.max))
    pairs = [
        [it.ravel() for it in np.meshgrid(edges, edges)],
        (any_size(), any_size()),
        (any_size(), uniform(1)),
        (uniform(1), uniform(1)),
        (uniform(7), uniform(7)),
        (uniform(reach * 1.1), np.round(uniform(20))),
        (near_one, uniform(reach) / (np.abs(near_one - 1) + info.eps)),
        (base, uniform(reach) / np.log(base)),
        (np.round(uniform(1e5)) * np.pi / 2, uniform(1e-3)),
        (np.exp(uniform(25)), np.exp(uniform(25))),
    ]
    if subnormals:
        small = np.ldexp(uniform(1), random.integers(info.minexp - info.nmant, info.minexp + 3, count))
        low = random.uniform(info.minexp - info.nmant - 2, info.minexp, count)
        exponents = np.concatenate([low[::3], low[1::3] * np.log(2), -low[2::3] * np.log(2)])
        pairs += [(small[:1500], small[:-1501:-1]), (small[:500], uniform(1)[:500]), (exponents[::4], small[:1500])]
    return [np.concatenate(column).astype(dtype) for column in zip(*pairs)]


def allowed_error(name, x, y, expected, device):
    """In epsilons."""
    if name in ("fmod", "copysign"):
        return 0
    if name == "logaddexp":
        top = np.maximum(x, y)
        return 4 * abs(top) + (4 + abs(x - y)) * np.log1p(np.exp(-abs(x - y)))
    uses_hardware_exp = name in ("exp", "sigmoid", "softplus") and device != "cpu"
    return abs(expected) * (4 + np.minimum(abs(x), 1000) * uses_hardware_exp)


@pytest.mark.slow_cases("vulkan", but="float32")
@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_within_four_epsilons_with_the_special_values_of_c(name, dtype, device):
    info, (x, y) = np.finfo(dtype), arguments(dtype, subnormals := keeps_subnormals(device))
    underflow = 2 * info.smallest_subnormal if subnormals else info.tiny
    result = run(name, x, y, device)
    with np.errstate(all="ignore"):
        x, y = (it.astype(np.float64 if dtype == np.float32 else np.longdouble) for it in (x, y))
        expected = REFERENCES[name](*(x, y)[: 1 + (name in BINARY)])
        limit = allowed_error(name, x, y, expected, device) * info.eps
        close = abs(result - expected) <= limit + underflow * (abs(expected) < 2 * info.tiny)
        same = (result == expected.astype(dtype)) | np.isnan(result) & np.isnan(expected)
    right = (same | close & np.isfinite(expected)) & ((expected != 0) | (np.signbit(result) == np.signbit(expected)))
    assert right.all(), f"{(~right).sum()} wrong: {np.stack([x, y, result, expected], 1)[~right][:5]}"


@pytest.mark.slow_cases("vulkan", but="float32")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_the_type_holds_are_exact(dtype, device):
    whole, exponents = np.arange(-255, 256), np.arange(-120, 121)
    bases, powers = (it.ravel() for it in np.meshgrid(np.arange(-15, 16) / 2, np.arange(7)))
    for name, x, y, expected in [
        ("pow", bases, powers, bases**powers),
        ("pow", whole**2, 0.5, abs(whole)),
        ("pow", np.full(exponents.size, 2), exponents, 2.0**exponents),
        ("cbrt", whole**3, 0, whole),
        ("exp2", exponents, 0, 2.0**exponents),
        ("log2", 2.0**exponents, 0, exponents),
        ("log10", 10 ** np.arange(11), 0, np.arange(11)),
    ]:
        np.testing.assert_array_equal(run(name, x.astype(dtype), np.array(y, dtype), device), expected, name)


@pytest.mark.slow_cases("vulkan", but="float32")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_subnormal_argument_counts_where_the_result_is_normal(dtype, device):
    x = np.finfo(dtype).smallest_subnormal * np.array([1, 3, 1000, 2**22 + 1], dtype)
    for name, expected in [("log", np.log(x)), ("cbrt", np.cbrt(x)), ("pow", np.sqrt(x))]:
        np.testing.assert_allclose(run(name, x, np.array(0.5, dtype), device), expected, 4 * np.finfo(dtype).eps)
