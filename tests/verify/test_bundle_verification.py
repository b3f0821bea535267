"""`verify` fails a bundle whose kernels cannot be found, and no sound one."""

from pathlib import Path

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen_runtime._bundle import Archive
from opgen_runtime._graph import evaluate, graph_of
from opgen_runtime._ops import Case, function_entries
from opgen_runtime._partition import expansion
from opgen_runtime._verify import entry_checks, staged
from opgen_runtime._verify.fused_problem import check_problem

DATA = Path(__file__).parents[1] / "data"


def replayed(path):
    archive = Archive(path)
    return [[it.run(None, "", 0) for it in entry_checks(archive, [target])] for target in archive.targets]


@pytest.mark.parametrize("path", sorted(DATA.rglob("*.opgen")), ids=lambda path: str(path.relative_to(DATA)))
@pytest.mark.no_compile
def test_every_entry_of_a_stored_bundle_finds_its_kernels_on_every_target(path):
    assert {it.status for outcomes in replayed(path) for it in outcomes} == {"passed"}


@pytest.mark.parametrize("name", ["fixed", "dynamic"])
@pytest.mark.no_compile
def test_a_change_to_the_planner_that_loses_kernels_fails(name, monkeypatch, command):
    """The dynamic bundle could still serve the calls, an operation at a time."""
    try:
        opgen_runtime.load(path := DATA / "release2" / f"{name}.opgen")
    except opgen.DeviceError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(expansion, "_has_an_inverse", lambda divisor: False)
    status, output, _ = command(f"verify {path} --only entry/")
    assert status == 1 and "failed      entry/0 fuse of 12x40" in output and "Build the bundle again" in output


@pytest.mark.slow
def test_an_entry_beyond_vulkans_reach_is_unsupported_there(tmp_path):
    kernel = {"op": "soft_margin_loss", "shape": "?", "strides": [[128]], "dtype": "f32"}
    recipe = {"targets": ["cpu:x86-64-v3", "vulkan:nvidia"], "variants": 0, "kernel": [kernel]}
    opgen.build(recipe, path := tmp_path / "far.opgen")
    assert [[it.status for it in outcomes] for outcomes in replayed(path)] == [["passed"], ["unsupported"]]


@pytest.mark.no_compile
def test_an_entry_that_can_no_longer_be_read_fails(monkeypatch):
    def refuse(text):
        raise opgen.InvalidArgument("no such function")

    monkeypatch.setattr(function_entries, "read_function", refuse)
    outcome = replayed(DATA / "release2" / "model.opgen")[0][0]
    assert outcome.status == "failed" and "no such function" in outcome.message


@pytest.mark.no_compile
def test_a_product_that_overflows_decides_nothing():
    """With a fused multiply-add the first result is -inf, and without one it is NaN."""
    a, b = np.float32([1e30, np.inf, 2]), np.float32([np.inf, np.inf, 1])
    graph = graph_of(lambda a, b: a * abs(a) - b, (a, b))
    assert evaluate(graph.results, [a, b], ())[0].unsure.tolist() == [True, False, False]


@pytest.mark.slow_cases(but="0")
@pytest.mark.parametrize("seed", range(4))
def test_made_up_data_that_overflows_is_no_fault(seed):
    """As in the gradient of a GELU, whose factor of -0.5 is made up too."""
    function = "t = x0 * exp(x1 * x1 * 0.5); t * x1 - x0 * (t * x1).sum(-1, keepdims=True)"
    (problem,) = Case.from_entry({"op": "fuse", "shape": "513x4", "function": function}).planned()[0].problems
    (expected,) = staged(problem, seed).expected.values()
    judged = np.ma.compressed(expected.value)
    assert judged.size > 1400 and np.isfinite(judged).all()
    assert check_problem(opgen._operators, problem, "cpu", seed).status == "passed"
