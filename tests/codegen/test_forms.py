"""The linalg and StableHLO forms, and `opgen emit`. They compile slowly, so each case covers several things."""

import math
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import opgen
from opgen._cli import app
from opgen._codegen.plain.ports import identifier
from opgen._codegen.plain.statement import tree
from opgen._jit.cache import cached_module
from opgen._jit.compiler import resolve_target
from opgen._jit.forms import FORMS, modules, operators_for, sources
from opgen.compile import _compiler
from opgen_runtime._ops import OPERATORS
from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.check import check_case

CPU = resolve_target("cpu")
# IREE's Vulkan schedules get both wrong if they may fuse a reduction with the next map.
LONG_ROWS = {"op": "argmax", "shape": "2x140009", "dtype": "s32"}
BLOCKED = {"op": "softmax", "shape": "2x19x5x3", "layout": "nChw16c", "axis": 1, "out_dtype": "f8_e4m3"}
ROW_MAJOR = [
    {"op": "softmax", "shape": "5x1027", "out_dtype": "u8", "src_scale": 200, "post_ops": [["tanh"]]},
    {"op": "log_softmax", "shape": "3x21x7", "dtype": "f64", "axis": 1},
    {"op": "softmax_backward", "shape": "7x1", "dtype": "f16"},
    {"op": "prelu_backward", "shape": "4x16x9x9", "dtype": "bf16"},
    {"op": "soft_margin_loss", "shape": "3x10007"},
    {"op": "soft_margin_loss", "shape": "0"},
    {"op": "min", "shape": "40x70", "dtype": "bf16", "axis": 0, "keepdims": True},
    {"op": "transform", "shape": "37x9", "dtype": "u16", "function": "x0 // 7 > x1, x0"},
    {"op": "transform_reduce", "shape": "1009", "dtype": "u64", "inputs": [{"counting": 2**40}], "function": "x0 * x0"},
    {
        "op": "fuse",
        "shape": "6x12",
        "dtype": "bf16",
        "inputs": [{}, {"shape": "6x1", "dtype": "s32"}],
        "function": "t = f32(x0[:, 1:] * x0[:, :-1]); logsumexp(t, 1) * t.prod(1) - take_along_axis(x0, x1, 1)[:, 0]",
    },
    {"op": "fuse", "shape": "5x9", "dtype": "u8", "function": "concatenate([x0[:, 4:] + 1, x0[::-1, :4]], 1)"},
]


def passes(form, entry, device):
    outcome = check_case(operators_for(form), Case.from_entry(entry), device)
    assert outcome.status == "passed", outcome.message


@pytest.mark.slow_cases("log_softmax|fuse1")
@pytest.mark.slow_cases(but="^(softmax|min|fuse0)-linalg|^(log_softmax|transform|fuse1)-stablehlo")
@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
@pytest.mark.parametrize(
    "entry",
    [pytest.param(it, marks=[pytest.mark.slow] * it["op"].endswith("_backward")) for it in ROW_MAJOR],
    ids=lambda entry: entry["op"],
)
def test_plain_forms_verify_on_the_cpu(form, entry):
    passes(form, entry, "cpu")


@pytest.mark.slow_cases(but="cpu-blocked|vulkan-long")
@pytest.mark.parametrize("entry", [LONG_ROWS, BLOCKED], ids=["long rows", "blocked"])
def test_linalg_verifies_on_each_device(entry, device):
    passes("linalg", entry, device)


def test_linalg_reads_and_writes_elements_at_odd_addresses():
    records = np.zeros(9, [("tag", "u1"), ("x", "f4"), ("y", "f4")])
    records["tag"], records["x"] = 7, np.arange(-4, 5)
    operators_for("linalg").prelu(records["x"][::-1], 0.5, out=records["y"])
    assert records["y"].tolist() == [4, 3, 2, 1, 0, -0.5, -1, -1.5, -2]
    assert records["x"].tolist() == [*range(-4, 5)] and set(records["tag"]) == {7}


def test_linalg_outputs_may_lie_in_each_others_gaps():
    both = np.zeros((3, 2), np.int64)
    operators_for("linalg").max(np.array([[1, 9], [8, 2], [3, 7]]), out=(both[:, 0], both[:, 1]))
    assert both.tolist() == [[9, 1], [8, 0], [7, 1]]


