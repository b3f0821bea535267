"""The verifier fails wrong kernels. Each one here is a real compiled module."""

import gc

import numpy as np
import pytest

import opgen
from opgen._jit.compiler import Compiler
from opgen._lower.formulas import softmax as softmax_program
from opgen._lower.values import select
from opgen_runtime._graph import Expected
from opgen_runtime._ops.cases import Case
from opgen_runtime._ops.operators import Operators
from opgen_runtime._verify import host_buffers
from opgen_runtime._verify.check import check_case
from opgen_runtime._verify.compare import compare
from opgen_runtime._verify.periodic import period_of, period_reference
from opgen_runtime._verify.suites import giant


def case(op, shape, **keys):
    return Case.from_entry({"op": op, "shape": shape, **keys})


class Misled(Operators):
    """Launches the kernels of a problem other than the one asked for."""

    def __init__(self, alter):
        super().__init__(opgen._operators._source)
        self.alter = alter

    def commands(self, plan, device):
        return super().commands(plan._replace(problems=self.alter(plan.problems)), device)


def with_extent(problem, axis, change):
    shape = tuple(extent + change * (at == axis) for at, extent in enumerate(problem.shape))
    return problem._replace(shape=shape, views=tuple(view._replace(shape=shape) for view in problem.views))


def with_last_view(problem, **changes):
    return problem._replace(views=(*problem.views[:-1], problem.views[-1]._replace(**changes)))


def complaint(operators, call, device):
    outcome = check_case(operators, call, device)
    assert outcome.status == "failed"
    return outcome.message


@pytest.mark.parametrize("length", [1001, 1_000_001], ids=["whole", "periodic"])
@pytest.mark.parametrize("dtype", ["f32", "s8"])
def test_one_element_unwritten(device, length, dtype):
    call = case("prelu", [length], dtype=dtype, weights="()")
    assert check_case(opgen._operators, call, device).status == "passed"
    short = Misled(lambda problems: (with_extent(problems[0], 0, -1),))
    assert complaint(short, call, device).startswith(f"1 wrong, the worst at [{length - 1}]")


def test_a_write_past_the_end(device):
    long = Misled(lambda problems: (with_extent(problems[0], 0, 1),))
    call = case("prelu", "1001", dtype="s8", weights="()")
    # The guard reads as -1, which a weight of 0 turns into another byte.
    outcome = check_case(long, call, device, data=lambda name, view, *_: np.zeros(view.shape, view.dtype))
    assert (outcome.status, outcome.message) == ("failed", "a byte past the end of the output was written")


def test_a_write_in_a_gap(device):
    packed = Misled(lambda problems: (with_last_view(problems[0], strides=(4,)), *problems))
    call = case("prelu", "1001", weights="()", out={"strides": [2]})
    assert complaint(packed, call, device) == "a byte in a gap of the output was written"


def test_padding_left_unwritten(device):
    call = case("reorder", "2x19x3x5", out_layout="nChw16c")
    assert complaint(Misled(lambda problems: problems[:1]), call, device) == "the padding of the output is not zero"


def test_a_changed_input(device):
    def onto_the_input(problems):
        x, weights, _ = problems[0].bindings
        return (*problems, problems[0]._replace(bindings=(x, weights, x)))

    assert complaint(Misled(onto_the_input), case("prelu", "1001", weights="()"), device) == "an input was changed"


@pytest.mark.parametrize("shape", ["64x64", "200x64x64"], ids=["whole", "periodic"])
def test_the_wrong_axis(device, shape):
    turned = Misled(lambda problems: (problems[0]._replace(reduced=(problems[0].reduced[0] - 1,)),))
    assert "wrong, the worst at" in complaint(turned, case("softmax", shape), device)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_all_zero_softmax_of_long_rows(device, dtype, monkeypatch):
    """Every true value is below 2^-13, so an absolute tolerance would pass it."""
    monkeypatch.setattr(softmax_program, "_store_forward", lambda it, y: it.store("y", select(y > 2, y, 0)))
    call = case("softmax", "3x100000", dtype=dtype)

    def flat(name, view, arguments, random):
        return random.uniform(-1, 1, view.shape).astype(view.dtype)

    outcome = check_case(Operators(Compiler()), call, device, data=flat)
    assert outcome.status == "failed" and outcome.message.startswith("300000 wrong")
    assert "wrong" in complaint(Operators(Compiler()), call, device)


def test_f64_computed_in_f32(device, monkeypatch):
    monkeypatch.setattr(softmax_program, "_store_forward", lambda it, y: it.store("y", y.to("f32").to("f64")))

    def mild(name, view, arguments, random):
        return random.standard_normal(view.shape)

    outcome = check_case(Operators(Compiler()), case("softmax", "17x255", dtype="f64"), device, data=mild)
    if outcome.status == "unsupported":
        pytest.skip(outcome.message)
    assert outcome.status == "failed" and outcome.error < 1e-7


