"""Matrix products in fused functions: what they mean, how they are planned, and that their kernels are right."""

import ml_dtypes
import numpy as np
import pytest
from random_graphs import assert_central_differences, assert_traced_as_numpy, bounds_of, check

import opgen
import opgen_runtime
from opgen._jit import cached_module, kernel_source, operators_for
from opgen_runtime._devices import parse_target, targets
from opgen_runtime._graph import Written, graph_of, write
from opgen_runtime._ops import Case
from opgen_runtime._program.commands import is_worth_the_pool
from opgen_runtime._schedule import default_kernel, general_kernel, geometry_of, why_invalid
from opgen_runtime._verify.check import check_case

BF16, F16, F32, F64 = ml_dtypes.bfloat16, np.float16, np.float32, np.float64
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=F32):
    return RANDOM.standard_normal(shape).astype(dtype)


def problems_of(function, *inputs):
    return Case.from_call("fuse", (function, *inputs), {}).planned()[0].problems


def kernel_of(name, function, *inputs):
    (problem,) = problems_of(function, *inputs)
    return default_kernel(problem.formula, geometry_of(problem), parse_target(name))


def like(*shape, dtype=F16):
    """For planning only: its pages are never touched."""
    return np.empty(shape, dtype)


def in_place(a, b):
    c = a + 0
    c @= b
    return c


SPELLINGS = [
    (lambda a, b: a @ b, (3, 4), (4, 5)),
    (lambda a, b: a @ b, (4,), (2, 4, 5)),
    (lambda a, b: a @ b, (2, 3, 4), (4,)),
    (lambda a, b: a @ b, (4,), (4,)),
    (np.matmul, (2, 1, 3, 4), (5, 4, 1)),
    (lambda a, b: a @ b, (3, 1), (1, 5)),
    (lambda a, b: a @ b, (3, 0), (0, 5)),
    (lambda a, b: a @ b, (0, 3, 2), (2, 5)),
    (lambda a, b: np.ones((2, 3), a.dtype) @ a @ b, (3, 4), (4, 5)),
    (in_place, (3, 4), (4, 4)),
    (np.dot, (2, 3, 4), (5, 4, 6)),
    (lambda a, b: a.dot(b), (3, 4), ()),
    (np.inner, (2, 3), (4, 3)),
    (np.vdot, (2, 3), (3, 2)),
    (np.tensordot, (2, 3, 4), (3, 4, 5)),
    (lambda a, b: np.tensordot(a, b, ([0, -1], [2, 0])), (2, 3, 4), (4, 5, 2)),
    (lambda a, b: np.tensordot(a, b, 0), (2, 3), (4,)),
    (lambda a, b: np.einsum("bqhd,bkhd->bhqk", a, b), (2, 3, 4, 5), (2, 6, 4, 5)),
    (lambda a, b: np.einsum("...ja,...Bj", a, b), (2, 1, 3, 4), (5, 6, 3)),
    (lambda a, b: np.einsum("ij,jk,ik->", a, b, a @ b, optimize=True), (3, 4), (4, 5)),
    (lambda a, b: np.einsum("iij,jl->i", a, b), (3, 3, 4), (4, 2)),
    (lambda a, b: np.einsum("ij,jk->ki", a, b), (3, 1), (4, 5)),
    (lambda a, b: np.einsum("ii", a) + np.einsum("ij->ji", b), (3, 3), (2, 4)),
]


@pytest.mark.no_compile
@pytest.mark.parametrize("dtype", [F64, np.int8, bool])
@pytest.mark.parametrize(("function", "first", "second"), SPELLINGS)
def test_each_spelling_means_what_it_does_in_numpy(function, first, second, dtype):
    inputs = [np.asarray(9 * normal(*it) * (normal(*it) > 0)).astype(dtype) for it in (first, second)]
    assert_traced_as_numpy(function, *inputs)