@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_a_long_sum_of_equal_terms_keeps_its_accuracy(form):
    x = np.full((3, 10007), -0.7, np.float32)
    mean = operators_for(form).soft_margin_loss(x, np.ones_like(x))
    assert mean == pytest.approx(np.logaddexp(0, -float(x[0, 0])), rel=10 * 2.0**-23)


@pytest.mark.slow_cases(but="linalg-cuda|stablehlo-rocm")
@pytest.mark.parametrize(
    ("form", "target"),
    [("linalg", it) for it in ("cuda:sm_90", "rocm:gfx942", "rocm:gfx1100", "vulkan:nvidia")]
    + [("stablehlo", it) for it in ("cuda:sm_90", "rocm:gfx942")],
)
def test_plain_forms_compile_for_gpus(form, target):
    (source,) = sources(
        Case.from_entry({"op": "softmax", "shape": "8x12", "dtype": "bf16"}), form, resolve_target(target)
    )
    assert b"main_dispatch" in cached_module(source)


@pytest.mark.parametrize("op", OPERATORS)
def test_every_operator_has_every_form(op):
    for example in OPERATORS[op].definition.examples:
        entry = {key: it for key, it in example.items() if key not in ("layout", "out_layout", "strides")}
        for form, mark in zip(FORMS, ["hal.executable.source", "linalg.generic", "func.func public @main"]):
            texts = modules(Case.from_entry({"op": op, **entry}), form, CPU)
            assert {mark in text for text in texts} == {True}


def test_the_plain_forms_state_a_gradient_without_a_tally():
    case = Case.from_entry({"op": "rms_norm_backward", "shape": "512x64"})
    assert case.planned()[0].problems[0].formula.tallies
    assert all("linalg.generic" in text for text in modules(case, "linalg", CPU))


def test_stablehlo_refuses_what_it_cannot_express():
    with pytest.raises(opgen.Unimplemented, match="row-major"):
        operators_for("stablehlo").softmax(np.zeros((4, 6), np.float32).T)
    with pytest.raises(opgen.Unimplemented, match="Vulkan"):
        sources(Case.from_entry(ROW_MAJOR[0]), "stablehlo", resolve_target("vulkan:nvidia"))


@given(st.integers(1, 2**40) | st.integers(1, 5000), st.sampled_from([16, 64]))
def test_a_tree_covers_its_length_with_short_stages(length, fan_in):
    extents = tree(length, fan_in)
    assert max(extents) <= fan_in and length <= math.prod(extents) <= 1.3 * length


@pytest.mark.parametrize("name", ["x: f32) {", "v1", "t2", "", "é"])
def test_odd_names_stay_out_of_the_ir(name):
    assert identifier(name, 3) == "operand_3"


def emit(*words):
    return CliRunner().invoke(app, ["emit", *words], catch_exceptions=False).output


@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_emit_gives_a_function_of_the_calls_own_tensors_that_iree_reads(form, tmp_path):
    words = ["max", "--shape", "1x6x5", "--dtype", "f16", "--axis", "1", "--set", "keepdims=true", "--form", form]
    assert emit(*words, "-o", str(tmp_path / "max.mlir")) == ""
    text = (tmp_path / "max.mlir").read_text()
    assert text == emit(*words)
    assert "@main(%x: tensor<1x6x5xf16>) -> (tensor<1x1x5xf16>, tensor<1x1x5xi64>)" in text and "hal." not in text
    subprocess.run([_compiler(), tmp_path / "max.mlir", "--compile-to=input"], check=True, capture_output=True)


def test_emit_schedules_for_the_target_and_separates_launches():
    assert "gpu.shuffle" in emit("softmax", "--shape", "64x1000", "--target", "cuda:sm_90")
    assert emit("softmax", "--shape", "2x19x5x3", "--layout", "nChw16c", "--form", "linalg").count("// -----") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shape", "4", "--form", "hlo"], "hlo"),
        (["--shape", "4", "--target", "tpu"], "tpu"),
        (["--shape", "0x4"], "no elements"),
    ],
)
def test_emit_refuses_bad_input_and_writes_nothing(words, message, tmp_path):
    with pytest.raises(opgen.InvalidArgument, match=message):
        emit("softmax", *words, "-o", str(tmp_path / "out.mlir"))
    assert not list(tmp_path.iterdir())
