"""The kinds of program on which back ends have gone silently wrong, each against eager."""

import itertools

import pytest
from compiling import CUDA, HOMES, compiled, device_of, on_gpu, telling_strides, torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opgen
from opgen_runtime.torch._backend import padding, regions, staggering
from opgen_runtime.torch._backend.aten import TRANSLATIONS

everywhere = pytest.mark.parametrize("home", HOMES)
on_kernels = pytest.mark.parametrize("home", ["cpu", CUDA])


def randoms(home, *shapes, **options):
    return [torch.randn(shape, device=device_of(home), **options) for shape in shapes]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def aliases(tensors):
    places = [it.untyped_storage().data_ptr() for it in tensors]
    return [places.index(it) for it in places]


def agree(function, ours, make, **tolerances):
    """In results, their strides, what they alias, and what becomes of the inputs."""
    outcomes = []
    for each in (ours, function):
        torch.manual_seed(1)
        arguments = make()
        outcomes.append([it for it in (*listed(each(*arguments)), *arguments) if isinstance(it, torch.Tensor)])
    torch.testing.assert_close(*outcomes, equal_nan=True, **tolerances)
    assert [*map(telling_strides, outcomes[0])] == [*map(telling_strides, outcomes[1])]
    assert aliases([it for it in outcomes[0] if it.numel()]) == aliases([it for it in outcomes[1] if it.numel()])


def changed_once(x, y):
    before = x * 2
    x.add_(y)
    return before + 1, x * 3


def changed_twice(x, y):
    x.mul_(2)
    between = x.clone()
    x[1:].sub_(y[:-1])
    return between, x.sum(0)