@pytest.mark.no_compile
@pytest.mark.parametrize(("function", "first", "second"), SPELLINGS)
def test_each_spelling_has_its_gradient_and_its_text(function, first, second):
    inputs = [np.asarray(normal(*it, dtype=F64)) for it in (first, second)]
    dy = np.asarray(normal(*np.shape(function(*inputs)), dtype=F64))

    def backward(*arrays):
        return opgen.vjp(function)(*arrays)

    gradients = [it.value for it in bounds_of(backward, [dy, *inputs])]
    assert_central_differences(lambda *arrays: [function(*arrays)], inputs, [dy], gradients, RANDOM)
    graph = graph_of(backward, [dy, *inputs])
    arrays = [dy, *inputs, *graph.captured]
    assert graph_of(Written(write(graph.results, graph.scalars, arrays)), arrays).results == graph.results


@pytest.mark.no_compile
@pytest.mark.parametrize("types", [(F16, F16), (F16, F32), (BF16, BF16), (np.int8, F16), (np.uint8, np.int8)])
@pytest.mark.parametrize("function", [np.matmul, np.dot, np.tensordot])
def test_the_type_is_numpys(function, types):
    inputs = [np.ones((2, 2), it) for it in types]
    assert graph_of(function, inputs).results[0].dtype == function(*inputs).dtype


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("function", "second"),
    [
        (np.matmul, (5, 6)),
        (np.matmul, (1, 6)),
        (np.matmul, (7, 4, 6)),
        (np.dot, (5, 6)),
        (np.tensordot, (4, 3)),
        (lambda a, b: np.tensordot(a, b, 3), (3, 4)),
        (lambda a, b: np.einsum("bij,jk", a, b), (5, 6)),
        (lambda a, b: np.einsum("ij,jk", a, b), (4, 6)),
        (lambda a, b: np.einsum("bij,jk->z", a, b), (4, 6)),
        (lambda a, b: np.einsum("...j,jk->k", a, b), (4, 6)),
    ],
)
def test_a_mismatch_names_both_shapes(function, second):
    with pytest.raises(opgen.InvalidArgument, match=f"2x3x4 and {'x'.join(map(str, second))}"):
        opgen.fuse(function)(normal(2, 3, 4), normal(*second))


@pytest.mark.no_compile
def test_the_evaluator_allows_the_accuracy_rule_and_no_more():
    (bounds,) = bounds_of(np.matmul, [np.ones((1, 1600), F32), np.ones((1600, 1), F32)])
    assert (bounds.high - bounds.value).item() == pytest.approx(110 * 1600 * np.finfo(F32).eps, rel=0.01)


def layer(x, w, b, residual):
    return (np.maximum(x @ w.T + b, 0) + residual).astype(x.dtype)


def four_bits(x, packed, scales):
    integers = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape[:2], -1)
    return x @ ((integers.astype(x.dtype) - 8) * scales).astype(x.dtype).reshape(len(packed), -1).T


@pytest.mark.no_compile
@pytest.mark.parametrize("rows", [1, 8, 512])
def test_maps_before_and_after_are_in_the_kernel(rows):
    x = like(rows, 1024)
    assert len(problems_of(layer, x, like(768, 1024), like(768), like(rows, 768))) == 1
    tiling = kernel_of("cuda:sm_80", four_bits, x, like(768, 512, dtype=np.uint8), like(768, 8, 1)).tiling
    assert tiling.dtype == "f16" and tiling.vectors[1].packed


