"""Random graphs against NumPy. OPGEN_TEST_GRAPHS=2000 runs that many, and `100:200` a range of seeds."""

import itertools
import os

import numpy as np
import pytest
from random_graphs import RandomFunction, assert_central_differences, check

import opgen
from opgen_runtime._arrays import view_of
from opgen_runtime._graph import OPERATIONS, graph_of, postorder
from opgen_runtime._partition import Request, partition

SEEDS = range(*map(int, os.environ.get("OPGEN_TEST_GRAPHS", "8").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.slow_cases(but="cpu-[0-3]$|vulkan-[45]$")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_numpys_result(seed, device):
    function = RandomFunction(seed)
    try:
        found = opgen.fuse(function, device=device)(*function.inputs)
    except opgen.Unimplemented as error:
        if device != "vulkan" or "f64" not in str(error):
            raise
        pytest.skip(str(error))
    check(function, function.inputs, found)


@pytest.mark.slow_cases(but="-0$")
@pytest.mark.parametrize("seed", SEEDS[::4])
@pytest.mark.parametrize("strategy", ["tallied", "unchained", "stepwise"])
def test_the_plans_that_bundles_fall_back_on_are_right(seed, strategy):
    function = RandomFunction(seed)
    graph = graph_of(function, function.inputs)
    inputs, outs = [*function.inputs, *graph.captured], [None] * len(graph.results)
    found = opgen._operators.call(partition, Request(graph.results, (), strategy), inputs, outs, "cpu", graph.scalars)
    check(function, function.inputs, tuple(found))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_small_maps_that_share_a_launch_are_right(seed):
    """It takes the first graph, with every other map stored, in which some do."""
    for function in map(RandomFunction, itertools.count(1000 * seed)):
        graph = graph_of(function, function.inputs)
        inputs, outs = [*function.inputs, *graph.captured], (None,) * len(graph.results)
        kept = [it for it in postorder(graph.results) if it.op in OPERATIONS and it.args][::2]
        usual, sparing = (Request(graph.results, kept=tuple(kept), spares_launches=it) for it in (False, True))
        counts = [len(partition(it, tuple(map(view_of, inputs)), outs).problems) for it in (usual, sparing)]
        if counts[1] < counts[0]:
            break
    check(
        function, function.inputs, tuple(opgen._operators.call(partition, sparing, inputs, outs, "cpu", graph.scalars))
    )


@pytest.mark.slow_cases(but="^[02]$")
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_random_graphs_gradient_matches_central_differences(seed):
    function, numbers = RandomFunction(seed, smooth=True), np.random.default_rng(seed)
    inputs = function.inputs
    dy = tuple(numbers.standard_normal(np.shape(it)) for it in function(*inputs))
    assert_central_differences(function, inputs, dy, opgen.vjp(function)(dy, *inputs), numbers)
