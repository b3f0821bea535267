"""Maps whose operands differ in their fastest axis."""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._jit.compiler import Compiler
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import crossing, default_kernel, default_spread, geometry_of, why_invalid
from opgen_runtime._verify.check import check_case

GPU_RULES = ["cuda:sm_90", "rocm:gfx942", "vulkan:llvmpipe"]
CPU_RULES = ["cpu:x86-64-v4", "cpu:x86-64-v3", "cpu:x86-64-v2"]
EACH_DEVICES_RULES = [*itertools.product(["cpu"], CPU_RULES), *itertools.product(["vulkan", "cuda"], GPU_RULES)]


class ByRulesOf(Compiler):
    """Compiles, for the device at hand, the kernels that another target would get."""

    def __init__(self, name):
        super().__init__()
        self.rules, self.kernels = parse_target(name), []

    def choose(self, problem, geometry, targets):
        kernel = default_kernel(problem.formula, geometry, self.rules)
        assert why_invalid(kernel, geometry, targets[0]) is None
        self.kernels.append(kernel)
        return Choice(kernel, default_spread(kernel, geometry, targets[0]), targets[0])


def operators_on(device, rules=None):
    source = ByRulesOf(rules or str(get_device(device).targets[0]))
    return Operators(source, device), source.kernels


