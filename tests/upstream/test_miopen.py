import re

import numpy as np
import pytest

from opgen._upstream.miopen import rms_range
from opgen._upstream.miopen_flags import parse_command
from opgen_runtime._launch import Step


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


@pytest.mark.parametrize("line", ["softmarginloss -D 30x50 -R mean", "reduceextremefp16 -X 3x21x40 -R 1 -O 4"])
def test_a_failed_check_exits_with_one(command, monkeypatch, line):
    monkeypatch.setattr(Step, "run", lambda *arguments: None)
    status, out, _ = command(f"miopen {line}")
    assert (status, "FAILED: " in out, "Verifies" in out) == (1, True, False)


@pytest.mark.parametrize(("flags", "strides"), [("", (12, 4, 1)), ("-C 0", (24, 4, 1)), ("-C 0 -S 1x8x2", (1, 8, 2))])
def test_only_the_input_is_strided(flags, strides):
    arguments = parse_command("softmarginlossbfp16", f"-D 9 -D 2x3x4 {flags}".split()).cases["Forward"].arguments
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
