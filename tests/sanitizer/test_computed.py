"""Kernels on tensor cores give the right results in the simulator, whichever GPU is here."""

import ml_dtypes
import numpy as np
import pytest
from computing import Simulated
from simulator import Finding

from opgen._codegen.statements import Builder
from opgen._jit import Compiler, candidates
from opgen._tune.tuner import Forcing
from opgen_runtime._devices import parse_target
from opgen_runtime._graph import Written
from opgen_runtime._ops import Case
from opgen_runtime._schedule import geometry_of, why_invalid
from opgen_runtime._verify import check_case
from opgen_runtime._verify.suites import attention, conv, products

AMD = ["rocm:gfx90a", "rocm:gfx942", "rocm:gfx1100", "rocm:gfx1201"]
pytestmark = pytest.mark.no_compile


def product(rows, columns, depth, function="x0 @ x1.T"):
    second = f"{columns}x{depth}" if ".T" in function else f"{depth}x{columns}"
    return {"op": "fuse", "function": function, "dtype": "bf16", "shape": f"{rows}x{depth}", "inputs": [{}, second]}


def kernel_that_passes(target, entry, source=None):
    outcome = check_case(operators := Simulated(target, source), Case.from_entry(entry), "cpu")
    assert outcome.status == "passed", outcome
    return operators.kernels[-1]


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", *AMD])
def test_a_product(target):
    assert kernel_that_passes(target, product(50, 72, 136, "x0 @ x1")).tiling.dtype == "bf16"


@pytest.mark.slow_cases(but="sm_90-50-72")
@pytest.mark.parametrize(
    ("rows", "columns", "depth", "width"), [(50, 72, 136, 8), (50, 76, 136, 4), (50, 40, 2056, 8), (7, 136, 264, 8)]
)
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90"])
def test_a_lane_stores_neighbouring_sums_together(target, rows, columns, depth, width):
    entry = product(rows, columns, depth, "astype(x0 @ x1.T, bf16)")
    assert kernel_that_passes(target, entry).tiling.vectors[-1].width == width


@pytest.mark.parametrize("function", ["x0 @ x1.T", "x0 @ x1"])
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "rocm:gfx1201"])
def test_a_few_rows_pass_no_workgroup_memory(target, function):
    assert not kernel_that_passes(target, product(11, 40, 584, function)).tiling.tile.stages


@pytest.mark.parametrize("offset", [8, 7.3, -2, 2.0**30])
@pytest.mark.parametrize(
    "parts", [lambda it: [it & 15, it >> 4], lambda it: [it >> 5 >> 4, (it >> 1 & 5) ^ 1]], ids=["usual", "odd"]
)
def test_unpacked_weights_have_numpys_bits(parts, offset):
    """Each row picks one term, from a whole turn or from the last."""

    def weights(packed, scales):
        integers = np.stack(parts(packed), -1).reshape(128, -1, 64).astype(np.float32)
        return ((integers - offset) * scales).astype(ml_dtypes.bfloat16).reshape(128, -1)

    random, x = np.random.default_rng(0), np.eye(576, dtype=ml_dtypes.bfloat16)[[*range(8), *range(568, 576)]]
    stored = random.integers(0, 256, (128, 288), np.uint8), random.standard_normal((128, 9, 1), np.float32)
    found = (operators := Simulated("cuda:sm_90")).fuse(lambda x, *stored: x @ weights(*stored).T)(x, *stored)
    assert np.array_equal(found, x @ weights(*stored).T) and len(operators.kernels) == 1


@pytest.mark.slow_cases(but="usual-8-bfloat16")
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("offset", [8, 0, 127, 128, 7.5, -2])
@pytest.mark.parametrize(
    ("stored_as", "parts"),
    [
        (np.uint8, lambda it: [it & 15, it >> 4]),
        (np.uint8, lambda it: [it & 127, it >> 1]),
        (np.uint8, lambda it: [it & 128, it >> 0]),
        (np.int8, lambda it: [it & 15, it & -16]),
        (np.int32, lambda it: [it & 15, it >> 4 & 15]),
    ],
    ids=["usual", "seven bits", "eight bits", "negative", "words"],
)
def test_weights_with_narrow_scales_have_the_bits_of_one_rounding(stored_as, parts, offset, dtype):
    def weights(packed, scales):
        integers = np.stack(parts(packed), -1).reshape(128, -1, 64).astype(np.float32)
        return ((integers - offset) * scales.astype(np.float32)).astype(dtype).reshape(128, -1)

    random, x = np.random.default_rng(0), np.eye(576, dtype=dtype)[[*range(8), *range(248, 256)]]
    packed, scales = random.integers(0, 256, (128, 288)).astype(stored_as), random.standard_normal((128, 9, 1))
    scales[::2] *= ml_dtypes.finfo(dtype).smallest_subnormal.astype(float) * 9
    found = (operators := Simulated("cuda:sm_90")).fuse(lambda x, *stored: x @ weights(*stored).T)(
        x, *(stored := (packed, scales.astype(dtype)))
    )
    assert np.array_equal(found, x @ weights(*stored).T) and len(operators.kernels) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    [
        *(product(*it, function) for it in ((140, 264, 392), (7, 520, 4104)) for function in ("x0 @ x1.T", "x0 @ x1")),
        product(140, 264, 392) | {"dtype": "f16"},
        product(1, 136, 1032),
        {"op": "attention", "shape": "1x4x1x64", "k": "1x1x1500x64", "dtype": "bf16", "mask": "1x1500"},
        {"op": "attention", "shape": "1x1x300x64", "dtype": "bf16", "is_causal": True},
    ],
    ids=lambda it: Case.from_entry(it).flags(),
)
def test_every_candidate_of_the_tuner(entry):
    (problem,) = Case.from_entry(entry).planned()[0].problems
    choices = candidates(problem.formula, geometry := geometry_of(problem), parse_target("cuda:sm_90"))
    assert len(choices) > 2
    for choice in choices:
        assert kernel_that_passes("cuda:sm_90", entry, Forcing(Compiler(), geometry, choice)) == choice.kernel


