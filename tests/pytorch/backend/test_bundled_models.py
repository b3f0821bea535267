"""Compiled models, recorded and then run from a bundle."""

from pathlib import Path

import pytest
from compiling import torch

import opgen
import opgen_runtime


def function(x, w):
    return (x @ w).softmax(-1)


def other(x, w):
    return (x @ w).sin() * 2


def from_bundle(function, bundle, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="opgen", options={"bundle": bundle, **options})


def with_gradients(function):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((8, 16), (16, 32)))
    y = function(x, w)
    return y, *torch.autograd.grad(y, (x, w), torch.randn_like(y))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    torch.compiler.reset()
    compiled = torch.compile(function, backend="opgen")
    with_gradients(compiled)  # A recording also hears a model that has run before.
    with opgen.record() as calls:
        with_gradients(compiled)
    assert len(calls) == 2
    calls.save(folder / "model.toml", targets=["cpu"])
    return opgen.build(folder / "model.toml", folder / "model.opgen")


def test_a_bundle_serves_forward_and_backward_without_the_compiler(bundle, monkeypatch):
    monkeypatch.setattr(opgen._operators, "_source", None)
    torch.testing.assert_close(with_gradients(from_bundle(function, bundle)), with_gradients(function))


def test_a_miss_names_the_region_and_says_how_to_record_it(bundle):
    with pytest.raises(opgen.KernelNotFound, match=r"the region of mul \(sin, mul\) has no kernels.*opgen.record\(\)"):
        with_gradients(from_bundle(other, bundle))


def test_an_option_lets_a_missing_region_run_in_eager_and_the_report_says_so(bundle):
    def both(x, w):
        return other(function(x, w), w.T)

    reports = []
    ours = from_bundle(other, bundle, missing="eager", report=reports.append)
    torch.testing.assert_close(with_gradients(ours), with_gradients(other))
    assert all(
        (it.fused, it.regions, it.kernels, it.bytes_moved, it.bytes_unfused) == ({}, 0, 0, 0, 0) for it in reports
    )
    assert "Left to torch (the bundle has no kernels for the region): sin, mul" in repr(reports[0])
    with torch.no_grad():
        from_bundle(both, bundle, missing="eager", report=reports.append)(torch.ones(8, 16), torch.ones(16, 32))
    assert (reports[-1].fused, reports[-1].regions) == ({"_softmax": 1}, 1)


def test_a_bundle_loaded_for_vulkan_is_refused():
    try:
        loaded = opgen_runtime.load(Path(__file__).parents[2] / "data" / "format1.opgen", device="vulkan")
    except opgen.DeviceError as error:
        pytest.skip(str(error))
    with pytest.raises(Exception, match="loaded for Vulkan"):
        with_gradients(from_bundle(function, loaded))
    with pytest.raises(opgen.InvalidArgument, match="loaded for Vulkan"):
        _ = loaded.torch


@pytest.mark.slow
def test_writes_in_place_and_pooling_run_from_a_bundle_that_verifies(tmp_path, monkeypatch, command):
    def step(cache, positions, image):
        cache[:, :, positions] = torch.nn.functional.max_pool2d(image, 3, 2, 1)
        return torch.nn.functional.interpolate(image, scale_factor=2)

    def outcome(function):
        torch.manual_seed(0)
        arguments = torch.randn(2, 3, 40, 16), torch.tensor([7, -1, 0]), torch.randn(2, 3, 6, 32)
        return function(*arguments), *arguments

    torch.compiler.reset()
    with opgen.record() as calls:
        outcome(torch.compile(step, backend="opgen"))
    calls.save(tmp_path / "step.toml", targets=["cpu"])
    bundle = opgen.build(tmp_path / "step.toml", tmp_path / "step.opgen")
    assert command(f"verify {bundle}")[0] == 0
    monkeypatch.setattr(opgen._operators, "_source", None)
    torch.testing.assert_close(outcome(from_bundle(step, bundle)), outcome(step))