@pytest.mark.no_compile
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_an_activation_is_stored_by_the_product_before_it(dtype):
    def two_layers(x, w):
        return (np.tanh(x @ w).astype(dtype) @ w).astype(dtype)

    problems = problems_of(two_layers, like(512, 256, dtype=dtype), like(256, 256, dtype=dtype))
    assert [view.dtype for it in problems for view in it.views] == [dtype] * 6


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("name", "fragment"),
    [
        ("cuda:sm_86", "mma.sync"),
        ("cuda:sm_90", "wgmma"),
        ("cuda:sm_100", "mma.sync"),
        ("rocm:gfx90a", "mfma f32"),
        ("rocm:gfx942", "mfma"),
        ("rocm:gfx1100", "wmma rdna3"),
        ("rocm:gfx1030", "fma f32"),
        ("vulkan:nvidia", "cooperative"),
    ],
)
def test_tensor_cores_take_only_factors_that_16_bits_hold(name, fragment):
    x = like(512, 512)
    assert kernel_of(name, np.matmul, x, x).tiling.fragment == fragment
    assert kernel_of(name, lambda a, b: a.astype(F32) @ b.astype(F32), x, x).tiling.fragment == fragment
    assert kernel_of(name, lambda a, b: np.where(np.tri(512, dtype=bool), a, 0) @ b, x, x).tiling.fragment == fragment
    assert kernel_of(name, lambda a, at: a[at] @ a, x, like(300, dtype=np.int32)).tiling.fragment == fragment
    assert kernel_of(name, np.matmul, x, like(512, 512, dtype=F32)).tiling.fragment == "fma f32"
    assert kernel_of(name, lambda a, b: (a * 3) @ b, x, x).tiling.fragment == "fma f32"


@pytest.mark.no_compile
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_plain_factors_pass_no_register_on_their_way_to_the_tiles(dtype):
    kernel = kernel_of("cuda:sm_80", np.matmul, like(512, 512, dtype=dtype), like(512, 512, dtype=dtype))
    text = kernel_source(kernel, parse_target("cuda:sm_80")).ir
    assert "cp.async.cg" in text and "memref.load" not in text


@pytest.mark.no_compile
def test_a_later_chip_never_gets_hoppers_instructions():
    (problem,) = problems_of(np.matmul, like(512, 512), like(512, 512))
    hopper, on_blackwell = (next(it for it in targets.cuda_targets(own) if it.arch == "sm_90") for own in (90, 100))
    kernel = default_kernel(problem.formula, geometry := geometry_of(problem), hopper)
    assert why_invalid(kernel, geometry, on_blackwell) and not why_invalid(kernel, geometry, hopper)
    assert not why_invalid(general_kernel(problem.formula, geometry, hopper, 1), geometry, on_blackwell)


@pytest.mark.no_compile
@pytest.mark.parametrize("name", ["cpu", "cuda:sm_90", "vulkan:nvidia"])
def test_the_shape_decides_the_loops(name):
    one_row = kernel_of(name, lambda x, w: x @ w.T, like(1, 4096), like(4096, 4096)).tiling
    assert one_row.fragment.endswith("dots") if name == "cpu" else not one_row
    assert kernel_of(name, np.matmul, like(32, 100_000), like(100_000, 32)).schedule.mode == "split"
    assert not kernel_of(name, np.matmul, like(4096, 4096), like(4096, 4096)).wide


@pytest.mark.no_compile
def test_a_small_product_is_not_worth_waking_threads():
    works = [problems_of(np.matmul, like(m, k), like(k, n))[0].work for m, n, k in ((96, 96, 96), (1, 1024, 1024))]
    assert [is_worth_the_pool(it, True, 2) for it in works] == [False, True]


@pytest.mark.slow_cases("vulkan")
def test_a_layer_is_right_at_every_edge(device):
    fused = opgen.fuse(layer, device=device)
    for rows, columns, depth in ((37, 71, 53), (193, 65, 129), (23, 21, 3), (201, 131, 257)):
        inputs = normal(rows, depth), normal(columns, depth), normal(columns), normal(rows, columns)
        check(layer, inputs, fused(*inputs))


@pytest.mark.slow_cases("vulkan")
def test_small_terms_are_not_lost_behind_a_large_one(device):
    for depth in (63, 191, 1001, 4095):
        x = np.full((17, depth), np.finfo(F32).eps / 2, F32)
        x[:, 0] = 1
        check(
            np.matmul,
            (x, np.ones((depth, 17), F32)),
            opgen.fuse(np.matmul, device=device)(x, np.ones((depth, 17), F32)),
        )


