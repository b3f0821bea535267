"""The option `check`, which compares each region with eager."""

import inspect

import numpy as np
import pytest
from compiling import HOMES, compiled, device_of, torch

import opgen
from opgen_runtime.torch._backend.aten import TRANSLATIONS
from opgen_runtime.torch._backend.regions import Region


class Wave(torch.nn.Module):
    def forward(self, x):
        return x.sin()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.wave = torch.nn.Linear(8, 8), Wave()

    def forward(self, x):
        return self.wave(self.linear(x) * 2) + 1


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        return self.layers[1](self.layers[0](x))


def line_of(module):
    return f"{__file__}:{inspect.getsourcelines(module.forward)[1] + 1}"


@pytest.mark.parametrize("name, kind", [("sin", "forward"), ("cos", "backward")])
def test_a_wrong_translation_is_named_with_its_module_and_line(name, kind, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, getattr(torch.ops.aten, name).default, lambda site, x: np.tanh(x))
    with pytest.raises(opgen.OpgenError, match=f"differs from eager in .* of the {kind} graph") as error:
        compiled(Model(), "evaluator", check=True)[0](torch.randn(4, 8)).sum().backward()
    assert f"at {line_of(Wave)} in the module layers.{int(kind == 'backward')}.wave (Wave) differs" in str(error.value)


def test_a_wrong_kernel_is_found_in_the_layer_and_the_call_in_which_it_shows(monkeypatch):
    compute, calls = Region.compute, []

    def spoilt(self, *arguments):
        def run(*tensors):
            calls.append(results := compute(self, *arguments)(*tensors))
            results[0][1, 2] += 0.01 * (len(calls) == 4)
            return results

        return run

    monkeypatch.setattr(Region, "compute", spoilt)
    model = compiled(Model(), "evaluator", check=True)[0]
    with torch.no_grad():
        model(torch.randn(4, 8))
        with pytest.raises(opgen.OpgenError, match=r"layers.1 \(Layer\) differs from eager in 1 of 32 .* at \[1, 2\]"):
            model(torch.randn(4, 8))


def hanging_on_roundings(x, w):
    normed = torch.nn.functional.layer_norm(x + 100, x.shape[-1:])
    steps = (normed.float() * 3e4).round().long(), (x * w * 1.1 + 0.3 > w).sum(-1), (x * w).softmax(-1).argmax(-1)
    x.mul_(w)
    return *steps, x.round().topk(5).indices, (x * w - x * 1.001 * w).sum(0), (x * 1e4).exp(), (x - 9).log()


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.slow_cases("float32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_hangs_on_a_rounding_or_a_tie_is_no_fault(home, dtype):
    torch.manual_seed(0)
    arguments = [torch.randn(64, 200, dtype=dtype, device=device_of(home)) for _ in range(2)]
    wanted = hanging_on_roundings(*(it.clone() for it in arguments))
    found = compiled(hanging_on_roundings, home, check=True)[0](*arguments)
    assert not torch.equal(found[0], wanted[0])
