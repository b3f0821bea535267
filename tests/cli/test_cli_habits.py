"""What users expect of any command line: short flags, negative numbers, pipes, links and permissions."""

import io
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen._cli import app

X = np.random.default_rng(0).standard_normal((6, 40), np.float32)
RECIPE = """
[[kernel]]
op = ["softmax", "max"]
shape = "6x40"

[[kernel]]
op = "prelu"
shape = "6x40"
weights = 0.5
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    Path("ops.toml").write_text(RECIPE)


@pytest.fixture(params=["opgen", "opgen_runtime"])
def either(request, command):
    """Each of the two command lines, beside a bundle."""
    opgen.build("ops.toml", "ops.opgen")
    return lambda line: command(line, request.param)


def test_short_flags(either):
    assert either("-V") == (0, f"opgen {opgen.__version__}\n", "")
    assert either("-h") == either("--help")
    assert "--keepdims" in either("run -h")[1]


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_command_takes_h(command, name):
    assert command(f"{name} -h") == command(f"{name} --help")


@pytest.mark.parametrize("weight", ["-2", "-0.5", "-.5", "-1e-3", "-2E+1", "-inf"])
def test_a_negative_number_is_an_input(either, weight):
    assert either(f"run prelu x.npy --bundle ops.opgen {weight} -o y.npy")[0] == 0
    assert_array_equal(np.load("y.npy"), np.where(X > 0, X, X * np.float32(weight)))


@pytest.mark.parametrize("flags", ["--axis -1 --keepdims", "--dim=-1 --keepdim", "--set keepdim=true"])
def test_keepdims(either, flags):
    assert either(f"run max {flags} x.npy --bundle ops.opgen -o v.npy -o i.npy")[0] == 0
    assert_array_equal(np.load("v.npy"), X.max(1, keepdims=True), strict=True)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("log_softmax x.npy --bundle ops.opgen", 1, '[[kernel]]\nop = "log_softmax"'),
        ("softmax x.npy --bundle missing.opgen", 2, "missing.opgen"),
        ("softmax x.npy --bundle ops.opgen --axsi 0", 2, "--axsi"),
        ("softmax x.npy --bundle ops.opgen --keepdims", 2, "no setting 'keepdims'"),
        ("prelu - - --bundle ops.opgen", 2, "only one input"),
    ],
)
def test_a_run_that_the_bundle_cannot_serve(either, arguments, status, words):
    ended, _, message = either(f"run {arguments} -o y.npy")
    assert (ended, words in message, Path("y.npy").exists()) == (status, True, False)


def test_safetensors_is_named_if_it_is_missing(either, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    assert "pip install safetensors" in either("run softmax x.npy --bundle ops.opgen -o y.safetensors")[2]


@pytest.mark.parametrize("line", ["verify ops.opgen", "inspect ops.opgen"])
def test_a_report_has_standard_output_to_itself(either, line):
    status, output, messages = either(f"{line} --json -")
    assert status == 0 and json.loads(output) and "softmax" in messages
    assert not Path("-").exists()


def test_two_outputs_cannot_share_it(either):
    assert either("verify ops.opgen --json - --junit -") == (
        2,
        "",
        "error: only one output can be -, the standard output\n",
    )


def test_a_file_may_still_be_called_dash(command):
    assert command("emit softmax --shape 6x40 -o ./-")[1] == ""
    assert command("emit softmax --shape 6x40 -o -")[1] == Path("-").read_text()


def test_a_recipe_and_arrays_go_through_pipes():
    def piped(line, data):
        return subprocess.run([sys.executable, "-m", *line.split()], input=data, capture_output=True, check=True)

    built = piped("opgen build - -o -", RECIPE.encode())
    assert built.stderr == b""  # No progress bar.
    Path("ops.opgen").write_bytes(built.stdout)
    probabilities = piped("opgen_runtime run softmax - --bundle ops.opgen -o -", Path("x.npy").read_bytes()).stdout
    assert_allclose(np.load(io.BytesIO(probabilities)).sum(1), 1, rtol=1e-6)
    extremes = piped("opgen_runtime run max - --bundle ops.opgen -o -", probabilities).stdout
    assert_array_equal(np.load(io.BytesIO(extremes))["indices"], X.argmax(1))


WRITERS = {
    "y.npy": "run softmax x.npy -o",
    "y.mlir": "emit softmax --shape 6x40 -o",
    "y.opgen": "build ops.toml -o",
    "y.json": "cache --json",
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("mode", [None, 0o600, 0o775])
def test_an_output_keeps_its_link_and_its_mode(command, name, mode):
    Path("store").mkdir()
    Path(name).symlink_to(real := Path("store", "v1"))
    if mode:
        real.touch()
        real.chmod(mode)
    assert command(f"{WRITERS[name]} {name}")[0] == 0
    assert Path(name).is_symlink() and real.stat().st_size > 0
    assert stat.S_IMODE(real.stat().st_mode) == (mode or stat.S_IMODE(Path("x.npy").stat().st_mode))
    assert os.listdir("store") == ["v1"]


def test_a_named_pipe_is_written_and_not_replaced(command):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert command("cache --json pipe")[0] == 0
        assert "modules" in json.load(reader)
    assert Path("pipe").is_fifo()


def test_a_report_without_a_folder_is_refused_before_the_work(either):
    status, output, message = either("bench ops.opgen --json nowhere/times.json")
    assert (status, output, "no such folder" in message) == (2, "", True)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (recipe := tmp_path / "named.toml").write_text('[[kernel]]\nname = "Zoë"\nop = "max"\nshape = "4"\n', "utf-8")
    command = [sys.executable, "-m", "opgen", "build", recipe, "--dry-run"]
    assert b"Zo\\xeb(" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
