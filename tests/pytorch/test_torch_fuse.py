"""opgen.torch.fuse, and what is particular to the norms, cross-entropy, top-k and running sums."""

import copy
import io
import pickle

import numpy as np
import pytest

import opgen

torch = pytest.importorskip("torch")
testing = pytest.importorskip("torch._dynamo.testing")
ours = pytest.importorskip("opgen.torch")
compile_graph = pytest.importorskip("opgen_runtime.torch._backend").compile_graph
F = torch.nn.functional


def norm(x, w, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w


NORM = ours.fuse(norm)


def theirs(x, w, eps=1e-5):
    return F.rms_norm(x, w.shape, w, eps)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def arguments(place, rows=3, length=5):
    floats = {"dtype": torch.float64, "device": place, "requires_grad": True}
    return torch.randn(rows, length, **floats), torch.randn(length, **floats)


def assert_alike(function, model, inputs):
    got, expected = function(*inputs), model(*inputs)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, dy)) for y in (got, expected)))


def test_first_and_second_derivatives(place):
    assert_alike(ours.fuse(opgen.fuse(norm)), theirs, arguments(place))
    assert torch.autograd.gradcheck(NORM, arguments(place))
    assert torch.autograd.gradgradcheck(NORM, arguments(place))


@pytest.mark.parametrize("is_dispatched", [False, True])
def test_a_second_derivative_where_a_cotangent_is_zero(is_dispatched):
    function, x = ours.fuse(lambda v: np.square(np.sin(v))), torch.zeros(2, requires_grad=True)
    y = (torch.fx.experimental.proxy_tensor.make_fx(lambda v: function(v))(x) if is_dispatched else function)(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [2, 2]


def test_the_second_derivative_of_a_product_is_refused():
    x = torch.zeros(2, requires_grad=True)
    (first,) = torch.autograd.grad(ours.fuse(np.prod)(x), x, create_graph=True)
    with pytest.raises(opgen.Unimplemented, match="second derivative"):
        first.sum().backward()


def test_opcheck(place):
    x, w = arguments(place)
    text = "x0 / sqrt(mean(x0 * x0, 1, keepdims=True) + 1e-5) * x1, sum(x0, 0, keepdims=True)"
    results = torch.library.opcheck(torch.ops.opgen.fused, ([x, w], text, "", "float64=0 float64:2", [1, 5]))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: torch.compile(it, fullgraph=True, backend="aot_eager")])
def test_nested_arguments_and_results(place, wrap):
    @ours.fuse
    def function(pair, *, scale):
        x, w = pair
        return x.argmax(-1), (x * w * scale + np.arange(5), None, x.sum(0))

    x, w = arguments(place)
    at, (y, nothing, _) = wrap(lambda x, w: function((x, w), scale=2))(x, w.detach())
    assert nothing is None and torch.equal(at, x.argmax(-1))
    torch.testing.assert_close(y, x * w * 2 + torch.arange(5, device=place))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (2 * w).expand(3, 5))


def test_the_gradient_is_that_of_the_call_that_was_made():
    factor, x = 3, torch.ones(2, requires_grad=True)
    y = ours.fuse(lambda v: v * factor)(x)
    factor = 5
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", compile_graph])
def test_one_compiled_graph_serves_other_extents(place, backend):
    compiled = torch.compile(lambda x, w: NORM(x, w, eps=0.1) + ours.fuse(norm)(x, w), fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):
        for rows in (3, 4, 6, 7):
            assert_alike(compiled, lambda x, w: theirs(x, w, 0.1) + theirs(x, w), arguments(place, rows))


@pytest.mark.parametrize(
    ("source", "graphs"),
    [
        (lambda x, y: (x[::2] * 2, x[1:, None] * y), 1),
        (lambda x, y: (x[:5] * 2,), 1),
        (lambda x, y: (x[:3] * 2 if len(x) > 8 else x * 3,), 2),
        (lambda x, y: (sum(x[n] for n in range(len(x))) * y,), 4),
    ],
)
def test_a_result_follows_the_extents_and_only_a_branch_compiles_anew(place, source, graphs):
    function, counter = ours.fuse(source), testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, y: function(x, y), fullgraph=True, dynamic=True, backend=counter)
    for lengths in ((10, 4), (13, 6), (7, 7), (6, 9)):
        x, y = (torch.randn(it, device=place) for it in lengths)
        torch.testing.assert_close(compiled(x, y), source(x, y))
    assert counter.frame_count == graphs


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = ours.fuse(lambda x, w: norm(x, w) + np.arange(5) * 0)

    def forward(self, x, w):
        return self.norm(x, w)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_the_function_as_text(strict):
    torch.export.save(torch.export.export(Model(), arguments("cpu"), strict=strict), file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file)
    (call,) = (it for it in loaded.graph.nodes if it.target is torch.ops.opgen.fused.default)
    assert "sqrt(" in call.args[1]
    assert_alike(loaded.module(), theirs, arguments("cpu"))


def test_pickles_and_copies():
    for model in (Model(), torch.fx.symbolic_trace(Model()), NORM):
        assert_alike(pickle.loads(pickle.dumps(copy.deepcopy(model))), theirs, arguments("cpu"))


def test_autocast(place):
    x, labels = torch.randn(3, 5, device=place, requires_grad=True), torch.tensor([4, 0, 1], device=place)
    w = torch.randn(5, device=place, requires_grad=True)
    results = []
    for function, layers in ((theirs, torch.nn), (NORM, ours)):
        with torch.autocast(place, torch.bfloat16):
            hidden = layers.LayerNorm(5, device=place)(x @ torch.eye(5, device=place))
            loss = layers.CrossEntropyLoss()(function(hidden.float(), w) @ torch.eye(5, device=place), labels)
        results.append((hidden, loss, *torch.autograd.grad(loss, (x, w))))
    torch.testing.assert_close(*results, rtol=2**-5, atol=2**-7)


def test_it_is_plain_numpy_inside_another_fused_function():
    x, w = arguments("cpu")
    assert_alike(ours.fuse(lambda x, w: NORM(x, w)), theirs, (x, w))
    assert NORM(x.to("meta"), w.to("meta")).is_meta


def test_errors():
    x, w = arguments("cpu")
    with pytest.raises(opgen.InvalidArgument, match=r"captured.* requires grad"):
        ours.fuse(lambda v: v * w)(x)
    with pytest.raises(opgen.InvalidArgument, match="at least one tensor"):
        NORM(np.ones(3), 2)
    with pytest.raises(opgen.Unimplemented, match="forward-mode"):
        torch.func.jvp(NORM, (x, w), (x, w))
    with pytest.raises(opgen.InvalidArgument, match=r"must end in \(4,\)"):
        ours.LayerNorm(4, elementwise_affine=False)(x)
    with pytest.raises(opgen.Unimplemented, match="class weights"):
        ours.cross_entropy(x, [0, 1, 2], w).backward()


def test_top_k_and_cumsum_agree_with_torch(place):
    x, _ = arguments(place)
    assert_alike(lambda x: ours.top_k(x, 2).values, lambda x: x.topk(2).values, [x])
    assert_alike(lambda x: ours.cumsum(x, dim=0), lambda x: x.cumsum(0), [x])
    torch.testing.assert_close(ours.cumsum(x > 0, None), (x > 0).flatten().cumsum(0))


def test_rms_norm_takes_the_default_eps_that_torch_does():
    x = torch.full((2, 5), 1e-3, dtype=torch.bfloat16)
    torch.testing.assert_close(*(it.RMSNorm(5, dtype=x.dtype)(x) for it in (ours, torch.nn)))
