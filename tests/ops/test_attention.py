"""Attention against the contract's small inputs and PyTorch; inside fused functions and programs."""

import numpy as np
import pytest

import opgen
from opgen._jit import operators_for, resolve_target
from opgen._tune.tuner import Forcing
from opgen_runtime._arrays import view_of
from opgen_runtime._devices import get_device
from opgen_runtime._graph import Written, graph_of, write
from opgen_runtime._launch import Choice, Scheduled
from opgen_runtime._ops import OPERATORS, Case, Operators
from opgen_runtime._partition import Request, partition
from opgen_runtime._schedule import default_kernel, default_spread, general_kernel, geometry_of
from opgen_runtime._verify import check_case


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(it).astype(dtype) for it in shapes]


def reference(*arguments, **keywords):
    with np.errstate(all="ignore"):
        return OPERATORS["attention"].definition.reference(*arguments, **keywords)[0].value


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.slow_cases("vulkan")
def test_the_causal_corner_and_a_mask(device):
    q, k, v = zeros(2, 1), zeros(4, 1), np.float32([[1], [2], [6], [11]])
    assert opgen.attention(q, k, v, is_causal=True, device=device).ravel().tolist() == [1, 1.5]
    np.testing.assert_allclose(opgen.attention(q, k, v, np.tri(2, 4, 2, bool), device=device), [[3], [5]], rtol=1e-6)
    hidden = np.array([[False] * 4, [True, False, False, False]])
    k[1:] = np.nan
    assert opgen.attention(q, k, v, hidden, device=device).ravel().tolist() == [0, 1]


def test_grouped_heads():
    v = np.float32([[1, 3], [10, 30]])[..., None]
    assert opgen.attention(zeros(4, 1, 1), zeros(2, 2, 1), v).ravel().tolist() == [2, 2, 20, 20]


def test_huge_scores_and_nan():
    k, v = np.float32([[1e15], [3e15], [-1e15]]), np.float32([[1], [2], [4]])
    found = opgen.attention(np.float32([[7e15], [-7e15], [np.nan]]), k, v, scale=0.3)
    np.testing.assert_array_equal(found.ravel(), [2, 4, np.nan])


