"""What the rules choose compiles for every target, and not only for this machine's.

OPGEN_TEST_GRAPHS=20 gives each target that many random graphs, and `20:40` a range. No two targets get the same ones.
"""

import contextlib
import os

import numpy as np
import pytest
from random_graphs import RandomFunction

import opgen
from opgen._jit import cached_module, kernel_source
from opgen_runtime._devices import parse_target, targets
from opgen_runtime._ops import Case
from opgen_runtime._schedule import check_reach, default_kernel, general_kernel, geometry_of

CPUS = [f"cpu:{it}" for it in targets._CPU_LEVELS]
TARGETS = [*CPUS, *(f"cuda:sm_{it}" for it in (80, 86, 89, 90, 100, 120))]
TARGETS += [*(f"rocm:{it}" for it in targets._ROCM_LANES), *(f"vulkan:{it}" for it in targets._VULKAN_LANES)]
GRAPHS = range(*map(int, os.environ.get("OPGEN_TEST_GRAPHS", "4").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def slow_but(names, *quick):
    return [pytest.param(it, marks=[] if it in quick else pytest.mark.slow) for it in names]


def problems_of(function, *inputs):
    return Case.from_call("fuse", (function, *inputs), {}).planned()[0].problems


def compile_all(problems, name):
    """The compiler's own choice, and the general kernel that a dynamic bundle holds."""
    target, kernels = parse_target(name), {}
    for problem in problems:
        geometry = geometry_of(problem)
        with contextlib.suppress(opgen.Unimplemented):  # Such as f64 on Vulkan.
            check_reach(problem.formula, geometry, target)
            kernels[default_kernel(problem.formula, geometry, target)] = None
            if problem.formula.family == "fused" and not problem.formula.tallies:
                kernels[general_kernel(problem.formula, geometry, target, 1)] = None
    assert all(cached_module(kernel_source(it, target)) for it in kernels)


def check_random_graph(name, number):
    function = RandomFunction(number * len(TARGETS) + TARGETS.index(name))
    inputs = function.inputs
    problems = problems_of(function, *inputs)
    if any(it.dtype == np.float32 for it in inputs) and (y := np.asarray(function(*inputs)[0])).dtype == np.float32:
        with contextlib.suppress(opgen.Unimplemented):  # Not every step has a derivative.
            problems += problems_of(opgen.vjp(lambda *arrays: function(*arrays)[0]), y, *inputs)
    compile_all(problems, name)


@pytest.mark.slow
@pytest.mark.parametrize("number", GRAPHS)
@pytest.mark.parametrize("name", TARGETS)
def test_a_random_graph_and_its_gradient_compile(name, number):
    check_random_graph(name, number)


@pytest.mark.parametrize("name", ["cpu:aarch64", "cuda:sm_90", "rocm:gfx942", "vulkan:amd"])
def test_a_graph_compiles_for_each_kind_of_device(name):
    x = np.ones((12, 40), np.float32)
    compile_all(problems_of(lambda x: np.tanh(x - x.mean(-1, keepdims=True))[:, ::2], x), name)


def norm(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * w


@pytest.mark.parametrize("name", slow_but(CPUS, "cpu:x86-64-v3"))
def test_three_stashes_fit_the_stack_with_their_padding(name):
    x = np.ones((12, 40), np.float32)
    compile_all(problems_of(opgen.vjp(norm), x, x, x[0])[:1], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CPUS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "axis"), [((4, 40), 1), ((300, 3000), 1), ((7, 131), 0), ((63, 131), 0)])
def test_more_costly_values_than_the_stack_holds(name, dtype, shape, axis):
    def shares(x):
        terms = [np.exp(x * (n + 1)) for n in range(7)]
        return sum(it / it.sum(axis, keepdims=True) for it in terms)

    compile_all(problems_of(shares, np.ones(shape, dtype)), name)
