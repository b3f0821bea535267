"""Whole models, in outputs and gradients, against eager in f64."""

import copy

import pytest
from compiling import CUDA, HOMES, compiled, device_of, torch
from small_models import MODELS

# What a model may leave to torch, beside matrix products, convolutions and attention.
LEFT = {"embedding_dense_backward", "sort", "as_strided", "as_strided_scatter"}
QUICK = ("llama", "resnet")


def outcome(model, run, device, dtype, compile=lambda it: it):
    """The logits, the loss, all gradients as one vector, and any running statistics."""
    model = copy.deepcopy(model).to(device, dtype).train()
    loss, logits = run(compile(model), device, dtype)
    loss.backward()
    gradients = torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])
    statistics = [it.flatten() for name, it in model.named_buffers() if "running" in name]
    results = [logits, loss, gradients, *([torch.cat(statistics)] if statistics else [])]
    return [it.detach().double().cpu() for it in results]


def errors(found, wanted):
    return [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, wanted, strict=True)]


def made(name):
    """With weights that every type holds exactly."""
    torch.manual_seed(0)
    model, run = MODELS[name]()
    with torch.no_grad():
        for it in model.parameters():
            it.copy_(it.bfloat16())
    return model, run


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.slow] * (it not in QUICK)) for it in MODELS])
def test_a_model_trains_as_in_eager(name, home):
    (model, run), reports = made(name), []

    def compile(model):
        function, found = compiled(model, home)
        reports.append(found)
        return function

    found = outcome(model, run, device_of(home), torch.float32, compile)
    assert max(errors(found, outcome(model, run, "cpu", torch.float64))) < 2e-5
    assert {it.kind for it in reports[0]} == {"forward", "backward"}
    heavy = ("a matrix product", "a convolution", "attention", "an empty tensor")
    assert {name for it in reports[0] for name, reason in it.left if reason not in heavy} <= LEFT


@pytest.mark.slow
@pytest.mark.parametrize("home", ["cpu", CUDA])
@pytest.mark.parametrize("name", MODELS)
def test_in_bf16_the_error_is_near_inductors(name, home, record_property):
    model, run = made(name)
    wanted = outcome(model, run, "cpu", torch.float64)
    ours = errors(outcome(model, run, home, torch.bfloat16, lambda it: compiled(it, home)[0]), wanted)
    torch.compiler.reset()
    theirs = errors(outcome(model, run, home, torch.bfloat16, torch.compile), wanted)
    record_property("errors", (ours, theirs))
    # The loss is one number, whose error is a matter of luck below its last place.
    theirs[1] = max(theirs[1], 2**-8)
    assert all(mine <= 1.5 * other for mine, other in zip(ours, theirs))
