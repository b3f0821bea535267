"""Forward-mode differentiation and batched gradients, through the back end and through opgen.torch."""

import numpy as np
import pytest

import opgen

torch = pytest.importorskip("torch")
ours = pytest.importorskip("opgen.torch")
compile_graph = pytest.importorskip("opgen_runtime.torch._backend").compile_graph
regions = pytest.importorskip("opgen_runtime.torch._backend.regions")
forward_ad, functional = torch.autograd.forward_ad, torch.autograd.functional

FUSED = ours.fuse(lambda x: np.sin(x))
ELEMENTWISE = ours.elementwise(lambda x: np.sin(x), lambda dy, x: dy * np.cos(x))


@pytest.fixture(params=["cpu", "cuda"])
def x(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    torch.compiler.reset()
    return torch.linspace(-1, 2, 5, device=request.param)


def sine(x):
    return x.sin()


def softmax(x):
    return x.softmax(-1)


def compiled(function, backend=compile_graph):
    return torch.compile(lambda x: function(x), backend=backend)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * 2))).tangent


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_back_end_keeps_tangents(x, requires_grad):
    function = compiled(sine)
    function(x.requires_grad_(requires_grad))
    torch.testing.assert_close(tangent(function, x), tangent(sine, x))


def test_tangents_that_start_in_a_compiled_function(x):
    wanted, making = tangent(sine, x), compiled(lambda x: sine(forward_ad.make_dual(x, x * 2)))
    torch.testing.assert_close(compiled(lambda x: torch.func.jvp(sine, (x,), (x * 2,))[1])(x), wanted)
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(making(x)).tangent, wanted)


def test_a_cotangents_tangent_is_refused(x):
    y = compiled(sine)(x.requires_grad_())
    with pytest.raises(opgen.Unimplemented, match="forward-mode"):
        tangent(lambda dy: torch.autograd.grad(y, x, dy)[0], x.detach())


@pytest.mark.parametrize("function", [ours.softmax, FUSED, ELEMENTWISE], ids=["operator", "fuse", "elementwise"])
def test_opgen_torch_refuses_tangents_wherever_they_start(x, function):
    def jvp(x):
        return torch.func.jvp(function, (x,), (x,))[1]

    y = function(leaf := x.clone().requires_grad_())
    for attempt in (
        lambda: tangent(function, x),
        lambda: tangent(compiled(function), x),
        lambda: tangent(lambda dy: torch.autograd.grad(y, leaf, dy)[0], x),
        lambda: compiled(jvp, "aot_eager")(x),
    ):
        with pytest.raises(Exception, match="no forward-mode"):
            attempt()


WAYS = {
    "back end": lambda x: (compiled(sine), sine),
    "operator": lambda x: (ours.softmax, softmax),
    "fuse": lambda x: (FUSED, sine),
    "elementwise": lambda x: (ELEMENTWISE, sine),
    "compiled fuse": lambda x: (compiled(FUSED), sine),
    "traced fuse": lambda x: (torch.fx.experimental.proxy_tensor.make_fx(lambda x: FUSED(x))(x), sine),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_vectorized_jacobian(x, way):
    function, model = WAYS[way](x)
    wanted = functional.jacobian(model, x)
    torch.testing.assert_close(functional.jacobian(function, x, vectorize=True), wanted)
    if way in ("back end", "compiled fuse"):  # torch refuses its newer vmap for any compiled backward pass.
        return
    y = function(x.requires_grad_())
    rows = torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0])(torch.eye(5, device=x.device))
    torch.testing.assert_close(rows, wanted)


@pytest.mark.parametrize("way", ["operator", "fuse"])
def test_a_vectorized_hessian(x, way):
    found, wanted = (functional.hessian(lambda x, f=f: f(x) @ x, x, vectorize=True) for f in WAYS[way](x))
    torch.testing.assert_close(found, wanted)


def test_vmap_of_a_users_function(x):
    for function in (FUSED, ELEMENTWISE):
        torch.testing.assert_close(torch.vmap(torch.vmap(function), 2)(x.expand(2, 5, 5).mT), x.sin().expand(5, 2, 5))


def test_no_row_of_a_batch_overwrites_what_was_saved(x, monkeypatch):
    monkeypatch.setattr(regions, "LEAST_REUSED_BYTES", 0)

    def function(x):
        return (x[None] @ (x[:, None] * x))[0].sin()

    x.requires_grad_()
    dys = torch.eye(5, device=x.device)
    found, wanted = (torch.autograd.grad(f(x), x, dys, is_grads_batched=True) for f in (compiled(function), function))
    torch.testing.assert_close(found, wanted)
