"""Fused functions as users call them."""

import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from random_graphs import check

import opgen
from opgen._jit import kernel_source, resolve_target
from opgen.compile import compile_module
from opgen_runtime._ops.cases import Planner
from opgen_runtime._ops.fuse import Fused
from opgen_runtime._schedule import default_kernel, geometry_of

layers = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fused_layers.py")))
BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=F32):
    return RANDOM.standard_normal(shape).astype(dtype)


LAYERS = [
    (layers.layer_norm, normal(9, 4096, dtype=BF16), *normal(2, 4096, dtype=BF16)),
    (layers.layer_norm, normal(70, 768, dtype=F16), *normal(2, 768, dtype=F16)),
    (layers.add_and_rms_norm, *normal(2, 5, 5120, dtype=BF16), normal(5120, dtype=BF16)),
    (layers.rms_norm_to_float8, normal(5, 7168, dtype=BF16), normal(7168, dtype=BF16)),
    (layers.to_float8_by_blocks, normal(5, 7168, dtype=BF16)),
    (layers.cross_entropy, normal(3, 128256, dtype=BF16), np.array([0, 77777, 128255])),
    (layers.entropy, normal(64, 18992, dtype=BF16)),
    (layers.masked_softmax, normal(2, 3, 16, 1024, dtype=F16), normal(16, 1024) > 0),
    (layers.rotary_embedding, normal(2, 7, 3, 128, dtype=BF16), *normal(2, 7, 1, 128, dtype=BF16)),
    (layers.swiglu, normal(3, 28672, dtype=BF16)),
    (layers.group_norm_and_silu, normal(2, 320, 16, 16, dtype=F16), *normal(2, 320, dtype=F16)),
    (layers.channel_statistics, normal(8, 28, 28, 64).transpose(0, 3, 1, 2)),
    (layers.adamw, *normal(3, 10_007), abs(normal(10_007))),
]


@pytest.mark.slow_cases("vulkan", but="layer_norm0|cross_entropy|rotary|by_blocks")
@pytest.mark.parametrize("layer", LAYERS, ids=lambda it: it[0].__name__)
def test_a_layer_is_one_kernel_and_right(layer, device):
    function, *inputs = layer
    fused = opgen.fuse(function, device=device)
    plan = fused.explain(*inputs)
    assert len(plan.kernels) == 1 and plan.bytes_moved == plan.bytes_needed
    check(function, inputs, fused(*inputs))


