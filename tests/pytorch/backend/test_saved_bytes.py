"""What a backward pass is spared: the zeros of results that nothing differentiates, and wide places of maxima."""

import pytest
from compiling import HOMES, compiled, device_of, torch

unused_results = pytest.importorskip("opgen_runtime.torch._backend.unused_results")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(unused_results, "LEAST_SPARED_BYTES", 0)


def model(x, w):
    """A region reads the cotangent of the logits, and a product that of the last result."""
    logits = x @ w
    return logits.logsumexp(1).mean(), logits, x @ w.flip(0)


def operands(home):
    torch.manual_seed(0)
    return [torch.randn(*it, device=device_of(home), requires_grad=True) for it in ((24, 8), (8, 32))]


def gradients(function, given, used):
    results = function(*given)
    return torch.autograd.grad(sum(results[it].sin().sum() for it in used), given)


@pytest.mark.parametrize("home", HOMES)
def test_any_of_the_results_may_be_differentiated(home):
    function, given = compiled(model, home)[0], operands(home)
    for used in ([0], [1], [2], [0, 1, 2], [0]):
        torch.testing.assert_close(gradients(function, given, used), gradients(model, given, used))


def test_the_zeros_of_unused_logits_are_not_read():
    moved = []
    for used in ([0], [0, 1]):
        function, reports = compiled(model, "evaluator")
        gradients(function, operands("cpu"), used)
        moved.append(reports[-1].bytes_moved)
    assert moved[1] - moved[0] == (24 * 32 - 1) * 4


@pytest.mark.slow
def test_with_open_extents_and_behind_another_back_end():
    earlier = torch.compile(lambda x: (x.sin(), x.cos()), backend="aot_eager")
    for dynamic in (False, True):
        function, (x, w) = compiled(lambda x, w: (x, *model(x, w)), "evaluator", dynamic)[0], operands("cpu")
        found = torch.autograd.grad(function(earlier(x)[0], w)[1], (x, w))
        torch.testing.assert_close(found, torch.autograd.grad(model(x.sin(), w)[0], (x, w)))


@pytest.mark.parametrize(("side", "dtype"), [(12, torch.int16), pytest.param(184, torch.int32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("home", HOMES)
def test_the_places_of_maxima_are_saved_narrow(home, side, dtype):
    def pooled(x):
        return torch.nn.functional.max_pool2d(x, 3, 2, 1)

    x, saved = torch.randn(1, 2, side, side, device=device_of(home), requires_grad=True), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.add(it.dtype) or it, lambda it: it):
        y = compiled(pooled, home)[0](x)
    torch.testing.assert_close(torch.autograd.grad(y, x, y), torch.autograd.grad(pooled(x), x, y))
    assert saved - {torch.float32} == {dtype}