def swapped(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old


def aliased(x, y):
    total = x + y
    return x, x.t(), total, total[1], total.view(-1), total


def not_aliased(x, y):
    return x.clone(), x + y, x + y, x * 1, (x + y).t(), torch.cat([x]), x.to(x.dtype, copy=True), x.sum(0), x.sum(0)


def strided(x, y):
    return (
        x.t() * 2,
        x.t() + y.t(),
        (x.t() + 1).contiguous(),
        x[::2, 1:] - 1,
        y[:1].expand(3, 6).exp(),
        x.t().softmax(0),
    )


def pries(x, y):
    return (x[1:].clone() + 0).as_strided((2, 2), (1, 3), 2) + y[1:].clone().as_strided((2, 2), (1, 3), 2)


def draws(x, y):
    first, second = torch.randn_like(x), torch.randn_like(x)
    torch.rand(3, device=x.device)
    return functional.dropout(x * first, 0.5) + second, torch.rand_like(y) * y, torch.randint_like(y, 9)


def ordered(x, y):
    values, places = (x * 2).topk(3)
    return values.softmax(-1).cumsum(-1), places + 1, (y > 0).cumsum(0), y.topk(2, 0, largest=False).indices


@everywhere
@pytest.mark.parametrize(
    "function", [changed_once, changed_twice, swapped, aliased, not_aliased, strided, pries, draws, ordered]
)
def test_a_function_does_what_it_does_in_eager(function, home):
    ours, reports = compiled(function, home)
    for _ in range(2):
        agree(function, ours, lambda: randoms(home, (4, 6), (4, 6)))
    assert reports[0].regions


@everywhere
def test_inputs_that_share_memory(home):
    ours, _ = compiled(changed_once, home)
    agree(changed_once, ours, lambda: 2 * randoms(home, (4, 6)))


@everywhere
@pytest.mark.parametrize("function", [aliased, not_aliased, strided, draws])
def test_gradients_are_those_of_eager(function, home):
    def with_gradients(function):
        def run(*tensors):
            results = [it for it in function(*tensors) if it.requires_grad]
            return *results, *torch.autograd.grad(sum(it.sin().sum() for it in results), tensors)

        return run

    outcomes = []
    for each in (compiled(function, home)[0], function):
        torch.manual_seed(1)
        outcomes.append(with_gradients(each)(*randoms(home, (4, 6), (4, 6), requires_grad=True)))
    torch.testing.assert_close(*outcomes)
    count = len(outcomes[0]) - 2
    assert aliases(outcomes[0][:count]) == aliases(outcomes[1][:count])


@on_kernels
def test_types_are_promoted_as_in_torch(home):
    def function(small, flags, half, double):
        return (
            *(small + 1.5, small * 100, small / 2, small // -3, small % -3, small.div(-3, rounding_mode="trunc")),
            *(small.sum(), flags.sum(), flags + flags, flags * 2, small.cumsum(0), flags.any(), flags.amax()),
            *(half * double, half + small, half == 0.1, small < 2.5, small.to(torch.uint8) - 200, small.exp()),
            *(torch.where(flags, small, half), torch.cat([flags, small]), (half * 1.001).float().bfloat16().float()),
        )

    def make():
        values = ([-7, -1, 0, 2, 127], torch.int8), ([1, 0, 1, 1, 0], torch.bool), ([0.1, 2, -3, 4, 0], torch.half)
        return [torch.tensor(it, dtype=dtype, device=device_of(home)) for it, dtype in (*values, (1.25, torch.double))]

    agree(function, compiled(function, home)[0], make)


@on_kernels
def test_a_written_conversion_rounds(home):
    ours, _ = compiled(lambda x: x.bfloat16().float() - x, home)
    (x,) = randoms(home, 64)
    assert torch.equal(ours(x), x.bfloat16().float() - x)


@everywhere
def test_dynamic_extents_down_to_one_and_zero(home):
    def function(x, y):
        joined = torch.cat([x[2:], y]) * x.shape[0]
        return joined.softmax(0).t() @ joined, x[2:].sum(0), joined.mean(1) + torch.arange(len(joined), device=x.device)

    ours, reports = compiled(function, home, dynamic=True)
    for rows, more in [(5, 7), (9, 4), (3, 2), (2, 3), (1, 5), (0, 1), (6, 0), (11, 13)]:
        agree(function, ours, lambda: randoms(home, (rows, 8), (more, 8)))  # noqa: B023
        assert rows != 9 or len(reports) == 1


@everywhere
def test_an_index_that_is_a_mask(home):
    def function(x):
        return (x * 2)[x > 0].exp()

    agree(function, compiled(function, home)[0], lambda: randoms(home, (5, 8)))


@everywhere
def test_only_a_growing_cache_is_joined_by_torch(home):
    def function(cache, x):
        longer = torch.cat([cache, x.sum(0, keepdim=True)], -2)
        return longer, torch.cat([cache, x]), torch.cat([cache, x[:1]]).softmax(0)

    ours, reports = compiled(function, home, dynamic=True)
    for length in (5, 6, 7):
        agree(function, ours, lambda: randoms(home, (length, 8), (3, 8)))  # noqa: B023
    (report,) = reports
    assert report.fused["cat"] == 2 and report.left == {("cat", "a cache that grows"): 1}


@on_kernels
def test_a_new_length_compiles_no_kernel(home):
    ours, _ = compiled(lambda x, w: functional.rms_norm(x, w.shape, w) / len(x), home, dynamic=True)
    ours(*randoms(home, (40, 64), 64))
    modules = len(opgen._operators._source._modules)
    x, w = randoms(home, (53, 64), 64)
    torch.testing.assert_close(ours(x, w), functional.rms_norm(x, (64,), w) / 53)
    assert len(opgen._operators._source._modules) == modules


@everywhere
def test_a_float_that_changes(home):
    def function(x, scale):
        return (x * scale).clamp(max=scale) + scale / 3

    ours, _ = compiled(function, home)
    for scale in (0.5, 2.0, -0.0, 3.25, 0.5):
        agree(function, ours, lambda: [*randoms(home, 9), scale])  # noqa: B023


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_scalar_beside_gpu_tensors(dtype):
    def function(x, scale, count):
        return x * scale + count, x / (scale + 1), torch.where(x > scale, x, scale), x * scale.to(x.device)

    ours, reports = compiled(function, "cuda")
    for scale in (0.5, -3.0):
        agree(function, ours, lambda: [*randoms("cuda", 9, dtype=dtype), torch.tensor(scale), torch.tensor(3)])  # noqa: B023
    assert len(reports) == 1 and reports[0].fused["mul"] == 2


@everywhere
def test_an_autocast_region(home):
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            inner = functional.gelu(x @ w)
            normal = functional.layer_norm(inner, (6,)).softmax(-1)
        return inner, normal, x @ w

    agree(function, compiled(function, home)[0], lambda: randoms(home, (4, 6), (6, 6)), atol=0.02, rtol=0.02)


@everywhere
def test_saved_tensors_that_come_back_with_other_strides(home):
    x, w = randoms(home, (4, 6), (6, 4), requires_grad=True)

    def function(x, w):
        return ((x.t() * w).sin() @ x).square().sum()

    with torch.autograd.graph.saved_tensors_hooks(lambda it: it.detach().contiguous(), lambda it: it):
        loss = compiled(function, home)[0](x, w)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), torch.autograd.grad(function(x, w), (x, w)))