@pytest.mark.parametrize("target", ["cuda:sm_90", *AMD])
def test_attention(target):
    entry = {"op": "attention", "shape": "1x2x35x24", "k": "1x1x70x24", "dtype": "bf16", "is_causal": True}
    assert kernel_that_passes(target, entry).fragment


def test_the_taps_of_a_depthwise_window_share_strides_only_while_those_are_equal():
    entry = {"op": "conv", "shape": "2x16x5x6", "layout": "acdb", "dtype": "bf16", "groups": 16, "padding": 1}
    kernel = kernel_that_passes("cuda:sm_90", entry)
    follower = max(n for n, it in enumerate(kernel.accesses) if it.follows is not None)
    geometry = geometry_of(Case.from_entry(entry).planned()[0].problems[-1])
    slowest, *others = geometry.swept
    strides = tuple(it + 16 * (n == follower) for n, it in enumerate(slowest.strides))
    moved = geometry._replace(swept=(slowest._replace(strides=strides), *others))
    assert "other strides" in why_invalid(kernel, moved, parse_target("cuda:sm_90"))


def test_cooperative_matrices():
    assert kernel_that_passes("vulkan:nvidia", product(50, 72, 136) | {"dtype": "f16"}).uses_matrices
    entry = {"op": "attention", "shape": "1x2x35x72", "k": "1x1x70x72", "dtype": "f16", "mask": "35x70"}
    assert kernel_that_passes("vulkan:nvidia", entry).uses_matrices


@pytest.mark.parametrize("open_keys", [slice(0, 0), slice(0, 1), slice(130, 200), slice(699, 700)], ids=str)
def test_a_query_reads_only_the_open_part_of_its_cache(open_keys):
    """The hidden blocks hold NaN, which any product with their values would show."""
    (q, k, v), mask = np.random.default_rng(0).standard_normal((3, 700, 64)).astype(np.float16), np.zeros(700, bool)
    mask[open_keys] = True
    v[~np.pad(mask, (0, 4)).reshape(-1, 64).any(1).repeat(64)[:700]] = np.nan
    weights = np.exp(q[:4].astype(float) @ k[open_keys].T / 8)
    found = (operators := Simulated("cuda:sm_90")).attention(q[:4], k, v, mask)
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True) @ v[open_keys], atol=2e-3)
    assert operators.kernels[0].schedule.threads == 32


def test_the_simulator_sees_a_copy_that_is_not_waited_for(monkeypatch):
    def impatient(builder, macro, *args, attr=None, effect=Builder.effect):
        effect(
            builder,
            macro,
            *args,
            attr=attr.replace("wait_group 1", "wait_group 2") if macro == "instructions" else attr,
        )

    monkeypatch.setattr(Builder, "effect", impatient)
    with pytest.raises(Finding, match="race"):
        kernel_that_passes("cuda:sm_80", product(50, 72, 136))


def is_small(case):
    return sum(it.work for it in case.planned()[0].problems) < 2**22


@pytest.mark.slow
@pytest.mark.parametrize("suite", [products, attention, conv], ids=lambda it: it.__name__.rpartition(".")[2])
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "rocm:gfx1100"])
def test_the_small_cases_of_each_suite_in_bf16(target, suite):
    cases = [case for it in suite.checks("vulkan") for case in it.cases if "bf16" in case.flags() and is_small(case)]
    outcomes = {it.flags(): check_case(Simulated(target), it, "cpu") for it in cases}
    assert outcomes and {name: it for name, it in outcomes.items() if it.status != "passed"} == {}


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, "f4"), (37, "f4"), (64, "f4"), (64, "f8"), (64, "i8"), (12, "f2"), (64, "bfloat16")]
)
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"])
def test_sums_at_indices(target, width, dtype):
    random = np.random.default_rng(0)
    x, new = (random.integers(-9, 9, (it, width)).astype(dtype) for it in (5, 77))
    np.add.at(wanted := x.copy(), at := random.integers(0, 5, 77), new)
    assert np.array_equal(Simulated(target).fuse(Written("scatter_add(x0, x1[:, None], x2, 0)"))(x, at, new), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(1, 0, 1), (0, 19, 4), (130, 3, 70)], ids=str)
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
def test_each_tile_looks_up_its_experts_matrix(target, counts):
    pytest.importorskip("torch")
    from opgen._models.experts import translate_experts
    from opgen_runtime.torch._backend import Site

    random = np.random.default_rng(0)
    x, weights = (random.integers(-1, 2, it).astype(np.float32) for it in ((sum(counts), 128), (3, 72, 128)))
    function = Simulated(target).fuse(lambda x, *others: translate_experts(Site(x.trace, x.dtype, True), x, *others))
    found = function(x.astype(ml_dtypes.bfloat16), weights.astype(ml_dtypes.bfloat16), np.cumsum(counts))
    assert np.array_equal(found, np.einsum("rk,rnk->rn", x, weights.repeat(counts, 0)))
