"""cumsum: exact sums show where an element is lost or repeated, and long rows show the error."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import opgen
from opgen._jit import operators_for
from opgen_runtime._devices import parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._schedule import geometry_of, why_invalid
from opgen_runtime._verify import check_case


def test_the_total_is_kept_in_f32(device):
    y = opgen.cumsum(np.ones(1024, ml_dtypes.bfloat16), device=device)
    assert y.dtype == ml_dtypes.bfloat16 and y[[255, 511, 1023]].tolist() == [256, 512, 1024]


@pytest.mark.slow_cases("vulkan", but="shape[15]")
@pytest.mark.parametrize(
    "shape, axis", [((70, 3), 1), ((5, 255), 1), ((5, 1027), 1), ((3, 300_007), 1), ((90, 36), 0), ((70_001, 5), 0)]
)
def test_whole_numbers_add_up_exactly_in_place(device, shape, axis):
    x = np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)
    tensor = opgen.asarray(x.copy(), device=device)
    assert np.array_equal(opgen.cumsum(tensor, axis, out=tensor).numpy(), np.cumsum(x, axis))


def test_the_error_does_not_grow_with_the_length_and_the_bits_repeat(device):
    x = np.full(2**22 + 3, 0.1, np.float32)
    y, exact = opgen.cumsum(x, device=device), np.arange(1, x.size + 1) * float(x[0])
    assert abs(y / exact - 1).max() <= 10 * np.finfo(np.float32).eps
    assert y.tobytes() == opgen.cumsum(x, device=device).tobytes()


@pytest.mark.parametrize("at", [0, 1, 4097, 150_000, 300_005])
def test_what_is_not_finite_reaches_only_later_sums(device, at):
    x = np.ones((3, 300_007), np.float32)
    x[:, at], x[2, at + 1] = [np.nan, np.inf, np.inf], -np.inf
    with np.errstate(invalid="ignore"):
        assert np.array_equal(opgen.cumsum(x, device=device), np.cumsum(x, -1), equal_nan=True)


def test_reversed_views_sum_from_the_end(device):
    x, y = (opgen.asarray(np.ones((5, 255), np.float32), device=device) for _ in range(2))
    opgen.cumsum(x[:, ::-1], out=y[:, ::-1])
    assert y.numpy().tolist() == [list(range(255, 0, -1))] * 5


def test_types_and_flattening_follow_numpy():
    for x in (np.int8([[127, 127], [1, -128]]).T, np.uint8([255, 255]), np.array([True, False, True]), np.float64(3)):
        y, expected = opgen.cumsum(x, None), np.cumsum(x)
        assert (y.dtype, y.tolist()) == (expected.dtype, expected.tolist())
    assert opgen.cumsum(np.int8([127, 1]), dtype="int8").tolist() == [127, -128]
    assert opgen.cumsum(np.zeros((3, 0)), dim=1).shape == (3, 0)


@pytest.mark.parametrize(
    "arguments, message",
    [({"axis": 2}, "out of range"), ({"axis": (0, 1)}, "one axis"), ({"dtype": "int32"}, "are floats")],
)
def test_refusals(arguments, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        opgen.cumsum(np.zeros((2, 3)), **arguments)


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_90", "rocm:gfx942", "vulkan:llvmpipe"])
def test_the_default_fits_and_needs_under_a_tenth_more_memory(target):
    target, lengths = parse_target(target), (1, 7, 64, 257, 1024, 4099, 32000, 2**20 + 1)
    for dtype, length, others in itertools.product(("f8_e5m2", "bf16", "f64"), lengths, (1, 3, 64, 1000)):
        for shape, axis in (([others, length], 1), ([length, others], 0)):
            case = Case.from_entry({"op": "cumsum", "shape": shape, "dtype": dtype, "axis": axis})
            (problem,) = case.planned()[0].problems
            step = Scheduled(problem, opgen._operators._source, [target])
            assert why_invalid(step.choice.kernel, geometry_of(problem), target) is None, case.flags()
            assert step.launch.workspace_bytes < max(case.first.nbytes / 10, 1024), case.flags()


def test_one_long_row_is_shared_out():
    (problem,) = Case.from_entry({"op": "cumsum", "shape": [2**26]}).planned()[0].problems
    for target, fewest in (("cpu:x86-64-v3", 64), ("cuda:sm_90", 1000)):
        assert min(Scheduled(problem, opgen._operators._source, [parse_target(target)]).launch.counts) >= fewest


@pytest.mark.slow_cases(but="linalg")
@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_the_plain_forms_agree(form):
    case = Case.from_entry({"op": "cumsum", "shape": "5x11x3", "axis": 1})
    assert check_case(operators_for(form), case, "cpu").status == "passed"