@pytest.mark.parametrize("keywords", [{}, {"is_causal": True, "scale": 0.7}, {"mask": bool}, {"mask": float}])
def test_the_reference_is_pytorchs(keywords, monkeypatch):
    monkeypatch.setattr("opgen_runtime._ops.attention._MOST_SCORES", 200)
    torch = pytest.importorskip("torch")
    q, k, v, mask = normal((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3), (2, 1, 5, 7), dtype=np.float64)
    arrays = [q, k, v, *{None: [], bool: [mask > 0.5], float: [mask]}[keywords.get("mask")]]
    keywords = {key: it for key, it in keywords.items() if key != "mask"}
    theirs = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, arrays), enable_gqa=True, **keywords)
    np.testing.assert_allclose(reference(*arrays, **keywords).astype(float), theirs, atol=1e-13)


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"k": "2x4x5x9"}, "same last extent, but q is 2x4x5x8 f32, k is 2x4x5x9 f32"),
        ({"k": "2x3x5x8"}, "multiple of those of k"),
        ({"k": "3x4x5x8"}, "broadcast together"),
        ({"k": "4x5x8"}, "one rank"),
        ({"v": "2x4x6x8"}, "same heads and length"),
        ({"v": {"dtype": "f16"}}, "one type .* v is 2x4x5x8 f16"),
        ({"dtype": "s32"}, "one type"),
        ({"mask": "5x6"}, "broadcast to 2x4x5x5, but it is 5x6 bool"),
        ({"mask": {"dtype": "s64"}}, "a mask is bool"),
        ({"is_causal": "yes"}, "true or false"),
    ],
)
def test_mismatches_are_refused(entry, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        Case.from_entry({"op": "attention", "shape": "2x4x5x8", **entry}).planned()


def test_what_is_not_implemented():
    with pytest.raises(opgen.Unimplemented, match="up to 256"):
        opgen.attention(*[zeros(2, 257)] * 3)
    with pytest.raises(opgen.Unimplemented, match="no gradient"):
        opgen.value_and_grad(lambda x: opgen.attention(x, x, x).sum())(zeros(2, 3))
    with pytest.raises(opgen.OpgenError, match="only as a program"):
        opgen.build({"kernel": [{"op": "attention", "shape": "?x?x64"}]}, "unused.opgen", ["cpu"])


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_90", "rocm:gfx942", "vulkan:nvidia"])
def test_scores_are_never_stored_and_a_long_cache_is_split(target):
    def launch(q, k):
        plan = Case.from_entry({"op": "attention", "shape": q, "k": k, "dtype": "bf16"}).planned()[0]
        assert not plan.temporaries
        return Scheduled(*plan.problems, opgen._operators._source, [resolve_target(target)]).launch

    assert launch("1x32x100000x128", "1x8x100000x128").workspace_bytes == 0
    single = launch("1x8x1x128", "1x2x100000x128")
    assert single.counts[0] >= 16 and 0 < single.workspace_bytes < 4 << 20


def test_tensor_cores_take_aligned_rows_of_16_bits():
    def fragment(**entry):
        plan = Case.from_entry({"op": "attention", "shape": "2x4x70x64", "dtype": "bf16", **entry}).planned()[0]
        return Scheduled(
            *plan.problems, opgen._operators._source, [resolve_target("cuda:sm_80")]
        ).choice.kernel.fragment

    assert fragment() == fragment(shape="2x4x1x64") == "mma.sync"
    assert fragment(dtype="f32") == fragment(offset=1) == ""


def layer(qkv, keeps):
    q, k, v = (it.reshape(len(qkv), -1, 4, 6).swapaxes(1, 2) for it in np.split(qkv * 0.5, 3, -1))
    y = opgen.attention(q, k[:, ::2], v[:, ::2], keeps[:, None, None] > -1, scale=0.25)
    return np.tanh(y.swapaxes(1, 2).reshape(len(qkv), -1, 24))


def test_inside_a_fused_function():
    arrays = normal((2, 7, 72), (2, 7))
    graph = graph_of(layer, arrays)
    assert len(partition(Request(graph.results), tuple(map(view_of, arrays)), (None,)).problems) == 4
    assert graph_of(Written(write(graph.results[0], graph.scalars, arrays)), arrays).results == graph.results


@pytest.mark.slow
def test_a_fused_function_gives_what_its_steps_give():
    arrays = normal((2, 7, 72), (2, 7))
    np.testing.assert_allclose(opgen.fuse(layer)(*arrays), layer(*arrays), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(
    "text",
    [
        "attention(x0 * 2, x0[::-1], concatenate([x0[:, 5:], x0[:, :5]], 1), x0[0, :, 0], True) + 1",
        "t = attention(x0, broadcast_to(x0[:1], x0.shape), x0); t, attention(t, ones_like(x0), t.mT.reshape(3, 9, 8))",
    ],
)
def test_any_operands_are_within_the_evaluators_bounds(text, dtype):
    case = Case.from_entry({"op": "fuse", "function": text, "shape": "3x9x8", "dtype": dtype})
    assert (outcome := check_case(opgen._operators, case, "cpu")).status == "passed", outcome


@pytest.mark.slow
@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_the_plain_forms(form):
    entry = {"op": "attention", "shape": "2x4x5x8", "k": "2x2x7x8", "mask": "2x1x5x7", "is_causal": True}
    assert (outcome := check_case(operators_for(form), Case.from_entry(entry), "cpu")).status == "passed", outcome


@pytest.mark.slow
@pytest.mark.parametrize("target", ["general", "wide", "cpu:x86-64-v3", "cpu:x86-64-v2"])
def test_the_kernels_that_this_device_does_not_choose(target, device):
    entry = {
        "op": "attention",
        "shape": "2x4x30x20",
        "k": "2x2x70x20",
        "mask": "30x70",
        "dtype": "f16",
        "is_causal": True,
    }
    case, targets = Case.from_entry(entry), get_device(device).targets
    (problem,), chosen = case.planned()[0].problems, resolve_target(target) if ":" in target else targets[0]
    if chosen not in targets or (target == "wide" and chosen.kind == "vulkan"):
        pytest.skip(f"{device} does not run it")
    call = problem.formula, (geometry := geometry_of(problem)), chosen
    kernel = general_kernel(*call, 1) if target == "general" else default_kernel(*call)
    kernel = kernel._replace(wide=kernel.wide or target == "wide")
    choice = Choice(kernel, default_spread(kernel, geometry, chosen), chosen)
    source = Forcing(opgen._operators._source, geometry, choice)
    source.choose = lambda *_: choice
    assert (outcome := check_case(Operators(source), case, device)).status == "passed", outcome


def decoding_step(x, w, keys, values):
    q, k, v = (it.reshape(len(x), -1, 2, 16).swapaxes(1, 2) for it in np.split(x @ w, 3, -1))
    k, v = np.concatenate([keys, k], 2), np.concatenate([values, v], 2)
    seen = np.arange(k.shape[2]) <= np.arange(q.shape[2])[:, None] + keys.shape[2]
    return x + opgen.attention(q, k, v, seen).swapaxes(1, 2).reshape(x.shape) @ w[:, :32]


@pytest.mark.slow
def test_a_layer_with_a_cache_as_a_program(command, tmp_path):
    def arguments(new, past):
        return [it / 2 for it in normal((1, new, 32), (32, 96), *[(1, 2, past, 16)] * 2)]

    new, past = (opgen.Dim(it, min=1, max=4096) for it in ("new", "past"))
    program = opgen.export(decoding_step, arguments(3, 5), dynamic_shapes=({1: new}, None, {2: past}, {2: past}))
    for each in arguments(1, 300), arguments(40, 1):
        np.testing.assert_allclose(program(*each), decoding_step(*each), atol=1e-4)
    status, out, _ = command(f"verify {opgen.save({'step': program}, tmp_path / 'ops.opgen', targets=['cpu'])}")
    assert status == 0 and "0 failed, 0 unsupported" in out, out


def test_every_extent_may_be_open():
    heads, queries, keys, size = (opgen.Dim(it, min=1, max=256) for it in ("heads", "queries", "keys", "size"))
    shapes = ((4 * heads, queries, size), *[(heads, keys, size)] * 2)
    program = opgen.export(opgen.attention, normal((8, 3, 5), (2, 7, 5), (2, 7, 5)), dynamic_shapes=shapes)
    assert len(program.program_on(resolve_target("cuda:sm_90")).variants) == 1


def open_program():
    batch, queries, keys = (opgen.Dim(it) for it in ("batch", "queries", "keys"))
    shapes = ({0: batch, 2: queries}, *[{0: batch, 2: keys}] * 2, {0: batch, 3: keys})
    return opgen.export(opgen.attention, open_arguments(2, 5, 7), dynamic_shapes=shapes)


def open_arguments(batch, queries, keys):
    *arrays, mask = normal((batch, 4, queries, 32), *[(batch, 2, keys, 32)] * 2, (batch, 1, 1, keys))
    return (*arrays, mask > -1)


@pytest.mark.parametrize("target", ["cuda:sm_90", "vulkan:llvmpipe"])
def test_a_program_has_a_kernel_for_every_extent(target):
    variants = open_program().program_on(resolve_target(target)).variants
    steps = [step for it in variants for step in getattr(it, "steps", ())]
    assert steps and all(any(it.guard == 1 for it in step.alternatives) for step in steps)


@pytest.mark.slow
def test_a_program_runs_and_verifies(command, tmp_path):
    program = open_program()
    for extents in (1, 1, 1), (3, 70, 33), (1, 1, 5000), (2, 3, 0), (0, 3, 3):
        arguments = open_arguments(*extents)
        np.testing.assert_allclose(program(*arguments), reference(*arguments), atol=1e-5)
    status, out, _ = command(f"verify {opgen.save({'attend': program}, tmp_path / 'ops.opgen', targets=['cpu'])}")
    assert status == 0 and "0 failed, 0 unsupported" in out, out


@pytest.mark.slow
def test_a_bundle_of_fixed_shapes_verifies(command, tmp_path):
    entries = [{"op": op, **OPERATORS[op].definition.examples[0]} for op in ("attention", "conv")]
    status, out, _ = command(f"verify {opgen.build({'kernel': entries}, tmp_path / 'ops.opgen', ['cpu'])}")
    assert status == 0 and "0 failed, 0 unsupported" in out, out


@pytest.mark.slow
def test_the_suite(command, device):
    status, out, _ = command(f"verify --suite attention --quiet --device {device}")
    assert status == 0 and "0 failed" in out, out
