"""Every kind of kernel, at and around the lengths where its loops end."""

import numpy as np
import pytest

import opgen
from opgen._jit.alternatives import candidates
from opgen._tune.tuner import Forcing
from opgen_runtime._devices import get_device
from opgen_runtime._devices.targets import parse_target
from opgen_runtime._launch import Choice
from opgen_runtime._ops.cases import Case
from opgen_runtime._ops.operators import Operators
from opgen_runtime._program import is_worth_the_pool
from opgen_runtime._schedule import general_kernel, kernel_for, why_invalid
from opgen_runtime._schedule.geometry import geometry_of
from opgen_runtime._schedule.rules import default_schedule, default_spread
from opgen_runtime._verify.check import check_case

LENGTHS = [1, 2, 7, 8, 9, 31, 32, 33, 95, 97, 255, 256, 257, 1023, 1024, 1025, 2048, 2049, 9001]


def planned(entry):
    case = Case.from_entry(entry)
    problem = case.planned()[0].problems[0]
    return case, problem.formula, geometry_of(problem)


def check(case, geometry, choice, device):
    outcome = check_case(Operators(Forcing(opgen._operators._source, geometry, choice)), case, device)
    assert outcome.status == "passed", (case.flags(), choice.kernel.schedule, choice.spread, outcome.message)


@pytest.mark.slow_cases(but="cpu-(log_softmax|prelu)|vulkan-(softmax|max)")
@pytest.mark.parametrize(
    "entry",
    [
        {"op": "log_softmax", "shape": "5x9003", "offset": 3, "out": "x"},
        {"op": "softmax", "shape": "2x700x12", "axis": 1},
        {"op": "prelu_backward", "shape": "9x3x211"},
        {"op": "max", "shape": "3x5001", "dtype": "f16"},
    ],
    ids=lambda entry: entry["op"],
)
def test_each_mode_is_right_under_every_spread(device, entry):
    case, formula, geometry = planned(entry)
    choices = candidates(formula, geometry, get_device(device).targets[0])
    one_for_each_mode = {choice.kernel.schedule.mode: choice.kernel for choice in reversed(choices)}
    assert {"stream", "split"} <= one_for_each_mode.keys()
    for choice in choices:
        if choice.kernel in one_for_each_mode.values():
            check(case, geometry, choice, device)


@pytest.mark.slow_cases(but="cpu-argmin|vulkan-softmax")
@pytest.mark.parametrize("op", ["softmax", "argmin"])
def test_the_general_kernel_takes_any_length_axis_and_strides(device, op):
    target = get_device(device).targets[0]
    for length in LENGTHS:
        for axis, strides in ((1, None), (0, [-1, length + 3])):
            shape = [length, 3][:: 1 - 2 * axis]
            case, formula, geometry = planned(
                {"op": op, "shape": shape, "axis": axis} | ({"strides": strides} if strides else {})
            )
            kernel = general_kernel(formula, geometry, target, 2)
            assert why_invalid(kernel, geometry, target) is None
            check(case, geometry, Choice(kernel, default_spread(kernel, geometry, target), target), device)


@pytest.mark.slow_cases(but="bf16")
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_vectors_run_on_from_line_to_line_in_a_packed_map(gpu, dtype):
    for shape, layout in [("5x3x7x7", "nchw"), ("9x3x11x13", "nhwc"), ("700x2x1x3", "nchw"), ("3x63x9x2", "nhwc")]:
        for offset in (0, 3):
            entry = {"op": "prelu", "shape": shape, "dtype": dtype, "layout": layout, "offset": offset, "out": "x"}
            case, formula, geometry = planned(entry)
            choice = candidates(formula, geometry, get_device(gpu).targets[0])[0]
            assert choice.kernel.schedule.flat
            check(case, geometry, choice, gpu)


@pytest.mark.slow_cases(but="bf16")
@pytest.mark.parametrize("dtype", ["f64", "bf16"])
def test_a_cpu_repeats_short_lines_of_weights_across_spans_and_chunks(dtype):
    for shape in ([2, 2], [171, 3], [40_001, 3], [5, 127], [999, 67], [33, 16]):
        case, formula, geometry = planned({"op": "prelu", "shape": shape, "dtype": dtype, "offset": 3, "out": "x"})
        default, *others = candidates(formula, geometry, parse_target("cpu:x86-64-v4"))
        assert "periodic" in [it.lanes for it in default.kernel.accesses]
        for choice in (default, *(it for it in others if it.kernel == default.kernel)):
            check(case, geometry, choice._replace(target=parse_target("cpu")), "cpu")


@pytest.mark.parametrize("shape", ["5x3x7", "3x513", "3x3x5x2"])
def test_a_periodic_kernel_refuses_weights_that_do_not_repeat_within_a_span(shape):
    (_, formula, geometry), target = planned({"op": "prelu", "shape": "100x3"}), parse_target("cpu")
    kernel = kernel_for(formula, geometry, default_schedule(formula, geometry, target), target)
    other = planned({"op": "prelu", "shape": shape})[2]
    assert why_invalid(kernel._replace(swept_rank=3), other, target) == "w is not one short line that repeats"