@pytest.mark.slow_cases("vulkan")
def test_a_masked_row_leaks_nothing_into_the_gradient(device):
    x, w, dy = normal(40, 24), normal(24, 20), normal(40, 20)
    wanted = x[1:].T @ dy[1:]
    x[0], dy[0] = np.nan, 0
    found = opgen.vjp(np.matmul, argnums=1, device=device)(dy, x, w)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_bytes_become_16_bit_factors_exactly(dtype, device):
    fused, eye = opgen.fuse(lambda x, w: x.astype(w.dtype) @ w, device=device), np.eye(16, dtype=dtype)
    for x in (np.arange(256).astype(it).reshape(16, 16) for it in (np.uint8, np.int8)):
        assert np.array_equal(fused(x, eye), x)


@pytest.mark.slow
def test_a_bad_index_in_a_factor_is_an_error(device):
    fused, ids = opgen.fuse(lambda table, ids, w: table[ids] @ w, device=device), np.arange(70) % 20
    inputs = normal(20, 64), ids, normal(64, 48)
    check(fused.__wrapped__, inputs, fused(*inputs))
    ids[-1] = 20
    with pytest.raises(IndexError):
        fused(*inputs)


@pytest.mark.slow
def test_a_product_may_overwrite_its_factor(device):
    x, w = normal(300, 200), normal(200, 200)
    inputs = x.copy(), w
    check(np.matmul, inputs, opgen.fuse(np.matmul, device=device)(x, w, out=x))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_the_plain_forms(form):
    case = Case.from_call("fuse", (layer, normal(9, 40), normal(7, 40), normal(7), normal(9, 7)), {})
    assert check_case(operators_for(form), case, "cpu").status == "passed"


@pytest.mark.slow_cases("vulkan")
def test_a_program_takes_any_extents_and_verifies(device, tmp_path, command):
    rows, columns, depth = (opgen.Dim(it, min=1, max=5000) for it in ("rows", "columns", "depth"))
    shapes = {0: rows, 1: depth}, {0: depth, 1: columns}
    variants = {"cpu": 1, "cuda": 1, "vulkan": 1}
    program = opgen.export(np.matmul, (normal(64, 96), normal(96, 80)), dynamic_shapes=shapes, variants=variants)
    opgen.save({"product": program}, tmp_path / "it.opgen", targets=[device])
    loaded = opgen_runtime.load(tmp_path / "it.opgen", device=device).programs["product"]
    for m, n, k in ((1, 1, 1), (1, 300, 77), (300, 1, 77), (33, 35, 1), (200, 72, 304), (5, 7, 5000)):
        inputs = normal(m, k), normal(k, n)
        check(np.matmul, inputs, loaded(*inputs))
    assert command(f"verify {tmp_path / 'it.opgen'} --device {device}")[0] == 0


@pytest.mark.slow
def test_a_recipe_holds_a_product_with_its_witnesses(tmp_path, command):
    entry = {"op": "fuse", "function": "maximum(x0 @ x1.T, 0)", "shape": "700x300", "inputs": [{}, "900x300"]}
    opgen.build({"format": 3, "kernel": [entry]}, tmp_path / "it.opgen", targets=["cpu"])
    inputs = normal(50, 70), normal(60, 70)

    def function(x, w):
        return np.maximum(x @ w.T, 0)

    check(function, inputs, opgen_runtime.load(tmp_path / "it.opgen").fuse(function)(*inputs))
    assert command(f"verify {tmp_path / 'it.opgen'}")[0] == 0


EVERY_FRAGMENT = [f"cpu:{it}" for it in targets._CPU_LEVELS] + [
    "cuda:sm_80",
    "cuda:sm_90",
    "vulkan:nvidia",
    "vulkan:amd",
]
EVERY_FRAGMENT += [f"rocm:{it}" for it in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")]


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_FRAGMENT)
def test_every_fragment_compiles(name):
    (problem,), target = problems_of(np.matmul, like(2048, 520), like(520, 2048)), parse_target(name)
    geometry = geometry_of(problem)
    for kernel in (
        default_kernel(problem.formula, geometry, target),
        general_kernel(problem.formula, geometry, target, 1),
    ):
        assert not why_invalid(kernel, geometry, target) and cached_module(kernel_source(kernel, target))
