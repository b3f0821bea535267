import itertools
import re

import numpy as np
import pytest

from opgen._upstream.miopen import rms_range
from opgen._upstream.miopen_flags import parse_command
from opgen_runtime._launch import Engine


def test_soft_margin_loss_verifies_and_is_timed_in_both_directions(command, device):
    status, out, _ = command(f"miopen softmarginloss -D 30x50 --reduce mean -F 0 -t 1 -w 1 -i 2 --device {device}")
    assert status == 0
    assert re.sub(r"\d[-+.e\d]*( <| ms)", r"N\1", out).splitlines() == [
        "MIOpenDriver softmarginloss -D 30x50 --reduce mean -F 0 -t 1 -w 1 -i 2",
        *(
            line
            for direction in ("Forward", "Backward")
            for line in (
                f"Wall-clock Time {direction} SoftMarginLoss Elapsed: N ms",
                f"GPU Kernel Time {direction} SoftMarginLoss Elapsed: N ms",
                f"{direction} SoftMarginLoss Verifies OK on CPU reference (N < 1.19209e-06)",
            )
        ),
    ]


def test_reduce_extreme_verifies_values_and_indices(command, device):
    status, out, _ = command(f"miopen reduceextremefp16 -X 3x21x40,NCHW -R 1 -O 4 --device {device}")
    assert status == 0
    assert "Forward ReduceExtreme Verifies on CPU (0 < 0.0082)\nForward ReduceExtreme Indice Verifies" in out


@pytest.mark.parametrize(
    "line",
    [
        "softmax -n 2 -c 21 -H 4 -W 8",
        "softmaxfp16 -n 2 -m 0 -a 2 -A 0.500000 -B -2.000000 -t 1 -i 2",
        *(
            pytest.param(f"softmax{suffix} -a {algorithm} -m {mode} -A -3 -B {beta}", marks=pytest.mark.slow)
            for suffix, algorithm, mode, beta in itertools.product(("", "fp16", "bfp16"), (0, 2), (0, 1), (0, 1))
        ),
    ],
)
def test_softmax_verifies_in_both_directions(command, line):
    status, out, _ = command(f"miopen {line}")
    assert status == 0
    assert re.findall(r"(\w+) Softmax Verifies on CPU and GPU \(err=0\.00\d{4}\)", out) == ["Forward", "Backward"]


def test_softmax_flags_become_calls():
    def entries(flags):
        directions = parse_command("softmaxbfp16", f"--batchsize 2 -c 5 -W 1 {flags}".split()).cases
        return [case.entry() for cases in directions.values() for case in cases]

    array = {"shape": "2x5x32x1", "dtype": "bf16"}
    assert entries("-F 1 -a 0") == entries("-F 1") == [{"op": "softmax", **array, "axis": 1}]
    assert entries("-F 2 -a 2 -m 0") == [{"op": "log_softmax_backward", **array, "axis": "1,2,3"}]
    forward, backward, scaling = entries("-A 3")
    assert (forward["post_ops"], backward["op"]) == ([("linear", 3, 0)], "softmax_backward")
    assert scaling["function"] == "f32(x0) * 3.0"
    assert entries("-F 1 -B 2")[1]["function"] == "f32(x0) * 1.0 + f32(x1) * 2.0"


@pytest.mark.parametrize(
    "line",
    ["softmax -n 2 -c 21 -H 4 -W 8", "softmarginloss -D 30x50 -R mean", "reduceextremefp16 -X 3x21x40 -R 1 -O 4"],
)
def test_a_failed_check_exits_with_one(command, fresh_calls, monkeypatch, line):
    monkeypatch.setattr(Engine, "ready", lambda *arguments: lambda memories, scalars: None)
    status, out, _ = command(f"miopen {line}")
    assert (status, "FAILED: " in out, "Verifies" in out) == (1, True, False)


@pytest.mark.parametrize(("flags", "strides"), [("", (12, 4, 1)), ("-C 0", (24, 4, 1)), ("-C 0 -S 1x8x2", (1, 8, 2))])
def test_only_the_input_is_strided(flags, strides):
    arguments = parse_command("softmarginlossbfp16", f"-D 9 -D 2x3x4 {flags}".split()).cases["Forward"][0].arguments
    assert arguments["x"].strides == tuple(2 * stride for stride in strides)
    assert arguments["target"].is_row_major() and arguments["out"].is_row_major()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv -n 1", "unknown base 'conv'"),
        ("softmarginloss -Q 1", "unknown flag '-Q'"),
        ("softmarginloss -D", "needs a value"),
        ("softmarginloss -R avg", "unknown reduction"),
        ("softmarginloss -D 4x0", "at least 1"),
        ("softmarginloss -D 4x5 -S 1", "needs 2 strides"),
        ("softmax -a 3", "--algorithm"),
        ("softmax -c 0", "--in_channels"),
        ("softmax -A 1e39", "--alpha"),
        ("softmax -B one", "--beta"),
        ("reduceextreme -O 5", "--ReduceExtremeOp"),
        ("reduceextreme -R 3", "from 0 to 2"),
    ],
)
def test_bad_input_exits_with_two(command, line, message):
    status, out, error = command(f"miopen {line}")
    assert (status, out) == (2, "")
    assert message in error


def test_help_lists_the_flags_of_a_base(command):
    assert "-O --ReduceExtremeOp" in command("miopen reduceextreme -h")[1]


def test_the_metric():
    assert rms_range(np.array([1, 2, 3, 6.0]), np.array([1, 2, 3, 8.0])) == 1 / 8
