"""Convolutional models: their layout, pooling, upsampling and group norm."""

import pytest
from compiling import HOMES, compiled, device_of, telling_strides, torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Convolutions(TorchDispatchMode):
    """Notes whether each image that a convolution gets has its channels last."""

    def __init__(self):
        super().__init__()
        self.layouts = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        images = {aten.convolution.default: args[:1], aten.convolution_backward.default: args[:2]}.get(function, ())
        self.layouts += [it.is_contiguous(memory_format=torch.channels_last) for it in images]
        return function(*args, **kwargs or {})


def network(x, w, depthwise, scale):
    first = functional.conv2d(x, w, padding=1)
    y = functional.max_pool2d(functional.group_norm(first, 4, scale, scale).relu(), 3, 2, 1)
    y = functional.conv2d(y, depthwise, padding=1, groups=48) + y
    y = functional.interpolate(functional.avg_pool2d(y, 2), scale_factor=2, mode="bilinear")
    return y, y.view(y.shape[0], -1), y[:, 1:].mT * 2, first.flatten(1).sum(1)


def odd_readers(x, w, depthwise, scale):
    y = functional.conv2d(x, w)
    pried = (y + 1).as_strided((3, 5), (7, 2), 11) * scale[:5]
    z = functional.conv2d(functional.dropout(y), depthwise, groups=48)
    return pried, z, z[1:, ::2], z.permute(0, 2, 3, 1), torch.fft.rfft(z).real, functional.adaptive_max_pool2d(z, 2)


def outcome(function, home, batch=2, size=8):
    torch.manual_seed(0)
    shapes = (batch, 3, size, size), (48, 3, 3, 3), (48, 1, 3, 3), (48,)
    tensors = [torch.randn(it, device=device_of(home), requires_grad=True) for it in shapes]
    results = function(*tensors)
    return *results, *torch.autograd.grad(sum((it * 0.01).sin().sum() for it in results), tensors)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=2e-4, atol=2e-4)
    assert [*map(telling_strides, found)] == [*map(telling_strides, wanted)]
    storages = [[it.untyped_storage().data_ptr() for it in each] for each in (found, wanted)]
    assert [*map(storages[0].index, storages[0])] == [*map(storages[1].index, storages[1])]


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.slow_cases("odd")
@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("function", [network, odd_readers])
def test_convolutions_get_channels_last_and_the_caller_gets_eagers_strides(function, home):
    ours, reports = compiled(function, home, check=True)
    assert_same(outcome(ours, home), outcome(function, home))
    with Convolutions() as seen:
        outcome(ours, home)
    assert seen.layouts == [True] * 6
    assert function is odd_readers or {reason for it in reports for _, reason in it.left} == {"a convolution"}


@pytest.mark.slow
@pytest.mark.parametrize(("side", "trains", "turns"), [(1, False, True), (5, False, False), (1, True, False)])
def test_groups_of_channels_keep_them_first_unless_they_are_a_small_part_of_inference(side, trains, turns):
    def function(x, w, grouped):
        return functional.conv2d(functional.conv2d(x, w).relu(), grouped, groups=6)

    tensors = [torch.randn(it, requires_grad=trains) for it in ((2, 40, 8, 8), (48, 40, 1, 1), (48, 8, side, side))]
    ours = compiled(function, "evaluator")[0]
    assert_same([ours(*tensors)], [function(*tensors)])
    with Convolutions() as seen:
        ours(*tensors)
    assert seen.layouts == [turns] * 2


