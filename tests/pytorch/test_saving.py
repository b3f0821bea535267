"""Models that hold opgen's functions, saved in one process and run in another; and a bundle's `torch`."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import opgen
import opgen_runtime

torch = pytest.importorskip("torch")
ours = pytest.importorskip("opgen.torch")

BUNDLE = Path(__file__).parents[1] / "data" / "format1.opgen"


class Model(torch.nn.Module):
    def __init__(self, layers, function):
        super().__init__()
        self.function, self.layer, self.softmax = function, layers.PReLU(init=0.5), layers.softmax

    def forward(self, x):
        return self.function(self.layer(x)) + self.softmax(x * 0)


LOAD = f"""
import pickle, sys, torch, opgen.torch
{inspect.getsource(Model)}
sys.modules[{__name__!r}] = sys.modules["__main__"]
others = [opgen.torch.elementwise(lambda v: v + 100, lambda dy, v: dy) for _ in range(50)]
torch.compile(others[0], backend="eager")(torch.ones(2))
models = [
    torch.export.load("model.pt2").module(),
    *([torch.jit.load("traced.pt")] if hasattr(torch.jit, "trace") else []),
    *torch.load("models.pt", weights_only=False),
    *pickle.load(open("models.pickle", "rb")),
]
for model in models:
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([3.5, -2.5], [3, 1.5]), (model, y, x.grad)
"""


def python(script, folder):
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*trace to be incorrect")
def test_whatever_is_saved_names_its_function_by_content(tmp_path):
    model = Model(ours, ours.elementwise(lambda v: v * 3, lambda dy, v: dy * 3))
    x = torch.tensor([1.0, -2.0])
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        torch.jit.trace(model, x).save(tmp_path / "traced.pt")
    models = [copy.deepcopy(model), torch.fx.symbolic_trace(model)]
    torch.save(models, tmp_path / "models.pt")
    (tmp_path / "models.pickle").write_bytes(pickle.dumps(models))
    python(LOAD, tmp_path)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_the_values_that_were_captured(strict):
    x, factor = torch.ones(2), 3
    model = Model(ours, ours.elementwise(lambda v: v * factor))
    exported = torch.export.export(model, (x,), strict=strict).module()
    factor = 5
    assert exported(x).tolist() == [3.5, 3.5]


def test_fx_records_each_function_as_one_node():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.loss = ours.LogSoftmax(), ours.SoftMarginLoss()

        def forward(self, x):
            return self.loss(self.layer(x), 1), ours.max(ours.prelu(x, weights=0.5), dim=0).values

    traced, x = torch.fx.symbolic_trace(Model()), torch.randn(3, 5)
    assert {ours.log_softmax, ours.soft_margin_loss, ours.prelu, ours.max} < {it.target for it in traced.graph.nodes}
    torch.testing.assert_close(traced(x), Model()(x))


def test_layers_that_the_first_release_pickled_still_load():
    assert pickle.loads(b"copgen.torch._modules\nPReLU\n.") is ours.PReLU


def test_a_bundle_serves_its_own_kernels_beside_the_compiler():
    layers, x = opgen_runtime.load(BUNDLE).torch, torch.randn(3, 5)
    assert set(ours.__all__) <= set(dir(layers))
    for softmax in (layers.softmax, torch.compile(layers.Softmax(1), fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(softmax(x), x.softmax(1))
        with pytest.raises(opgen.KernelNotFound, match="f64"):
            softmax(x.double())
    assert type(pickle.loads(pickle.dumps(layers.PReLU()))) is layers.PReLU


def test_an_exported_model_runs_on_a_bundle_without_the_compiler(tmp_path):
    torch.export.save(torch.export.export(ours.Softmax(1), (torch.ones(2, 4),)), tmp_path / "model.pt2")
    script = f"""
import sys, torch, opgen_runtime
opgen_runtime.load({str(BUNDLE)!r}).torch
assert torch.export.load("model.pt2").module()(torch.ones(2, 4)).tolist() == [[0.25] * 4] * 2
assert "opgen" not in sys.modules
"""
    python(script, tmp_path)
