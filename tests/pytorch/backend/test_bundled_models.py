"""Compiled models, recorded and then run from a bundle."""

import pytest
from compiling import torch

import opgen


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


def test_an_option_lets_a_missing_region_run_in_eager(bundle):
    torch.testing.assert_close(with_gradients(from_bundle(other, bundle, missing="eager")), with_gradients(other))
