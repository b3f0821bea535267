"""A program, a recipe and a bundle of the release ea7f214 work unchanged."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
import opgen_runtime
from opgen_runtime.functions import silu_mul

RELEASE = Path(__file__).parents[1] / "data" / "release1"
PARTS = runpy.run_path(str(RELEASE / "program.py"))["PARTS"]

each_part = pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)


@pytest.fixture
def shipped(device):
    try:
        return opgen_runtime.load(RELEASE / "ops.opgen", device)
    except opgen_runtime.DeviceError:
        if device == "cuda":
            raise
        pytest.skip(f"the stored bundle has no target for this {device} device")


def check_open_entries(ops):
    x = np.random.default_rng(0).standard_normal((7, 333)).astype(ml_dtypes.bfloat16)
    assert_array_equal(ops.min(x)[0], x.min(1))
    assert_array_equal(ops.argmax(x[:, ::2]), x[:, ::2].argmax(1))
    a, b = np.float16([[-1, 3, 5]]), np.float16([[1, 1, 8]])
    assert_allclose(ops.transform(silu_mul, a, b), a / (1 + np.exp(-a)) * b, rtol=2e-3)
    assert ops.transform_reduce(lambda v: v + 5, np.ones(100003, np.float32)) == 600018


@pytest.mark.slow_cases(but="prelu|tensors|errors")
@each_part
def test_the_program_runs(part):
    part(opgen)


@each_part
@pytest.mark.no_compile
def test_the_bundle_serves_the_program(shipped, part):
    part(shipped)


@pytest.mark.no_compile
def test_the_bundle_serves_other_shapes(shipped):
    check_open_entries(shipped)


@pytest.mark.no_compile
def test_the_bundle_verifies(shipped, command):
    status, output, _ = command(f"verify {RELEASE / 'ops.opgen'} --device {shipped.device}")
    assert status == 0 and " 0 failed, 0 unsupported" in output


def test_the_recipe_builds_a_bundle_for_the_same_calls(tmp_path):
    ops = opgen_runtime.load(opgen.build(RELEASE / "recipe.toml", tmp_path / "ops.opgen", ["cpu"]))
    for part in [*PARTS, check_open_entries]:
        part(ops)
