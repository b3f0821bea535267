import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from opgen._jit.compiler import Compiler
from opgen._lower.formulas import softmax as softmax_program
from opgen_runtime._ops import OPERATORS, Operators


def report_of(command, line, path):
    status, _, _ = command(f"verify {line} --json {path}")
    return status, json.loads(path.read_text())


@pytest.mark.slow  # .ci/newest runs this command too.
def test_the_quick_suite_passes_every_operator(command, tmp_path):
    status, report = report_of(command, "", tmp_path / "quick.json")
    assert status == 0
    assert {(it["op"], it["status"]) for it in report["results"]} == {(op, "passed") for op in OPERATORS}


def test_one_call(command, device):
    status, out, errors = command(f"verify softmax --shape 64x1000 --dtype f16 --axis -1 --device {device}")
    assert (status, errors) == (0, "")
    assert ", limit " in out and "1 passed, 0 failed" in out


@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_forms(command, tmp_path, form):
    status, report = report_of(command, f"softmax --shape 5x7 --form {form}", tmp_path / "form.json")
    assert (status, report["form"], report["counts"]["passed"]) == (0, form, 1)


def test_compiled_is_not_passed(command, tmp_path):
    junit = tmp_path / "junit.xml"
    status, report = report_of(command, f"argmin --target rocm:gfx942 --junit {junit}", tmp_path / "rocm.json")
    assert (status, report["counts"]) == (0, {"passed": 0, "failed": 0, "unsupported": 0, "compiled": 1})
    assert ElementTree.parse(junit).find("testcase/skipped") is not None


def test_shards_share_the_checks(command, tmp_path):
    def names(shard):
        _, report = report_of(command, f"--suite prelu --only error- {shard}", tmp_path / "shard.json")
        return [result["name"] for result in report["results"]]

    assert sorted(name for at in (1, 2, 3) for name in names(f"--shard {at}/3")) == sorted(names(""))
    assert len(names("")) == 7


def test_nothing_run_is_not_success(command):
    assert command("verify argmin --shard 2/2")[0] == 1
    status, out, _ = command("verify softmax --shape 10000000000x1000")
    assert status == 1 and "more than the host has" in out


@pytest.mark.parametrize(
    "line", ["softmax --shape 9x7 --seed 5", "--suite softmax --only 'rows: softmax --shape 50x10'"]
)
def test_a_failure_prints_a_command_that_repeats_it(command, monkeypatch, line):
    monkeypatch.setattr(softmax_program, "_store_forward", lambda program, y: program.store("y", y * 1.001))
    wrong = Operators(Compiler())
    # Compiling ahead would otherwise leave the wrong modules with the compiler that later tests share.
    monkeypatch.setattr("opgen._cli.ahead.operators", wrong)
    monkeypatch.setattr("opgen._cli.verify.operators_for", lambda form: wrong)
    status, out, _ = command(f"verify {line}")
    failure = out.splitlines()[:3]
    again, repeated, _ = command(failure[2].removeprefix("    repeat: opgen "))
    assert status == again == 1
    assert repeated.splitlines()[:-1] == failure


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--suite prelo", "did you mean 'prelu'"),
        ("sofmax", "softmax"),
        ("softmax --shape 4x4 --axis 2", "axis 2"),
        ("softmax --dtype f16", "shape"),
        ("--shape 4x4", "operator"),
        ("softmax --suite prelu", "not both"),
        ("--device cpu --target cpu", "not both"),
        ("--shard 3/2", "3/2"),
        ("--sample 0", "sample"),
        ("--only nothing", "nothing"),
        ("--form mlir", "mlir"),
        ("--json missing/report.json", "no such folder"),
        ("--target rocm:gfx1", "gfx1"),
    ],
)
def test_bad_input(command, line, named):
    status, out, errors = command(f"verify {line}")
    assert (status, out) == (2, "") and named in errors


def test_the_support_table_keeps_verified_and_compiled_apart(command, tmp_path):
    for name, where in (("ran", "--device cpu"), ("built", "--target rocm:gfx942")):
        command(f"verify --suite types --only 'argmin --shape 2x21x33x31 --dtype f16' {where} --json {tmp_path / name}")
    script = Path(__file__).parents[2] / "docs" / "support_table.py"
    subprocess.run([sys.executable, script, "ran", "built", "-o", "support.md"], cwd=tmp_path, check=True)
    _, cpu, rocm = (tmp_path / "support.md").read_text().split("\n## ")
    assert "| operator | verified |\n| --- | --- |\n| `argmin` | f16 |" in cpu
    assert "| operator | compiled only |\n| --- | --- |\n| `argmin` | f16 |" in rocm
