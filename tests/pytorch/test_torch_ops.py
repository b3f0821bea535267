"""opgen.torch: custom ops, their gradients, the modules and the example."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import opgen

torch = pytest.importorskip("torch")
ours = pytest.importorskip("opgen.torch")
F = torch.nn.functional
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode

# An op's name, then a shape for each tensor or a list of labels, then its other arguments.
CALLS = [
    ("softmax", [(3, 5)], []),
    ("softmax", [(3, 5)], [0]),
    ("log_softmax", [(3, 5)], [1]),
    ("softmax_backward", [(3, 5), (3, 5)], []),
    ("log_softmax_backward", [(3, 5), (3, 5)], [1]),
    *(("prelu", [(2, 3, 4), weights], []) for weights in [(3,), (), (1, 3, 4)]),
    *(("prelu_backward", [(2, 3, 4), weights, (2, 3, 4)], []) for weights in [(3,), (), (1, 3, 4)]),
    *(("soft_margin_loss", [(3, 5), (3, 5)], [reduction]) for reduction in ["none", "sum", "mean"]),
    ("soft_margin_loss_backward", [(3, 5), (3, 5), (3, 5)], ["none"]),
    ("soft_margin_loss_backward", [(3, 5), (3, 5), ()], []),
    ("max", [(3, 5)], []),
    ("min", [(3, 5)], [0, True]),
    ("argmax", [(3, 5)], [1, True]),
    ("argmin", [(3, 5)], [0]),
    ("rms_norm", [(3, 5), (5,)], []),
    ("rms_norm_backward", [(3, 5), (5,), (3, 5)], [0.1]),
    ("layer_norm", [(3, 5), (5,), (5,)], [0.1]),
    ("layer_norm_backward", [(3, 5), (5,), (3, 5)], []),
    ("cross_entropy", [(3, 5), [4, -100, 0]], []),
    ("cross_entropy_backward", [(3, 5), [4, -100, 0], ()], []),
    ("top_k", [(3, 5)], [2]),
    ("cumsum", [(3, 5)], [0]),
]
every_call = pytest.mark.parametrize(("name", "shapes", "options"), CALLS, ids=lambda it: str(it).replace(" ", ""))


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    torch.manual_seed(0)
    return request.param


def tensors(shapes, place):
    floats = {"dtype": torch.float64, "device": place, "requires_grad": True}
    return [torch.tensor(it, device=place) if isinstance(it, list) else torch.randn(it, **floats) for it in shapes]


def test_every_op_is_tried():
    assert {call[0] for call in CALLS} == {name for name in ours.__all__ if name.islower()} - {"elementwise", "fuse"}


@pytest.mark.slow_cases(but="-(softmax|prelu|layer_norm|max)-")
@every_call
def test_opcheck(place, name, shapes, options):
    results = torch.library.opcheck(getattr(torch.ops.opgen, name), (*tensors(shapes, place), *options))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_with_strided_tensors(place):
    x = torch.randn(5, 6, dtype=torch.float64, device=place).T[::2].requires_grad_()
    for op in (torch.ops.opgen.softmax, torch.ops.opgen.max):
        assert set(torch.library.opcheck(op, (x, 1)).values()) == {"SUCCESS"}


@pytest.mark.slow_cases(but="-(softmax|prelu|layer_norm|cross_entropy)-")
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [pytest.param(*it, marks=[pytest.mark.slow] * it[0].endswith("norm_backward")) for it in CALLS],
    ids=lambda it: str(it).replace(" ", ""),
)
def test_first_and_second_derivatives(place, name, shapes, options):
    def function(*arguments):
        return getattr(ours, name)(*arguments, *options)

    assert torch.autograd.gradcheck(function, tensors(shapes, place))
    assert name.startswith("arg") or torch.autograd.gradgradcheck(function, tensors(shapes, place), fast_mode=True)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_extremes_agree_with_torch(place, name):
    (x,) = tensors([(3, 5)], place)
    for keepdim in (False, True):
        torch.testing.assert_close(getattr(ours, name)(x, dim=0, keepdim=keepdim), getattr(torch, name)(x, 0, keepdim))


@pytest.mark.slow_cases(but="arguments(0|3|6|9|12|15|17)-")
@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:size_average")
@pytest.mark.parametrize(
    ("name", "arguments", "shapes"),
    [
        ("PReLU", {"num_parameters": 3, "init": -0.5}, [(2, 3, 4)]),
        ("PReLU", {"num_parameters": 3}, [(2, 3, 1, 2, 1, 2)]),
        ("PReLU", {}, [(7,)]),
        ("PReLU", {}, [()]),
        ("PReLU", {}, [(0, 3)]),
        ("Softmax", {"dim": 0}, [(3, 5)]),
        ("Softmax", {}, [(2, 3, 4)]),
        ("Softmax", {"dim": 0}, [()]),
        ("LogSoftmax", {}, [(3, 5)]),
        ("RMSNorm", {"normalized_shape": 5}, [(3, 5)]),
        ("RMSNorm", {"normalized_shape": (2, 3), "eps": 0.1, "elementwise_affine": False}, [(3, 2, 3)]),
        ("LayerNorm", {"normalized_shape": (2, 3), "eps": 0.1}, [(3, 2, 3)]),
        ("LayerNorm", {"normalized_shape": 5, "bias": False}, [(3, 5)]),
        ("CrossEntropyLoss", {}, [(3, 5), [4, -100, 0]]),
        ("CrossEntropyLoss", {"weight": torch.ones(3), "ignore_index": 1}, [(2, 3, 3), [[0, 1, 2], [2, 2, 0]]]),
        ("CrossEntropyLoss", {"weight": torch.ones(5), "label_smoothing": 0.2}, [(3, 5), (3, 5)]),
        ("SoftMarginLoss", {}, [(3, 5), (3, 5)]),
        ("SoftMarginLoss", {"reduce": False}, [(3, 5), (5,)]),
    ],
)
def test_modules_replace_torchs(place, name, arguments, shapes):
    theirs, mine = (getattr(layers, name)(**arguments).to(place, torch.float64) for layers in (torch.nn, ours))
    mine.load_state_dict({key: value.normal_() for key, value in theirs.state_dict().items()})
    x, *others = tensors(shapes, place)
    inputs = [x, *(it.detach() for it in others)]
    expected, y = theirs(*inputs), mine(*inputs)
    dy = torch.randn_like(y)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        torch.autograd.grad(y, [x, *mine.parameters()], dy),
        torch.autograd.grad(expected, [x, *theirs.parameters()], dy),
    )


def test_numbers_and_other_types_as_arguments(place):
    x = torch.randn(3, 5, device=place)
    torch.testing.assert_close(ours.prelu(x, 0.1), F.leaky_relu(x, 0.1))
    for target in (x.sign().long(), x.double()):
        torch.testing.assert_close(ours.soft_margin_loss(x, target), F.soft_margin_loss(x, target.float()))
    torch.testing.assert_close(ours.soft_margin_loss_backward(x, x, 2.0, "sum"), -2 * x * torch.sigmoid(-x * x))


def test_python_numbers_stand_for_tensors(place):
    x = torch.randn(3, 5, device=place)
    torch.testing.assert_close(ours.soft_margin_loss(x, 1), F.soft_margin_loss(x, torch.ones_like(x)))
    torch.testing.assert_close(ours.prelu(-2, x[0, 0]), -2 * x[0, 0])
    torch.testing.assert_close(ours.prelu(x, [1, 2, 3, 4, 5]), F.prelu(x, x.new_tensor([1, 2, 3, 4, 5])))
    torch.testing.assert_close(ours.softmax([1, 2, 3]), torch.tensor([1.0, 2, 3]).softmax(0))
    torch.testing.assert_close(ours.softmax_backward(x, 1.0), ours.softmax_backward(x, torch.ones_like(x)))


@pytest.mark.parametrize("axes", [None, (0, 2)])
def test_several_axes_and_named_results(place, axes):
    (x,) = tensors([(3, 2, 5)], place)
    dims = axes or (0, 1, 2)
    torch.testing.assert_close(ours.softmax(x, dim=axes), x.exp() / x.exp().sum(dims, keepdim=True))
    torch.testing.assert_close(ours.max(x, axes, keepdim=True).values, x.amax(dims, keepdim=True))
    torch.testing.assert_close(ours.max(x, axes).indices, opgen.argmax(x.detach(), axes))


def test_the_dispatcher_is_used_only_when_something_listens(place, monkeypatch):
    (x,), seen = tensors([(3, 5)], place), []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    with Listening():
        y = ours.softmax(x)
    assert torch.ops.opgen.softmax.default in seen
    assert ours.softmax(x.to("meta")).is_meta and GATED(x.to("meta"), 2.0).is_meta
    torch.testing.assert_close(torch.vmap(ours.softmax)(x.detach()), y)
    (rows,) = torch.autograd.grad(ours.softmax(x), x, torch.ones_like(x)[None], is_grads_batched=True)
    torch.testing.assert_close(rows, torch.zeros_like(rows))
    monkeypatch.setattr(torch.library.CustomOpDef, "__call__", None)
    assert torch.equal(ours.softmax(x), y)
    ours.softmax(GATED(x, x)).sum().backward()


def test_autocast(place):
    x, weights = torch.randn(3, 5, device=place).bfloat16(), torch.tensor([0.25], device=place, requires_grad=True)
    results = []
    for layers in (F, ours):
        with torch.autocast(place, torch.bfloat16):
            loss = layers.soft_margin_loss(layers.softmax(layers.prelu(x, weights), -1), x.float().sign())
        results.append((loss, *torch.autograd.grad(loss, weights)))
    torch.testing.assert_close(*results, rtol=2**-6, atol=1e-4)


def test_bad_arguments_raise_our_errors(place):
    for function in (ours.softmax, ours.max):
        with pytest.raises(opgen.InvalidArgument, match="axis 2"):
            function(torch.ones(3, 5, device=place), 2)


def test_forward_mode_is_refused_rather_than_zero(place):
    x, forward = torch.ones(3, 5, device=place), torch.autograd.forward_ad
    with pytest.raises(opgen.Unimplemented, match="forward-mode"):
        torch.func.jvp(ours.softmax, (x,), (x,))
    with pytest.raises(opgen.Unimplemented, match="forward-mode"), forward.dual_level():
        opgen.softmax(forward.make_dual(x, x))


GATED = ours.elementwise(
    lambda x, g: x * np.tanh(g), lambda dy, x, g: dy * np.tanh(g), lambda dy, x, g: dy * x / np.cosh(g) ** 2
)


def test_elementwise(place):
    x, g = tensors([(3, 5), (5,)], place)
    torch.testing.assert_close(GATED(x, g), x * g.tanh())
    assert torch.autograd.gradcheck(GATED, (x, g))
    text = "x0 * tanh(x1)\nx0 * tanh(x2)\nx0 * x1 / cosh(x2) ** 2"
    assert set(torch.library.opcheck(torch.ops.opgen.transform, ([x, g], text, 0, x.dtype)).values()) == {"SUCCESS"}
    compiled = torch.compile(GATED, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(it(x, g).sum(), (x, g)) for it in (compiled, GATED)))


def test_elementwise_takes_numbers(place):
    (x,) = tensors([(3, 5)], place)

    def function(v, number):
        return GATED(number, v) + GATED(v, 2)

    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        for number in (0.5, 3.0):
            y, expected = run(x, number), number * x.tanh() + x * np.tanh(2)
            torch.testing.assert_close(y, expected)
            torch.testing.assert_close(*(torch.autograd.grad(it.sum(), x) for it in (y, expected)))


def test_a_compiled_elementwise_sees_what_it_captures_change(place):
    x, factor = torch.ones(2, device=place), 3
    scaled = ours.elementwise(lambda v: v * factor)
    compiled = torch.compile(lambda v: scaled(v), fullgraph=True, backend="aot_eager")
    assert compiled(x).tolist() == [3, 3]
    factor = 5
    assert compiled(x).tolist() == scaled(x).tolist() == [5, 5]


def test_elementwise_without_gradients(place):
    (x,) = tensors([(3, 5)], place)
    torch.testing.assert_close(ours.elementwise(lambda v: v > 0)(x), x > 0)
    with pytest.raises(opgen.InvalidArgument, match="no gradient"):
        ours.elementwise(lambda v: v * 2)(x).sum().backward()
    with pytest.raises(opgen.InvalidArgument, match="one number"):
        ours.elementwise(lambda v: (v, v))(x)


class Model(torch.nn.Module):
    def __init__(self, layers, functions):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 5), layers.PReLU(5), layers.Softmax(0), layers.LogSoftmax(1))
        self.loss, self.functions = layers.SoftMarginLoss(), functions

    def forward(self, x, target):
        y = self.body(x)
        return self.loss(y, target) + self.functions.max(y, 1)[0].sum(), self.functions.argmin(y, 0)


@pytest.mark.slow_cases()
def test_a_model_compiles_as_one_graph(place):
    theirs, mine = (Model(*it).to(place, torch.float64) for it in [(torch.nn, torch), (ours, ours)])
    compiled = torch.compile(mine, fullgraph=True, dynamic=True)
    for rows in (3, 7):
        inputs = [it.detach() for it in tensors([(rows, 4), (rows, 5)], place)]
        expected, results = theirs(*inputs), compiled(*inputs)
        torch.testing.assert_close(results, expected)
        torch.testing.assert_close(
            torch.autograd.grad(results[0], list(mine.parameters())),
            torch.autograd.grad(expected[0], list(theirs.parameters())),
        )


def test_the_example_learns_as_torch_does(place, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(sys, "argv", ["example", "--device", place])
    assert runpy.run_path(str(Path(__file__).parents[2] / "examples/train_breast_cancer.py"))["main"]() == 0
    assert float(capsys.readouterr().out.split("accuracy ")[1][:5]) > 0.97
