"""Tables that a model for a GPU makes on the CPU. Without a GPU, the CPU stands in for it."""

import pytest
from compiling import HOMES, compiled, device_of, torch

from opgen_runtime.torch._backend import constants

pytestmark = pytest.mark.slow_cases("evaluator")


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(constants, "_has_gpu", lambda module: True)


def with_positions(x, table):
    places = torch.arange(len(x))
    distances = torch.zeros(len(x), len(x), dtype=torch.int64)
    distances[1:] = (places[:, None] - places).sort(descending=True).values[1:]
    scale, ramp = torch.tensor(3.0).sqrt(), torch.linspace(0, 1, len(x)).cumprod(0).to(x.device)
    return x / scale + table[distances] + ramp


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("trains", [False, True])
def test_they_are_made_once(home, trains):
    ours, reports = compiled(with_positions, home, check=True)
    for _ in range(2):
        tensors = [torch.randn(it, device=device_of(home), requires_grad=trains) for it in ((6, 6), 11)]
        results = [[y := it(*tensors)] for it in (ours, with_positions)]
        for own in results if trains else ():
            own += torch.autograd.grad(own[0], tensors, y.detach())
        torch.testing.assert_close(*results)
    assert not reports[0].left


@pytest.mark.parametrize("home", HOMES)
def test_results_stay_fresh_and_draws_stay_random(home):
    def function(x):
        table = torch.arange(6.0) + 1
        return table[2:], table.to(x.device), x + (torch.rand(6) * table).to(x.device)

    ours, x = compiled(function, home)[0], torch.zeros(6, device=device_of(home))
    first = ours(x)
    for it in first[:2]:
        it.zero_()
    second = ours(x)
    assert second[0].tolist() == [3, 4, 5, 6] and second[1].sum() == 21 and not torch.equal(first[2], second[2])