def noise(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(crossing, "_FEWEST_ELEMENTS", (1, 1))


def permutations(seed, count, elements):
    """The logarithm of the size is cut at random, and half of the extents are rounded as a model's would be."""
    draw = random.Random(seed)
    for _ in range(count):
        cuts = sorted([0, 1, *(draw.random() for _ in range(draw.randint(1, 4)))])
        shape = [max(2, round(elements ** (high - low))) for low, high in itertools.pairwise(cuts)]
        shape = [it & -(1 << it.bit_length() // 2) if draw.random() < 0.5 else it for it in shape]
        yield shape, draw.sample(range(len(shape)), len(shape)), draw.choice(["u1", "u2", "u2", "u4", "u8"])


def planned_copy(x, order):
    moved = x.transpose(order)
    (problem,) = Case.from_call("reorder", (moved,), {"out": np.empty(moved.shape, x.dtype)}).planned()[0].problems
    return problem.formula, geometry_of(problem)


def check_copy(operators, device, x):
    """The output has gaps, which must stay as they are."""
    around = opgen.asarray(np.full((len(x) + 2, *x.shape[1:]), 121, x.dtype), device)
    operators.reorder(opgen.asarray(x, device), out=around[1:-1])
    assert np.array_equal(around.numpy()[1:-1], x) and (around.numpy()[[0, -1]] == 121).all(), (x.shape, x.strides)


@pytest.mark.no_compile
@pytest.mark.parametrize("name", GPU_RULES + CPU_RULES[:2])
def test_a_drawn_permutation_gets_a_tile_that_fits_and_is_mostly_full(name):
    target, fills = parse_target(name), []
    for shape, order, dtype in permutations(0, 150, 2**25):
        formula, geometry = planned_copy(np.empty(shape, dtype), order)
        kernel = default_kernel(formula, geometry, target)
        assert why_invalid(kernel, geometry, target) is None
        if kernel.crossing:
            tile = crossing.tile_extents(geometry, kernel.schedule, kernel.crossing)
            capacity = crossing.tile_capacity(kernel.schedule, kernel.crossing)
            assert math.prod(tile.values()) <= capacity
            fills.append(geometry.length / crossing.tile_grid(geometry, tile).length / capacity)
    assert len(fills) > 40
    assert not target.is_gpu or (min(fills) > 0.4 and np.mean(fills) > 0.8)


@pytest.mark.slow_cases(but="u2")
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_a_transpose_ends_anywhere_in_a_tile(device, dtype, small_tiles):
    operators, kernels = operators_on(device)
    for shape in ((9, 9), (63, 65), (129, 257), (33, 1031), (1031, 17), (64, 64), (16, 528), (272, 144)):
        check_copy(operators, device, noise(shape, dtype).T)
    assert all(it.crossing for it in kernels)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u2", "u4"])
def test_a_cpu_transposes_a_short_axis_of_any_length(dtype):
    turn = opgen.fuse(lambda x: x.transpose(0, 2, 1))
    for short in range(5, 34):
        for shape in ((2, 1237, short), (2, short, 1237)):
            x = noise(shape, dtype)
            assert np.array_equal(turn(x, out=np.empty((2, *shape[:0:-1]), dtype)), x.transpose(0, 2, 1))


@pytest.mark.slow
def test_a_cpu_tiles_the_shortest_lines_only_if_they_outgrow_its_cache():
    operators, kernels = operators_on("cpu")
    for shape in ((3, 3000, 19), (2, 5000, 16), (3, 100, 19)):
        x = noise(shape, "u2")
        assert np.array_equal(operators.fuse(lambda x: x.T)(x, out=np.empty(shape[::-1], "u2")), x.T)
        assert bool(kernels[-1].crossing) == (shape[1] > 100)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "rules"), EACH_DEVICES_RULES, indirect=["device"])
def test_drawn_permutations_under_each_targets_rules(device, rules, small_tiles):
    operators, kernels = operators_on(device, rules)
    for shape, order, dtype in permutations(rules, 12, 60_000):
        check_copy(operators, device, noise(shape, dtype).transpose(order))
    assert any(it.crossing for it in kernels)


@pytest.mark.slow_cases(but="channels")
@pytest.mark.parametrize(
    ("shape", "order"),
    [((3, 5, 2000), (0, 2, 1)), ((3, 2000, 7), (0, 2, 1)), ((50, 60, 6), (1, 0, 2)), ((9, 49, 48), (0, 2, 1))],
    ids=["channels", "planes", "short lines", "small images"],
)
def test_a_vector_runs_through_several_short_loops(gpu, shape, order, small_tiles):
    operators, kernels = operators_on(gpu, "cuda:sm_90")
    x = noise(shape, "u4").transpose(order)
    assert np.array_equal(operators.reorder(x, out=np.empty(x.shape, x.dtype)), x)
    assert max(kernels[-1].crossing.span, kernels[-1].crossing.direct_span) == 2


def mixed(a, b, c, rows, columns, at):
    total = a + b.T * rows[:, None] + np.where(c.T, columns, rows[at]) + np.arange(a.shape[1], dtype=np.float32)
    return total, total.astype(ml_dtypes.bfloat16).T


@pytest.mark.slow_cases(but="cpu-.131")
@pytest.mark.parametrize("shape", [(131, 70), (96, 208)], ids=str)
def test_crossed_inputs_and_outputs_beside_every_other_kind_of_operand(device, shape, small_tiles):
    (operators, kernels), (rows, columns) = operators_on(device), shape
    arrays = [noise(shape, "f4"), noise(shape[::-1], "f2", 1), noise(shape[::-1], "u1", 2) > 60]
    arrays += [noise(rows, "f4", 3), noise(columns, "f4", 4), noise(shape[::-1], "i4", 5).T % rows]
    outs = np.empty(shape, np.float32), np.empty(shape[::-1], ml_dtypes.bfloat16)
    for found, wanted in zip(operators.fuse(mixed)(*arrays, out=outs), mixed(*arrays)):
        assert np.array_equal(found, wanted)
    assert any("crossed" in [it.lanes for it in kernel.accesses] for kernel in kernels)
    arrays[-1][-1, -1] = rows
    with pytest.raises(IndexError):
        operators.fuse(mixed)(*arrays, out=outs)


def both_ways(a, b):
    return a + b, a - b


@pytest.mark.slow_cases("vulkan")
def test_outputs_may_be_the_inputs_of_either_order(device, small_tiles):
    operators, kernels = operators_on(device)
    a, b = noise((131, 70), "i4"), noise((70, 131), "i4", 1).T
    tensors = tuple(opgen.asarray(it.copy("K"), device) for it in (a, b))
    operators.fuse(both_ways)(*tensors, out=tensors)
    assert all(np.array_equal(it.numpy(), wanted) for it, wanted in zip(tensors, both_ways(a, b)))
    (kernel,) = kernels
    assert [it.lanes for it in kernel.accesses].count("crossed") == 2


@pytest.mark.slow
def test_reversed_and_spaced_operands_and_64_bit_indices(device, small_tiles, monkeypatch):
    x = noise((140, 150), "u4")
    for reach in (crossing.NARROW_REACH, 0):
        monkeypatch.setattr(crossing, "NARROW_REACH", reach)
        operators, kernels = operators_on(device)
        for view in (x[::-1], x[:, ::-1], x[:, ::2], x[3:, 1:]):
            check_copy(operators, device, view.T)
        assert kernels[0].crossing


def channels_last(x):
    return x.transpose(0, 2, 1) + np.float32(1)


@pytest.mark.slow
def test_a_program_has_tiles_for_open_extents(device, tmp_path):
    dims = {axis: opgen.Dim(name, min=1, max=3000) for axis, name in enumerate(("batch", "channels", "pixels"))}
    example = np.zeros((4, 100, 300), np.float32)
    program = opgen.export(
        channels_last, (example,), dynamic_shapes=(dims,), variants={"cpu": 2, "cuda": 2, "vulkan": 2}
    )
    opgen.save({"last": program}, tmp_path / "ops.opgen", targets=[target := str(get_device(device).targets[0])])
    steps = [it for variant in program.program_on(parse_target(target)).variants for it in variant.steps]
    assert any(getattr(it, "description", "").startswith("tiled") for step in steps for it in step.alternatives)
    play = opgen_runtime.load(tmp_path / "ops.opgen", device).programs["last"]
    for shape in (example.shape, (1, 1, 1), (2, 3, 2999), (7, 64, 128), (3, 1001, 5), (1, 333, 222), (900, 8, 8)):
        assert np.array_equal(play(x := noise(shape, "f4")), channels_last(x))


@pytest.mark.slow
def test_a_bundle_finds_its_tiled_kernel_again(device, tmp_path):
    x, path = noise((4, 100, 300), "f4"), tmp_path / "ops.opgen"
    with opgen.record() as calls:
        opgen.fuse(channels_last)(x)
    calls.save(path.with_suffix(".toml"), [str(get_device(device).targets[0])])
    opgen.build(path.with_suffix(".toml"), path)
    fused = opgen_runtime.load(path, device).fuse(channels_last)
    for other in (x, noise((3, 52, 36), "f4")):
        assert np.array_equal(fused(other), channels_last(other))


def scaled_columns(x):
    """With results for each column, a position, and an output in either order."""
    top = x.max(1, keepdims=True)
    return (x - top).astype(np.int8).transpose(0, 2, 1), x + top, top, x.argmax(1)


def centred_rows(x, weights):
    return ((x - x.sum(-1, keepdims=True)) * weights).transpose(0, 2, 1)


def dense_results(function, *arrays):
    return tuple(np.empty(it.shape, it.dtype) for it in function(*arrays))


@pytest.mark.slow_cases(but="cpu-48-float32")
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
@pytest.mark.parametrize("length", [8, 48, 520, 4112])
def test_columns_are_reduced_into_a_transposed_result(device, length, dtype):
    operators, kernels = operators_on(device)
    for columns in (16, 76, *[41] * (device == "cpu")):
        x = noise((2, length, columns), dtype)
        results = operators.fuse(scaled_columns)(x, out=dense_results(scaled_columns, x))
        assert all(map(np.array_equal, results, scaled_columns(x)))
        assert kernels.pop().crossing


@pytest.mark.slow
@pytest.mark.parametrize("length", [24, 96, 1040])
def test_rows_are_reduced_into_a_transposed_result(device, length):
    operators, kernels = operators_on(device)
    for rows in (20, 132, *[33] * (device == "cpu")):
        x, weights = noise((3, rows, length), "f4"), noise(length, "f4")
        assert np.array_equal(operators.fuse(centred_rows)(x, weights), centred_rows(x, weights))
        assert kernels.pop().crossing


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["40x64", "2000x36", "64x3000"])
@pytest.mark.parametrize("op", ["softmax", "log_softmax_backward", "layer_norm"])
def test_a_built_in_operator_writes_into_a_transposed_output(device, op, shape):
    operators, kernels = operators_on(device)
    entry = {"op": op, "shape": shape, "out": {"layout": "ba"}} | ({} if op == "layer_norm" else {"axis": 0})
    outcome = check_case(operators, Case.from_entry(entry), device)
    assert outcome.status == "passed", outcome.message
    assert kernels[-1].crossing or shape == "2000x36"