@on_kernels
def test_dead_memory_is_reused_unless_autograd_keeps_it(home, monkeypatch):
    monkeypatch.setattr(regions, "LEAST_REUSED_BYTES", 0)
    reuses, overwrite = [], regions._overwrite
    monkeypatch.setattr(regions, "_overwrite", lambda *it: reuses.append(it) or overwrite(*it))
    x, w = randoms(home, (8, 32), (32, 32), requires_grad=True)
    labels = torch.arange(8, device=home)

    def function(x, w):
        return functional.cross_entropy(x @ w, labels)

    ours, wanted = compiled(function, home)[0], torch.autograd.grad(function(x, w), (x, w))
    torch.testing.assert_close(torch.autograd.grad(ours(x, w), (x, w)), wanted)
    assert len(reuses) == 1
    loss = ours(x, w)
    for keeps in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w), retain_graph=keeps), wanted)
    assert len(reuses) == 2


@everywhere
def test_padded_products_give_the_same(home, monkeypatch):
    monkeypatch.setattr(padding, "_LEAST_EXTENT", 4)
    tensors = randoms(home, (16, 8), (13, 8), 13, dtype=torch.bfloat16, requires_grad=True)
    outcomes, (ours, reports) = [], compiled(lambda *it: functional.linear(*it).tanh(), home)
    for each in (ours, lambda *it: functional.linear(*it).tanh()):
        y = each(*tensors)
        outcomes.append([y, *torch.autograd.grad(y.square().sum(), tensors)])
    torch.testing.assert_close(*outcomes, atol=0.05, rtol=0.02)
    assert [it.stride() for it in outcomes[0]] == [it.stride() for it in outcomes[1]]
    assert "addmm" in reports[0].fused  # Its padding.


@on_kernels
def test_a_staggered_product_fills_every_row_and_column(home):
    for rows, columns in itertools.product((3, 8, 45), (5, *range(112, 121), 1001)):
        left, right = (it.round().half() for it in randoms(home, (rows + 1, 16), (columns + 1, 16)))
        found = staggering.staggered_product(left[1:], right[1:].T)
        assert found.is_contiguous() and torch.equal(found.float(), left[1:].float() @ right[1:].float().T)


@everywhere
@pytest.mark.parametrize(("dynamic", "has_bias"), [(False, False), (True, False), (False, True), (True, True)])
def test_returned_logits_are_staggered_and_not_copied(home, dynamic, has_bias, monkeypatch):
    monkeypatch.setattr(padding, "_LEAST_EXTENT", 4)
    shapes = (3, 7, 8), (131, 8), *[131] * has_bias
    x, *weights = (it.round().bfloat16().requires_grad_() for it in randoms(home, *shapes))
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    outcomes, (ours, reports) = [], compiled(lambda *it: functional.linear(*it), home)
    for each in (ours, functional.linear):
        y = each(x, *weights)
        outcomes.append([y, *torch.autograd.grad(y, (x, *weights), y.detach().sign())])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0, check_stride=True)
    assert ("staggered_mm", "a matrix product") in reports[0].left