@pytest.mark.slow_cases(but="layer_norm0|rms_norm_to_float8")
@pytest.mark.parametrize("target", ["rocm:gfx942", pytest.param("rocm:gfx1100", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda it: it[0].__name__)
def test_a_layer_compiles_for_rocm(layer, target):
    planner, target = Planner(), resolve_target(target)
    Fused(planner, layer[0])(*layer[1:])
    (problem,) = planner.plan.problems
    assert compile_module(kernel_source(default_kernel(problem.formula, geometry_of(problem), target), target))


def rotated(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: layers.softmax(layers.layer_norm(layers.rms_norm(x, 2), 3, 4)),
        lambda x: layers.rms_norm(x[0], 1) + layers.rms_norm(x[1], 1),
        lambda x: rotated(layers.rms_norm(x, 1), 0.6, 0.8),
        lambda x: layers.rms_norm(rotated(x, 0.6, 0.8), 1).transpose(1, 0, 2),
        lambda x: layers.swiglu(layers.rms_norm(x, 1)),
        lambda x: layers.to_float8(layers.swiglu(x)),
        lambda x: x / x[..., :32].max(-1, keepdims=True),
        lambda x: layers.softmax(x)[..., 1::2],
        lambda x: np.concatenate([rotated(x[..., :32], 0.6, 0.8), x[..., 32:]], -1),
        lambda x: np.concatenate([layers.softmax(x), x.mean(-1, keepdims=True)], -1),
        lambda x: (x.argmax(-1), x.std(-1), np.logaddexp.reduce(x, -1), x[..., 0] - x.min(-1)),
        lambda x: x / x[..., -1:],
        lambda x: layers.softmax(np.concatenate([x, -x[..., :1]], -1))[..., :-1],
        lambda x: x / x[..., 1:].max(-1, keepdims=True) - x[..., :50].std(-1, keepdims=True),
        lambda x: layers.softmax(x.reshape(3, 5, 32, 4).sum(-1)),
        lambda x: layers.softmax(x.swapaxes(1, 2)),
        lambda x: np.take_along_axis(x, x.argmax(-1, keepdims=True), -1),
    ],
    ids=lambda it: f"line{it.__code__.co_firstlineno}",
)
def test_a_row_wise_function_is_one_kernel(function):
    x = normal(3, 5, 128)
    assert len(opgen.fuse(function).explain(x).kernels) == 1
    check(function, [x], opgen.fuse(function)(x))


def test_few_long_rows_are_swept_by_many_workgroups(device):
    x = normal(2, 300_007)
    plan = opgen.fuse(layers.entropy).explain(x)
    assert [it.reductions for it in plan.kernels] == [(("max", "sum"),), (("sum",),)]
    check(layers.entropy, [x], opgen.fuse(layers.entropy, device=device)(x))


def log_sum_exp(x):
    return np.logaddexp.reduce(x, -1)


@pytest.mark.parametrize("padding", [0, 300_000])
def test_logsumexp_of_infinities(padding, device):
    x = F32([[-np.inf, -np.inf], [np.inf, 1], [np.inf, -np.inf], [-np.inf, 3], [np.inf, np.nan], [0, -30]])
    found = opgen.fuse(log_sum_exp)(np.pad(x, ((0, 0), (padding, 0)), constant_values=-np.inf), device=device)
    np.testing.assert_allclose(found, [-np.inf, np.inf, np.inf, 3, np.nan, np.exp(-30)], rtol=1e-5)


def test_a_partial_rotation(device):
    def rotate(x, angles):
        return np.concatenate([rotated(x[:4], np.cos(angles), np.sin(angles)), x[4:]])

    found = opgen.fuse(rotate)(F32([1, 2, 3, 4, 5, 6]), F32([3, 0.3]), device=device)
    np.testing.assert_allclose(found, [-1.413353, 0.7285922, -2.828857, 4.412386, 5, 6], rtol=1e-6)


def test_quantising_a_row_of_zeros(device):
    quantised = opgen.fuse(lambda x: np.rint(x / (np.maximum(abs(x).max(-1, keepdims=True), 1e-10) / 127)))
    assert quantised(F32([[0, 0, 0], [1, -4, 3]]), device=device).tolist() == [[0, 0, 0], [32, -127, 95]]


def test_a_shared_divisor_divides_exactly(device):
    divisors = F32([3, 41, -7, 0, np.inf, 1e-37, 3e38, np.nan])
    x = np.concatenate([np.arange(-50, 50), [-0.0, np.inf, np.nan, 0.5]]).astype(F32)
    with np.errstate(all="ignore"):
        x = x * np.where(np.isfinite(divisors) & (divisors != 0) & (divisors < 1e30), divisors, 1)[:, None]
        wanted = x / divisors[:, None]
    found = opgen.fuse(lambda x, d: x / (x * 0 > 1).sum(-1, F32, keepdims=True, initial=0).clip(d, d))(
        x, divisors[:, None], device=device
    )
    np.testing.assert_allclose(found, wanted, rtol=2e-7, atol=2e-38)
    assert (found[:3, :100] == wanted[:3, :100]).all()


def test_a_variance_is_centred(device):
    x = (1e5 + normal(40_000, 8)).astype(F32)
    np.testing.assert_allclose(opgen.fuse(np.var)(x, axis=0, device=device), x.var(0, np.float64), rtol=1e-3)


def test_where_a_graph_is_cut_does_not_change_its_roundings():
    def function(x):
        y = x + 1
        return y.T.reshape(-1)[1:] - 2048, (y - 2048).T.reshape(-1)[1:]

    fused, x = opgen.fuse(function), np.full((3, 5), 2048, F16)
    assert len(fused.explain(x).kernels) > 1 and all((it == 1).all() for it in fused(x))


def test_a_very_long_function_is_cut_into_equal_kernels():
    def sines(x):
        for _ in range(1500):
            x = np.sin(x)
        return x

    x = normal(100)
    assert max(it.operations for it in opgen.fuse(sines).explain(x).kernels) <= 20
    np.testing.assert_allclose(opgen.fuse(sines)(x), sines(x), rtol=1e-4)


def test_many_arrays_and_many_parts():
    arrays = list(normal(40, 7))
    total, stacked = opgen.fuse(lambda parts: (sum(parts), np.stack(parts).max(0)))(arrays)
    np.testing.assert_array_equal(total, sum(arrays))
    np.testing.assert_array_equal(stacked, np.max(arrays, 0))


@pytest.mark.slow_cases("vulkan", but="softmax")
@pytest.mark.parametrize(
    "function, kernels",
    [(layers.softmax, 1), (lambda x: rotated(x, 0.6, 0.8), 1), (lambda x: x[::-1] * 2, 2), (lambda x: x - x[:, :1], 2)],
)
def test_out_may_be_an_input(function, kernels, device):
    x = normal(50, 96)
    held, fused = opgen.asarray(x.copy(), device), opgen.fuse(function)
    assert len(fused.explain(held, out=held).kernels) == kernels
    assert fused(held, out=held) is held
    check(function, [x], held.numpy())


@pytest.mark.slow_cases("vulkan|0")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_mean_is_updated_by_the_kernel_that_reduces(axis, device):
    def step(x, mean):
        return 0.9 * mean + 0.1 * x.mean(axis)

    x = normal(50, 96)
    mean = normal(x.shape[1 - axis])
    held, fused = opgen.asarray(mean.copy(), device), opgen.fuse(step)
    assert len(fused.explain(x, held, out=held).kernels) == 1
    check(step, [x, mean], fused(x, held, out=held).numpy())


@pytest.mark.no_compile
def test_each_of_many_updates_in_place_stays_in_one_kernel():
    def step(weights, speeds, slopes):
        speeds = [0.9 * speed + slope for speed, slope in zip(speeds, slopes)]
        return *speeds, *(weight - 0.1 * speed for weight, speed in zip(weights, speeds))

    weights, speeds, slopes = ([normal(64) for _ in range(8)] for _ in range(3))
    assert len(opgen.fuse(step).explain(weights, speeds, slopes, out=(*speeds, *weights)).kernels) == 4


def test_outputs_that_swap_their_inputs_or_have_gaps():
    a, b = normal(2, 1000)
    wanted, room = (b.copy(), a.copy()), np.zeros((1000, 2), F32)
    opgen.fuse(lambda a, b: (b, a))(a, b, out=(a, b))
    np.testing.assert_array_equal((a, b), wanted)
    opgen.fuse(np.negative)(a, out=room[::-1, 0])
    assert (room[::-1, 0] == -a).all() and not room[:, 1].any()
    with pytest.raises(opgen.InvalidArgument, match="out has shape 1000x2"):
        opgen.fuse(np.negative)(a, out=room)
    with pytest.raises(opgen.InvalidArgument, match="overlaps"):
        opgen.fuse(np.negative)(a[1:], out=a[:-1])


def test_arguments_and_results_may_be_nested_or_no_arrays():
    @opgen.fuse
    def function(pair, scale, *, how="sum", axes=(0,), extra=None):
        total = getattr(np, how)(pair["a"] * scale + pair["b"][0], axes)
        return {"total": total, "extra": None if extra is None else [-extra]}

    a = normal(3, 4)
    found = function({"a": a, "b": (a,)}, 2, how="max", axes=(1,), extra=a)
    np.testing.assert_array_equal(found["total"], (a * 2 + a).max(1))
    np.testing.assert_array_equal(found["extra"], [-a])
    assert opgen.fuse(np.negative)([1, 2]).tolist() == [-1, -2] and opgen.fuse(np.negative)(2.5) == -2.5


def test_records_counting_inputs_and_blocked_layouts():
    points = np.zeros(6, [("x", np.int8), ("y", F32)])
    points["x"], points["y"] = np.arange(6), np.arange(6) / 2
    found = opgen.fuse(lambda p, n: (p[::-1], p["y"][n % 4]))(points, opgen.counting(5))
    assert found[0].tolist() == points[::-1].tolist() and found[1].tolist() == [0, 0.5, 1, 1.5, 0]
    x = normal(2, 5, 3, 3)
    np.testing.assert_array_equal(opgen.fuse(np.max)(opgen.asarray(x, layout="nChw8c"), 1).numpy(), x.max(1))


@opgen.fuse
def doubled(x):
    """Twice."""
    return x * 2


class Layer:
    scale = 3

    @opgen.fuse(device="cpu")
    def __call__(self, x):
        return doubled(x) * self.scale


def test_a_fused_function_is_still_a_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice.") and pickle.loads(
        pickle.dumps(doubled)
    ) is doubled
    assert Layer()(F32([1])).tolist() == [6]


def test_explain_prints_a_table():
    text = str(opgen.fuse(layers.softmax).explain(normal(8, 1000)))
    assert "8x1000" in text and "max and sum" in text and "64,000 bytes" in text
