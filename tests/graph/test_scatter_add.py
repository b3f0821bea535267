"""Sums at indices, which only a Graph's text and torch.compile can ask for."""

import ml_dtypes
import numpy as np
import pytest
from random_graphs import assert_within, bounds_of

import opgen
from opgen._jit import Compiler, kernel_source, resolve_target
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import Written, graph_of
from opgen_runtime._launch import make_plan
from opgen_runtime._partition import Request, partition
from opgen_runtime._schedule import (
    Spread,
    default_kernel,
    general_kernel,
    geometry_of,
    launch_for,
    parameter_names,
    why_invalid,
)
from opgen_runtime._verify.fused_problem import check_problem

# Those of the array, the indices and the values, and the axis.
SHAPES = {
    "rows": ((20, 304), (700, 1), (700, 304), 0),
    "batches": ((5, 6, 32), (5, 900, 1), (5, 900, 32), 1),
    "odd rows": ((4, 37), (11, 1), (11, 37), 0),
    "last axis": ((70, 5), (70, 1900), (70, 1900), 1),
    "shared columns": ((7, 5), (1, 32), (7, 1), 1),
    "each element": ((3, 264), (500, 264), (500, 264), 0),
    "histogram": ((9,), (100003,), (1,), 0),
    "one place": ((1, 48), (3, 1), (3, 48), 0),
}


def case(name, dtype=np.float32):
    """The function, its arguments and its result. Whole numbers add exactly, and some indices are out of range."""
    (shape, indices, written, axis), random = SHAPES[name], np.random.default_rng(0)
    x, new = (random.integers(-50, 50, it).astype(dtype) for it in (shape, written))
    at = random.integers(-1, shape[axis] + 1, indices)
    roomy = np.concatenate([x, x.take([0], axis)], axis)
    places = [*np.indices(roomy.shape, sparse=True)]
    places[axis] = at
    np.add.at(roomy, tuple(places), new * 2)
    return Written(f"scatter_add(x0, x1, x2 * 2, {axis})"), (x, at, new), roomy.take(range(shape[axis]), axis)


def problem_of(name, dtype=np.float32):
    function, arrays, _ = case(name, dtype)
    views = tuple(map(view_of, arrays))
    (problem,) = make_plan(partition, Request(graph_of(function, arrays).results, ((0, 0),)), views, views[:1]).problems
    return problem


@pytest.mark.no_compile
@pytest.mark.parametrize("name", SHAPES)
def test_the_evaluator_adds_what_numpy_does(name):
    function, arrays, wanted = case(name)
    (bounds,) = bounds_of(function, arrays)
    assert not bounds.unsure.any() and np.array_equal(bounds.value, wanted)


@pytest.mark.slow_cases(".", but="cpu.*-rows-float32")
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("name", SHAPES)
def test_kernels_add_what_numpy_does(device, name, dtype):
    function, arrays, wanted = case(name, dtype)
    if "vulkan" in str(device) and dtype is np.float32:
        with pytest.raises(opgen.Unimplemented, match="no atomic sums"):
            opgen.fuse(function)(*arrays, device=device)
    else:
        np.testing.assert_array_equal(opgen.fuse(function)(*arrays, device=device), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("lay", [np.asarray, np.asfortranarray, lambda x: x.repeat(2, 1)[::-1, ::2]])
def test_a_cpu_adds_in_the_order_of_the_indices(lay, dtype):
    function, (x, at, new), _ = case("rows", dtype)
    x, at, new = lay(x), at % len(x), np.random.default_rng(0).standard_normal(new.shape).astype(dtype)
    np.add.at(wanted := x.copy(), at[:, 0], new * dtype(2))
    assert_within(wanted, *bounds_of(function, [x, at, new]))
    opgen.fuse(function)(x, at, new, out=x, device="cpu")
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.no_compile
@pytest.mark.parametrize("splits", [1, 3, 1000])
@pytest.mark.parametrize("name", SHAPES)
def test_no_two_workgroups_of_a_cpu_can_reach_one_element(name, splits):
    geometry, target = geometry_of(problem := problem_of(name)), resolve_target("cpu")
    kernel = default_kernel(problem.formula, geometry, target)
    launch = launch_for(problem, geometry, kernel, Spread(1, splits), target)
    given, extents = dict(zip(parameter_names(kernel), launch.words)), [it.extent for it in geometry.swept]
    at = np.indices(extents).reshape(len(extents), -1)
    groups = np.arange(geometry.length) // given["chunk"] * given["splits"] + at[-1] // given["stretch"]
    starts = np.array([it.strides[-1] for it in geometry.swept]) @ at
    assert groups.max() + 1 == launch.counts[0]
    assert len({*zip(starts, groups)}) == len({*starts})


@pytest.mark.no_compile
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_schedule_that_repeats_elements_is_invalid(target):
    geometry, target = geometry_of(problem := problem_of("rows")), resolve_target(target)
    kernel = general_kernel(problem.formula, geometry, target, 3)
    assert why_invalid(kernel, geometry, target) is None
    assert why_invalid(kernel._replace(schedule=kernel.schedule._replace(interleaved=True)), geometry, target)


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("target", "atomic"), [("cpu", None), ("cuda:sm_80", ".add.f32"), ("cuda:sm_90", ".add.v4.f32")]
)
def test_only_a_gpu_adds_atomically(target, atomic):
    geometry, target = geometry_of(problem := problem_of("rows")), resolve_target(target)
    text = kernel_source(default_kernel(problem.formula, geometry, target), target).ir
    assert atomic in text if atomic else "arith.addf" in text and "atomicrmw fadd" not in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows", "last axis", "histogram"])
def test_verify_judges_an_accumulating_kernel(name):
    assert check_problem(opgen._operators, problem_of(name), "cpu").status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("rows", "bfloat16"), ("rows", "f4"), ("odd rows", "f2"), ("histogram", "i8")]
)
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"])
def test_it_compiles_for(target, name, dtype):
    geometry, target = geometry_of(problem := problem_of(name, dtype)), resolve_target(target)
    assert Compiler().module(default_kernel(problem.formula, geometry, target), target)


@pytest.mark.no_compile
def test_no_program_holds_one():
    function, arrays, _ = case("odd rows")
    with pytest.raises(opgen.InvalidArgument, match="no fixed order"):
        opgen.export(lambda x, at, new: function(x, at, new), arrays)
