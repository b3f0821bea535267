"""A bundle of format 1, built once, runs on every later runtime."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import opgen_runtime
from opgen._build.recipe import read_recipe

BUNDLE = Path(__file__).parents[1] / "data" / "format1.opgen"


@pytest.fixture
def ops(device):
    try:
        return opgen_runtime.load(BUNDLE, device)
    except opgen_runtime.DeviceError:
        if device != "vulkan":
            raise
        pytest.skip("the first release's bundles have no target for this vulkan device")


def test_every_kernel_verifies(ops, command):
    status, output, _ = command(f"verify {BUNDLE} --device {ops.device}")
    assert status == 0
    assert " 0 failed, 0 unsupported" in output


def test_calls_find_their_kernels(ops):
    x = np.linspace(-9, 9, 840, dtype=np.float32).reshape(21, 40)
    np.testing.assert_allclose(ops.softmax(x[:, ::3]), np.exp(x[:, ::3]) / np.exp(x[:, ::3]).sum(1)[:, None], rtol=2e-6)
    assert ops.max(x.astype(np.float16), axis=0)[1].tolist() == [20] * 40
    zeros = np.zeros(100003, np.float32)
    assert ops.soft_margin_loss(zeros, zeros) == pytest.approx(np.log(2), rel=2e-6)
    whole = np.arange(1001, dtype=np.int16)
    assert (ops.transform(lambda a, b: a * 3 - b, whole, whole) == 2 * whole).all()
    blocked = ops.asarray(np.full((2, 19, 3, 5), -2, ml_dtypes.bfloat16), layout="nChw16c")
    assert (
        ops.prelu(blocked, np.arange(19).astype(ml_dtypes.bfloat16)).numpy()[1, :, 2, 4] == -2 * np.arange(19)
    ).all()


def test_its_recipe_is_still_read():
    assert len(read_recipe(BUNDLE.with_suffix(".toml")).requests) == 5