def test_an_extra_judge_can_fail_a_case():
    outcome = check_case(opgen._operators, case("softmax", "64x64"), "cpu", judge=lambda *_: "not to my taste")
    assert (outcome.status, outcome.message) == ("failed", "not to my taste")


def test_a_giant_check_sees_one_row_of_a_middle_period(device):
    check = giant.periodic_check({"op": "prelu", "shape": "4x25"}, elements=20_000)
    assert check.run(opgen._operators, device, 0).status == "passed"

    def skip_row_70(problems):
        if problems[0].formula.family != "prelu":
            return problems
        head, tail = with_extent(problems[0], 0, 70 - problems[0].shape[0]), with_extent(problems[0], 0, -71)
        return head, tail._replace(views=tuple(it._replace(offset=71 * it.strides[0]) for it in tail.views))

    assert check.run(Misled(skip_row_70), device, 0).status == "failed"


@pytest.mark.parametrize(
    "call",
    [
        case("softmax", "15x5x4x7", axis=1, layout="nhwc", post_ops=[("mul", {"shape": "1x1x4x1"})]),
        case("prelu_backward", "9x3x5x7"),
        case("prelu_backward", "9x3x5x7", weights="9x3x5x7"),
        case("soft_margin_loss", "9x5x7", strides="1x63x9"),
        case("soft_margin_loss", "9x5x7", reduction="sum"),
        case("soft_margin_loss_backward", "9x5x7"),
        case("max", "9x5x14", axis=1),
    ],
    ids=Case.flags,
)
def test_the_reference_of_a_period_is_that_of_the_whole(call):
    plan, random = call.planned()[0], np.random.default_rng(0)
    period = period_of(call, plan, elements=1)
    small, whole = {}, {}

    def repeated(values, shape):
        array = np.empty(shape, values.dtype)
        period.writer(values)(array)
        return array

    def make(name, view):
        repeats = view.shape == period.shape
        values = small[name] = random.standard_normal(period.small(view.shape) if repeats else view.shape, "f4")
        whole[name] = repeated(values, view.shape) if repeats else values
        assert not repeats or np.array_equal(period.first(whole[name]), values)
        return values

    expected = period_reference(call, plan, period, call.with_arrays(make))
    arguments = call.with_arrays(lambda name, view: whole[name])
    truth = call.definition.reference(**arguments, dtypes=[view.dtype for view in plan.outputs])
    for view, ours, true in zip(plan.outputs, expected, truth, strict=True):
        for mine, wanted in zip(ours, true):
            if wanted is not None:
                full = mine if np.size(mine) == view.size else repeated(np.array(mine), view.shape)
                np.testing.assert_allclose(full, wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("got", "value", "wrong"),
    [
        (np.nan, 1, 1),
        (1, np.nan, 1),
        (np.nan, np.nan, 0),
        (np.inf, 3e38, 1),
        (np.inf, np.inf, 0),
        (-np.inf, np.inf, 1),
        (0, 1e-39, 0),
        (0, 1e-37, 1),
        (1e-45, 0, 1),
    ],
)
def test_special_values(got, value, wrong):
    expected = Expected(np.array([value], float), 1e-6 * abs(np.array([value], float)))
    assert compare(np.array([got], np.float32), expected).wrong == wrong


def test_a_recycled_buffer_is_never_one_in_use():
    size = host_buffers.SMALLEST_KEPT
    with host_buffers.recycling():
        first = host_buffers.host_buffer(size)[8:].view(np.float32)
        address = first.ctypes.data - 8
        second = host_buffers.host_buffer(size)
        assert not np.shares_memory(first, second)
        del first
        assert host_buffers.host_buffer(size).ctypes.data == address


@pytest.mark.parametrize(
    "checked",
    [
        case("soft_margin_loss_backward", "64x3x80x80", strides="40000x13000x160x2"),
        case("softmax", "37x40"),
        case("transform", "1000", function="x0 + x1"),
    ],
    ids=lambda it: it.op,
)
def test_a_check_frees_its_arrays_without_the_cycle_collector(checked):
    """The collector counts objects, not bytes, so a long suite would run out of memory first."""
    check_case(opgen._operators, checked, "cpu")
    gc.collect()
    gc.disable()
    try:
        before = sum(type(it) is opgen.Tensor for it in gc.get_objects())
        assert check_case(opgen._operators, checked, "cpu").status == "passed"
        assert sum(type(it) is opgen.Tensor for it in gc.get_objects()) <= before
    finally:
        gc.enable()