@pytest.mark.parametrize("count", [6, 7])
def test_periodic_operands_of_any_type_and_number(count):
    random = np.random.default_rng(0)
    x, mask = random.integers(0, 256, (301, 5), np.uint8), np.array([True, False, True, True, False])
    lines = random.integers(-9, 9, (count - 1, 10)).astype(np.float64)[:, ::-2]

    def shifted(x, mask, *lines):
        return np.where(mask, x + sum(lines[1:]), lines[0])

    assert np.array_equal(opgen.fuse(shifted)(x, mask, *lines), shifted(x, mask, *lines))


@pytest.mark.parametrize(
    "entry",
    [
        {"op": "softmax", "shape": "40001x33", "axis": 0},
        {"op": "prelu_backward", "shape": "9x67x7x9", "layout": "nhwc"},
    ],
    ids=lambda entry: entry["op"],
)
def test_stores_in_lockstep(gpu, entry):
    (case, formula, geometry), target = planned(entry), get_device(gpu).targets[0]
    assert default_schedule(formula, geometry, parse_target("cuda:sm_90")).lockstep
    kernel = kernel_for(formula, geometry, default_schedule(formula, geometry, target)._replace(lockstep=True), target)
    check(case, geometry, Choice(kernel, default_spread(kernel, geometry, target), target), gpu)


@pytest.mark.slow_cases()
@pytest.mark.slow_cases(but="^softmax")
@pytest.mark.parametrize("op", ["softmax", "log_softmax_backward", "max"])
def test_short_rows_end_anywhere_in_a_vector(op):
    in_place = {"softmax": {"out": "x"}, "log_softmax_backward": {"out": "y"}, "max": {}}[op]
    for length in [*range(1, 35), 63, 65, 95, 96, 97]:
        for entry in ({"shape": [67, length]}, {"shape": [5, length], "strides": [2 * length + 1, 2]}):
            outcome = check_case(opgen._operators, Case.from_entry({"op": op, **entry, **in_place}), "cpu")
            assert outcome.status == "passed", (entry, outcome.message)


@pytest.mark.slow_cases(but="^softmax")
@pytest.mark.parametrize("op", ["softmax", "argmax", "prelu_backward"])
def test_long_columns_are_walked_in_stretches_on_a_cpu(op):
    options = {"softmax": {"axis": 1, "out": "x"}, "argmax": {"axis": 1}, "prelu_backward": {"layout": "acb"}}[op]
    shape = [2, 2053, 1031] if op == "prelu_backward" else [2, 1031, 2053]
    case, _, geometry = planned({"op": op, "shape": shape, **options})
    choice = opgen._operators._source.choose(case.planned()[0].problems[0], geometry, [parse_target("cpu")])
    assert choice.kernel.schedule.mode == "split" and min(choice.spread) > 1
    assert check_case(opgen._operators, case, "cpu").status == "passed"


@pytest.mark.slow_cases()
def test_f64_is_stored_whole_at_any_byte_offset(device):
    entry = {"op": "prelu", "shape": "10x17", "dtype": "f64", "out": {"byte_strides": "160x9"}}
    assert check_case(opgen._operators, Case.from_entry(entry), device).status == "passed"


@pytest.mark.slow_cases(but="^softmax-|prelu_backward-cuda")
@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_90", "rocm:gfx942", "vulkan:llvmpipe"])
@pytest.mark.parametrize("op", ["softmax", "softmax_backward", "prelu", "prelu_backward", "argmax"])
def test_the_default_always_fits(target, op):
    target = parse_target(target)
    for dtype in ("f64", "f32", "bf16") + ("s8",) * ("backward" not in op):
        for length in [*LENGTHS, 70_000, 2**21 + 1]:
            for shape in ([1, length], [600, length], [3, length, 6], [length, 5, 64], [2, 3, length]):
                entry = {"op": op, "shape": shape, "dtype": dtype} | ({} if "prelu" in op else {"axis": 1})
                case, _, geometry = planned(entry)
                choice = opgen._operators._source.choose(case.planned()[0].problems[0], geometry, [target])
                assert why_invalid(choice.kernel, geometry, target) is None, entry
                assert choice.spread.team <= choice.kernel.schedule.threads or not target.is_gpu, entry


def test_queued_calls_see_each_others_results(gpu):
    x = opgen.asarray(np.zeros(1 << 20, np.float32), device=gpu)
    for _ in range(150):
        x = opgen.transform(lambda v: v + 5, x[::-1])
    assert (x.numpy() == 750).all()


def test_light_work_needs_more_elements_to_wake_a_small_pool():
    def takes_the_pool(op, *given, threads):
        problem = Case.from_call(op, given, {}).planned()[0].problems[0]
        return is_worth_the_pool(np.prod(problem.shape), problem.light, threads)

    small, middle, large = (np.empty(size, np.float32) for size in (200_000, 400_000, 600_000))
    for op, *function in (("argmax",), ("transform", lambda x: x + 1)):
        assert [takes_the_pool(op, *function, x, threads=2) for x in (small, middle, large)] == [False, False, True]
        assert takes_the_pool(op, *function, middle, threads=16)
    for op, *function in (("softmax",), ("transform", np.sin)):
        assert [takes_the_pool(op, *function, x, threads=2) for x in (small, middle, large)] == [False, True, True]
        assert not takes_the_pool(op, *function, large, threads=1)
