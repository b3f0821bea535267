"""What users made with the first release works unchanged: a program, a recipe, a bundle and a tuning file."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
import opgen_runtime
from opgen._jit import Compiler
from opgen_runtime._devices import parse_target
from opgen_runtime._launch import Step
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import Schedule
from opgen_runtime.functions import silu_mul

RELEASE = Path(__file__).parents[1] / "data" / "release1"
PARTS = runpy.run_path(str(RELEASE / "program.py"))["PARTS"]
TUNED = json.loads((RELEASE / "tuning.json").read_text())["entries"]

each_part = pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)


@pytest.fixture
def shipped(device):
    try:
        return opgen_runtime.load(RELEASE / "ops.opgen", device)
    except opgen_runtime.DeviceError:
        if device == "cuda":
            raise
        pytest.skip(f"the first release's bundles have no target for this {device} device")


def check_open_entries(ops):
    x = np.random.default_rng(0).standard_normal((7, 333)).astype(ml_dtypes.bfloat16)
    assert_array_equal(ops.min(x)[0], x.min(1))
    assert_array_equal(ops.argmax(x[:, ::2]), x[:, ::2].argmax(1))
    a, b = np.float16([[-1, 3, 5]]), np.float16([[1, 1, 8]])
    assert_allclose(ops.transform(silu_mul, a, b), a / (1 + np.exp(-a)) * b, rtol=2e-3)
    assert ops.transform_reduce(lambda v: v + 5, np.ones(100003, np.float32)) == 600018


@each_part
def test_the_program_runs(part):
    part(opgen)


@each_part
def test_the_bundle_serves_the_program(shipped, part):
    part(shipped)


def test_the_bundle_serves_other_shapes(shipped):
    check_open_entries(shipped)


def test_the_bundle_verifies(shipped, command):
    status, output, _ = command(f"verify {RELEASE / 'ops.opgen'} --device {shipped.device}")
    assert status == 0 and " 0 failed, 0 unsupported" in output


def test_the_recipe_builds_a_bundle_for_the_same_calls(tmp_path):
    ops = opgen_runtime.load(opgen.build(RELEASE / "recipe.toml", tmp_path / "ops.opgen", ["cpu"]))
    for part in [*PARTS, check_open_entries]:
        part(ops)


@pytest.mark.parametrize("call", dict.fromkeys((it["case"], it["target"]) for it in TUNED.values()), ids=" for ".join)
def test_the_tuning_file_applies(call, monkeypatch):
    entries = [it for it in TUNED.values() if (it["case"], it["target"]) == call]
    monkeypatch.setenv("OPGEN_TUNING_FILE", str(RELEASE / "tuning.json"))
    case, device = Case.from_entry(entries[0]["entry"]), SimpleNamespace(targets=[parse_target(call[1])])
    engine, plans = Operators(Compiler()), []

    def plan_only(rule, options, inputs, outs, *others):
        plans.append(engine.plan_for(rule, options, tuple(it._view for it in inputs), tuple(outs), device))
        return outs

    engine.call = plan_only
    case.bound(engine, case.with_arrays(lambda name, view: opgen.Tensor(view, None, "nowhere")))()
    problems = plans[0].problems
    choices = [Step(problem, Compiler(), [parse_target(call[1])]).choice for problem in problems]
    assert [it.kernel.schedule._asdict() | it.spread._asdict() for it in choices] == [
        Schedule._field_defaults | it["schedule"] for it in entries
    ]
