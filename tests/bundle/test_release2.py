"""The bundles and recipes that the release 834c00f made work unchanged, with as many kernels as then.

If a change to the planner fails these tests, make it an entry of `opgen_runtime._revisions`. Never remake the files.
"""

import functools
import runpy
from pathlib import Path

import pytest

import opgen
import opgen_runtime
from opgen._build import read_recipe, select
from opgen_runtime._bundle import Archive, BundleSource, formula_key, problem_key

RELEASE = Path(__file__).parents[1] / "data" / "release2"
PROGRAM = runpy.run_path(str(RELEASE / "program.py"))

# The kernels that each part of the program runs, as that release counted them.
FIXED_KERNELS = {
    "norm": 3,
    "loss": 2,
    "layer_norm": 3,
    "cross_entropy": 4,
    "ordered": 2,
    "gathers": 5,
    "slopes": 8,
    "reductions": 10,
    "views_and_writes": 6,
    "types": 3,
    "rms_norm": 8,
    "weighted_cross_entropy": 2,
    "operators_within_functions": 21,
}
DYNAMIC_KERNELS = {
    "norm": [3, 3, 3, 3, 5],
    "loss": [2, 2, 2, 2, 2],
    "layer_norm": [3, 3, 3, 3, 5],
    "cross_entropy": [4, 4, 4, 4, 4],
    "ordered": [2, 2, 2, 2, 2],
}
MODEL_KERNELS = {"training": 17, "indices": 5, "types": 3}
SHAPES = [(12, 40), (5, 333), (1, 7), (600, 512), (3, 40_000)]


@pytest.fixture
def looked_up(monkeypatch):
    """The distinct problems for which a bundle's kernel is chosen."""
    problems, choose = set(), BundleSource.choose

    def noting(source, problem, *others):
        problems.add((formula_key(problem.formula), problem_key(problem)))
        return choose(source, problem, *others)

    monkeypatch.setattr(BundleSource, "choose", noting)
    return problems


def stored(name, device="cpu"):
    try:
        return opgen_runtime.load(RELEASE / f"{name}.opgen", device)
    except opgen_runtime.DeviceError:
        pytest.skip(f"the stored bundle has no target for this {device} device")


@pytest.mark.parametrize("part", PROGRAM["FIXED"], ids=lambda part: part.__name__)
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.no_compile
def test_the_fixed_bundle_serves_the_program(part, device, looked_up):
    part(stored("fixed", device))
    assert len(looked_up) == FIXED_KERNELS[part.__name__]


@pytest.mark.parametrize("part", PROGRAM["DYNAMIC"], ids=lambda part: part.__name__)
@pytest.mark.no_compile
def test_the_dynamic_bundle_serves_other_extents(part, looked_up):
    ops, counts = stored("dynamic"), []
    for shape in SHAPES:
        looked_up.clear()
        part(ops, *shape)
        counts.append(len(looked_up))
    assert counts == DYNAMIC_KERNELS[part.__name__]


@pytest.mark.parametrize("part", MODEL_KERNELS)
@pytest.mark.no_compile
def test_the_compiled_models_run_from_their_bundle(part, looked_up):
    torch = pytest.importorskip("torch")
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the stored model has the regions of torch 2.13's graphs")
    from opgen_runtime.torch._backend import compile_graph

    torch.compiler.reset()
    compile = functools.partial(torch.compile, backend=compile_graph, options={"bundle": stored("model")})
    runpy.run_path(str(RELEASE / "model.py"))[part](compile)
    assert len(looked_up) == MODEL_KERNELS[part]


@pytest.mark.parametrize("name", ["fixed", "dynamic", "model"])
@pytest.mark.no_compile
def test_a_recipe_builds_to_the_formulas_of_its_bundle(name):
    chosen = select(read_recipe(RELEASE / f"{name}.toml")).kernels()
    formulas = {formula_key(kernel.formula) for kernels in chosen.values() for kernel in kernels}
    assert formulas == set(map(formula_key, Archive(RELEASE / f"{name}.opgen").formulas))


@pytest.mark.parametrize("name", ["fixed", "dynamic", "model"])
@pytest.mark.no_compile
def test_a_bundle_verifies(name, command):
    status, output, _ = command(f"verify {stored(name)._operators._archive.path} --device cpu")
    assert status == 0 and " 0 failed" in output


@pytest.mark.slow
@pytest.mark.parametrize("part", PROGRAM["FIXED"], ids=lambda part: part.__name__)
def test_the_program_runs(part):
    part(opgen)


@pytest.mark.slow
def test_the_recipe_builds_a_bundle_for_the_same_calls(tmp_path):
    ops = opgen_runtime.load(opgen.build(RELEASE / "fixed.toml", tmp_path / "ops.opgen", ["cpu"]))
    for part in PROGRAM["FIXED"]:
        part(ops)