def test_what_opgen_does_not_know_stays_with_torch():
    def function(x):
        return torch.fft.rfft(x.sort().values * 2).abs().lgamma() + 1, x[x > 0] * 2

    ours, reports = compiled(function, "evaluator")
    agree(function, ours, lambda: randoms("cpu", (4, 6)))
    left = dict(itertools.chain(*(it.left for it in reports)))
    assert left["sort"] == "opgen has no translation" and left["abs"] == "the type torch.complex64"


def test_the_report_counts_operators_and_bytes():
    ours, reports = compiled(lambda x, w: (x.softmax(-1) * 2 + 1) @ w, "evaluator")
    ours(*randoms("cpu", (10, 100), (100, 3)))
    assert repr(reports[0]).splitlines() == [
        "opgen, inference graph: 3 operators in 1 region, as 1 kernel.",
        "They move 8,000 bytes, and save 16,000.",
        "Fused: _softmax, mul, add",
        "Left to torch (a matrix product): mm",
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda table, at: functional.embedding(at, table),
        lambda table, at: table[at],
        lambda table, at: table.index_select(0, at),
        lambda table, at: table.gather(0, at[:, None]),
        lambda table, at: torch.zeros_like(table),
    ],
)
def test_one_operator_saves_nothing_of_what_it_does_not_read(function):
    ours, reports = compiled(function, "evaluator")
    ours(torch.randn(1000, 6), torch.tensor([3]))
    assert reports[0].bytes_unfused == reports[0].bytes_moved


def test_dropout_under_a_checkpoint_repeats_its_mask_and_is_reported():
    ours, reports = compiled(lambda x: checkpoint(functional.dropout, x, use_reentrant=False) * 3, "evaluator")
    y = ours(x := torch.ones(4, 6, requires_grad=True))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert [it.left for it in reports] == [{("native_dropout", "random numbers"): 1}] * 2


def test_a_region_is_traced_once(monkeypatch):
    traces, make = [], regions.Trace
    monkeypatch.setattr(regions, "Trace", lambda *it: traces.append(it) or make(*it))
    compiled(lambda x: x.sin() + 1, "evaluator")[0](torch.ones(3))
    assert len(traces) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_copy_that_realigns_memory_is_kept(dynamic):
    def function(raw, floats):
        pairs = torch.view_as_complex(floats.to(copy=True).view(-1, 2))
        return raw[1:].clone().view(torch.int16) + 1, torch.cat([raw[:-1]]).view(torch.int16) + 1, pairs * 2

    ours, _ = compiled(function, "evaluator", dynamic)
    for start in (0, 1):
        agree(function, ours, lambda: [torch.arange(10).byte()[start:][:9], torch.randn(9)[start:][:8]])  # noqa: B023


def test_a_fault_in_a_translation_names_the_node(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, torch.ops.aten.sin.default, lambda site, x: x[1:])
    with pytest.raises(Exception, match=r"failed to translate the node sin \(aten.sin.default\)"):
        compiled(lambda x: x.sin(), "evaluator")[0](torch.ones(3))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"bundel": "x"}}, "did you mean 'bundle'"),
        ({"options": {"missing": True}}, "'error' or 'eager'"),
        ({"options": {"bundle": "absent.opgen"}}, "absent.opgen"),
        ({"mode": "max-autotune"}, "default and reduce-overhead"),
    ],
)
def test_a_wrong_option_is_named(keywords, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="opgen", **keywords)(torch.ones(3))


@on_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_cuda_graphs_replay_training_and_inference(dynamic):
    from torch._inductor.cudagraph_trees import get_manager

    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU()).cuda()
    ours = torch.compile(model, backend="opgen", mode="reduce-overhead", dynamic=dynamic)
    for rows in (8, 8, 8, 8, 12, 12, 12):
        (x,) = randoms("cuda", (rows, 32))
        found = torch.autograd.grad(ours(x).square().sum(), [*model.parameters()])
        torch.testing.assert_close(
            found, torch.autograd.grad(model(x).square().sum(), [*model.parameters()]), atol=1e-4, rtol=1e-4
        )
        with torch.no_grad():
            torch.testing.assert_close(ours(x), model(x))
    assert any(get_manager(0).roots.values())