def five_points(x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


@pytest.mark.slow_cases(but="f4")
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_a_stencils_lines_end_anywhere_in_a_block(gpu, dtype):
    operators, kernels = operators_on(gpu, "cuda:sm_90")
    for length in (128, 225, 255, 256, 1025):
        assert np.array_equal(operators.fuse(five_points)(x := noise((9, length + 2), dtype)), five_points(x))
        assert kernels[-1].schedule.interleaved


def nearest(points, centres):
    return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


@pytest.mark.slow_cases(but="cpu-7")
@pytest.mark.parametrize("length", [3, 7, 16])
def test_the_nearest_of_a_few_short_vectors_takes_one_kernel(device, length):
    for count in (700, 2**18 + 1):
        operators, kernels = operators_on(device)
        points, centres = noise((count, length), "f4") % 5, noise((11, length), "f4", 1) % 5
        assert np.array_equal(operators.fuse(nearest)(points, centres)[-3000:], nearest(points[-3000:], centres))
        (kernel,) = kernels
        assert kernel.schedule.interleaved or device == "cpu"


@pytest.mark.slow_cases(but="bfloat16")
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_cpu_moves_short_lines_of_every_narrow_float_unchanged(dtype):
    bits = np.arange(2**16, dtype=np.uint16).reshape(8, 16, 32, 16)[..., :11]
    moved = opgen.fuse(lambda x: x.transpose(2, 1, 0, 3).astype(np.float32).astype(dtype))(bits.view(dtype))
    wanted = bits.transpose(2, 1, 0, 3)
    with np.errstate(invalid="ignore"):
        assert ((moved.view(np.uint16) == wanted) | (np.isnan(moved) & np.isnan(wanted.view(dtype)))).all()