@pytest.mark.slow
@pytest.mark.parametrize("function", [network, odd_readers])
def test_with_changing_extents(function):
    ours, reports = compiled(function, "evaluator", dynamic=True)
    for extents in ((2, 12), (5, 16)):
        assert_same(outcome(ours, "evaluator", *extents), outcome(function, "evaluator", *extents))
    assert len(reports) == 2 or function is odd_readers


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"size": (9, 30)},
        {"scale_factor": 1.5, "mode": "nearest-exact"},
        {"scale_factor": (2.3, 0.7), "mode": "bicubic", "recompute_scale_factor": True},
        {"scale_factor": 1.05, "mode": "bilinear"},
        {"scale_factor": 16, "mode": "bilinear", "align_corners": True},
        {"size": 1, "mode": "bilinear", "align_corners": True},
        {"size": 3, "mode": "area"},
        {"size": 3, "mode": "bilinear", "antialias": True},
    ],
    ids=str,
)
def test_interpolation(options):
    def function(x, *others):
        return (functional.interpolate(x.permute(0, 3, 1, 2), **options), *(it * 2 for it in others))

    found, wanted = (outcome(it, "cpu") for it in (compiled(function, "evaluator")[0], function))
    torch.testing.assert_close(found, wanted)
    assert telling_strides(found[0]) == telling_strides(wanted[0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_factor_that_torch_may_disregard_stays_with_it(layout):
    def function(x):
        return functional.interpolate(x, scale_factor=2.01)

    x = torch.randn(1, 4, 90, 90).contiguous(memory_format=layout)
    assert torch.equal(compiled(function, "evaluator")[0](x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(4, 5), (8, 5)], ids=str)
def test_an_infinity_does_not_spread_along_an_axis_that_keeps_its_size(size):
    def function(x):
        return functional.interpolate(x, size, mode="bilinear").isfinite()

    x = torch.randn(1, 1, 4, 5)
    x[0, 0, 1, 2] = -torch.inf
    assert torch.equal(compiled(function, "evaluator")[0](x), function(x))


@pytest.mark.slow
def test_group_norm_is_one_kernel():
    ours, reports = compiled(lambda x, w: functional.silu(functional.group_norm(x, 4, w, w)), "evaluator")
    ours(torch.randn(64, 16, 9, 9), torch.randn(16))
    assert (reports[0].kernels, reports[0].left) == (1, {})


@pytest.mark.slow
def test_under_a_checkpoint_under_autocast_and_without_gradients():
    def saving_memory(*tensors):
        return torch.utils.checkpoint.checkpoint(network, *tensors, use_reentrant=False)

    assert_same(outcome(compiled(saving_memory, "evaluator")[0], "cpu"), outcome(network, "cpu"))
    tensors = [it.detach() for it in outcome(network, "cpu")[-4:]]
    with torch.autocast("cpu"):
        found, wanted = compiled(network, "evaluator", check=True)[0](*tensors), network(*tensors)
    assert [(it.dtype, telling_strides(it)) for it in found] == [(it.dtype, telling_strides(it)) for it in wanted]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("home", HOMES)
def test_a_transposed_stream_lies_in_rows_but_its_results_have_eagers_strides(home, dynamic):
    def layers(channels, weight):
        x = channels.transpose(1, 2) + 1
        for _ in range(2):
            x = x + torch.nn.functional.layer_norm(x, (16,)) @ weight
        return x, x.transpose(1, 2).view(len(x), -1)

    torch.manual_seed(0)
    given = [torch.randn(it, device=device_of(home), requires_grad=True) for it in ((2, 16, 10), (16, 16))]
    steps = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda it: steps.add((it.shape, it.stride(-1))) or it, lambda it: it):
        found = compiled(layers, home, dynamic)[0](*given)
    assert {step for shape, step in steps if shape == (2, 10, 16)} == {1}
    torch.testing.assert_close(found, wanted := layers(*given), check_stride=True)
    gradients = (torch.autograd.grad(it[0].sin().sum(), given) for it in (found, wanted))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("batch", "kernels"), [(4, 1), (2048, 2)])
@pytest.mark.parametrize("home", HOMES[1:])
def test_a_costly_table_is_stored_only_for_a_large_batch(home, batch, kernels):
    def biased(x, angles):
        return x + torch.sin(angles) * torch.cos(angles)

    x, angles = torch.randn(batch, 4096, device=home), torch.randn(4096, device=home)
    function, reports = compiled(biased, home)
    torch.testing.assert_close(function(x, angles), biased(x, angles))
    assert reports[0].kernels == kernels


@pytest.mark.parametrize("settings", [{"size": (2, 2)}, {"scale_factor": 1.7}], ids=str)
def test_an_image_of_bytes_is_rounded_as_in_eager(settings):
    def resized(x):
        return functional.interpolate(x, mode="bilinear", **settings) + 1

    image = torch.randint(200, (2, 3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(compiled(resized, "evaluator")[0](image), resized(image))


def with_biases(x, w, depthwise, scale):
    y = functional.conv2d(x, w, scale, padding=1)
    z = functional.conv_transpose2d(y.relu(), depthwise, scale * 2, groups=48)
    line = functional.conv1d(z.flatten(2), depthwise.flatten(2), scale, groups=48)
    return y, z.sum(1), line, functional.conv2d(x.detach(), w.detach(), scale).tanh()


@pytest.mark.slow_cases("evaluator")
@pytest.mark.parametrize("home", HOMES)
def test_biases_join_the_regions_beside_their_convolutions(home):
    class Biases(Convolutions):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.layouts += [args[2] is not None] if function is aten.convolution.default else []
            self.layouts += [args[-1][2]] if function is aten.convolution_backward.default else []
            return function(*args, **kwargs or {})

    ours, _ = compiled(with_biases, home, check=True)
    assert_same(outcome(ours, home), outcome(with_biases, home))
    with Biases() as seen:
        outcome(ours, home)
    assert seen.layouts == [False, False, True] + [False] * 4  # No region reads the third.


@pytest.mark.slow
def test_tokens_that_are_upsampled_as_an_image_take_one_kernel():
    def function(tokens):
        return functional.interpolate(tokens.mT.unflatten(2, (8, 8)), size=(32, 32), mode="bilinear")

    (ours, reports), tokens = compiled(function, "evaluator"), torch.randn(2, 64, 48)
    torch.testing.assert_close(ours(tokens), function(tokens))
    assert reports[0].kernels == 1


@pytest.mark.slow
def test_a_norm_reads_what_was_pooled_from_memory():
    def function(x):
        return functional.group_norm(functional.avg_pool2d(x, 3, 1, 1) - x, 1)

    (ours, reports), x = compiled(function, "evaluator"), torch.randn(2, 8, 9, 9)
    torch.testing.assert_close(ours(x), function(x))
    assert reports[0].kernels == 2
