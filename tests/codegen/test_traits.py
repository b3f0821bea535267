"""A function gets the same schedule whether it is a built-in operator or was written in `fuse`. Nothing is compiled."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import opgen
from opgen._codegen.occupancy import groups_per_multiprocessor
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._ops.cases import Case, Planner
from opgen_runtime._ops.function_entries import stand_in
from opgen_runtime._ops.fuse import Fused
from opgen_runtime._problems import traits_of
from opgen_runtime._schedule import default_kernel, default_spread, geometry_of

drawn, written, cases = (
    SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / f"{name}.py")))
    for name in ("drawn", "written", "cases")
)
TARGETS = [
    "cuda:sm_80",
    "cuda:sm_90",
    "rocm:gfx942",
    "vulkan:nvidia",
    "vulkan:llvmpipe",
    "cpu:x86-64-v3",
    "cpu:x86-64-v4",
]


def calling_the_operator(case):
    keywords = {name: it for name, it in case.arguments.items() if name in ("axis", "reduction", "dtype")}
    first = [case.arguments["function"]] if case.op == "transform" else []
    return lambda *arrays: getattr(opgen, case.op)(*first, *arrays, **keywords)


def fused_problems(function, *arguments, **keywords):
    Fused(planner := Planner(), function)(*arguments, **keywords)
    return planner.plan.problems


def choices(problem, target):
    """All but the formula, the order of its operands, and whether a single number comes as an array."""
    kernel = default_kernel(problem.formula, geometry := geometry_of(problem), target)
    accesses = sorted(it for it, view in zip(kernel.accesses, problem.views) if any(view.strides))
    fixed = kernel._replace(formula=None, accesses=accesses)
    return fixed, default_spread(kernel, geometry, target), groups_per_multiprocessor(kernel)


@pytest.mark.slow_cases(but="None-written|0-calling")
@pytest.mark.parametrize("spelling", [written.written, calling_the_operator])
@pytest.mark.parametrize("seed", [None, 0, 1, 1231])
def test_fuse_gets_the_schedule_of_the_built_in(seed, spelling):
    for entry in cases.BENCHMARK if seed is None else drawn.drawn(seed):
        plan = (case := Case.from_entry(entry)).planned()[0]
        arguments = written.operands(case.with_arrays(lambda name, view: stand_in(view)))
        # Left to themselves, the two would lay out a reduction's results in different orders.
        (fused,) = fused_problems(spelling(case), *arguments, out=tuple(map(stand_in, plan.outputs)))
        for target in map(parse_target, TARGETS):
            assert choices(fused, target) == choices(*plan.problems, target), (entry, target)


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "is_lean", "locates", "is_crowded"),
    [
        (lambda x, w: softmax(x / 0.7), True, False, False),
        (lambda x, w: x / abs(x).sum(-1, keepdims=True), True, False, False),
        (lambda x, w: softmax(np.tanh(x)), False, False, True),
        (lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True)) * w, False, False, False),
        (lambda x, w: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * w, False, False, True),
        (lambda x, w: (abs(x).min(-1), abs(x).argmin(-1)), False, True, False),
        (lambda x, w: np.sin(x).argmax(-1), False, False, False),
        (lambda x, w: (x.argmin(-1), x.argmax(-1)), False, False, True),
    ],
)
def test_traits_follow_from_what_a_function_does(function, is_lean, locates, is_crowded):
    (problem,) = fused_problems(function, np.ones((8, 64), np.float32), np.ones(64, np.float32))
    traits = traits_of(problem.formula)
    assert (traits.is_lean, traits.locates, traits.is_crowded) == (is_lean, locates, is_crowded)


@pytest.mark.slow_cases(but="cpu-max-shape0|vulkan-min-shape2")
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [("max", (300, 7), 1), ("min", (64, 1031), 1), ("min", (1031, 64), 0), ("max", (9, 70001), 1)],
)
def test_an_extreme_beside_its_position_has_the_bits_that_it_has_alone(device, name, shape, axis):
    """Zeros of both signs tie, and the first NaN wins."""
    random, sign = np.random.default_rng(0), 1 if name == "max" else -1
    x = random.choice(np.float32([-np.inf, -2, -1e-40, -0.0, 0.0]), shape)
    rows = np.moveaxis(x, axis, 1)
    rows[0], rows[1], rows[2, -1], rows[3, -1], rows[4, 2::3], rows[5, 3] = (
        -np.inf,
        -0.0,
        1e-40,
        np.inf,
        np.nan,
        -np.nan,
    )
    x *= sign
    extreme, position = getattr(np, name), getattr(np, f"arg{name}")
    values, indices = opgen.fuse(lambda x: (extreme(x, axis), position(x, axis)), device=device)(x)
    assert np.array_equal(indices, position(x, axis))
    assert np.array_equal(values, extreme(x, axis), equal_nan=True)
    assert values.tobytes() == opgen.fuse(lambda x: extreme(x, axis), device=device)(x).tobytes()


@pytest.mark.parametrize(("shape", "axis"), [((3, 2, 11, 40), 2), ((2, 19, 36), 0), ((2, 9, 9), 0)])
def test_results_that_lie_across_the_columns_are_stored_side_by_side(gpu, shape, axis):
    """Channels come last in the input, and a fused function's results are row-major."""
    x = np.moveaxis(np.random.default_rng(0).standard_normal(shape, np.float32), -1, 1)

    def extreme(x):
        return x.max(axis), x.argmax(axis)

    (problem,) = fused_problems(extreme, x)
    assert default_kernel(problem.formula, geometry_of(problem), get_device(gpu).targets[0]).schedule.crosswise
    for found, wanted in zip(opgen.fuse(extreme, device=gpu)(x), extreme(x)):
        assert np.array_equal(found, wanted)
