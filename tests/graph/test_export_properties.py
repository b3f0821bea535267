"""Random graphs, exported with open extents, against NumPy. OPGEN_TEST_GRAPHS=500 runs that many."""

import os

import pytest
from open_graphs import Opened
from random_graphs import check

import opgen
import opgen_runtime
from opgen._jit import resolve_target
from opgen_runtime._devices import get_device

SEEDS = range(*map(int, os.environ.get("OPGEN_TEST_GRAPHS", "3").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("seed", SEEDS)
def test_an_exported_random_graph_gives_numpys_result_at_other_extents(seed, device, tmp_path):
    """Most are called as they are, which compiles only the kernels that these calls get."""
    graph = Opened(seed)
    program = graph.exported()
    try:
        if seed % 10 == 0:
            path = opgen.save({"f": program}, tmp_path / "f.opgen", [str(get_device(device).targets[0])])
            program = opgen_runtime.load(path, device).programs["f"]
        for inputs in graph.calls():
            check(graph.function, inputs, program(*inputs, device=device))
    except opgen.Unimplemented as error:
        if device != "vulkan" or "f64" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_compiles_for_rocm(seed, tmp_path):
    path = opgen.save({"f": Opened(seed).exported()}, tmp_path / "f.opgen", [("rocm:gfx942", "rocm:gfx1100")[seed % 2]])
    with pytest.raises(opgen.DeviceError, match="was built for rocm"):
        opgen_runtime.load(path, "cpu")


@pytest.mark.parametrize("seed", range(100, 110))
def test_a_random_graph_has_a_kernel_for_every_extent(seed):
    exported = Opened(seed).exported()
    for target in ("cpu:x86-64-v3", "cuda:sm_90", "vulkan:llvmpipe"):
        steps = [
            step for it in exported.program_on(resolve_target(target)).variants for step in getattr(it, "steps", ())
        ]
        assert all(any(it.guard == 1 for it in step.alternatives) for step in steps if hasattr(step, "alternatives"))
