"""Help, completion, `opgen devices` and `opgen cache`."""

import json
import subprocess
import sys

import pytest
import typer

import opgen
from opgen._cli import app
from opgen._jit import cache as _cache
from opgen.compile import Source


def test_version(command):
    assert command("--version") == (0, f"opgen {opgen.__version__}\n", "")


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_is_plain_and_has_an_example(command, name):
    status, text, _ = command(f"{name} --help")
    assert status == 0 and "\x1b" not in text
    assert f"opgen {name}" in " ".join(text.split()[2:])


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("opgen dev", "devices"), ("opgen run argma", "argmax"), ("opgen run softmax --device vu", "vulkan")],
)
def test_shell_completion(command, monkeypatch, typed, offered):
    monkeypatch.setenv("_OPGEN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert command("")[1].split() == [offered]


def test_devices_gives_a_target_or_a_reason_for_every_kind(tmp_path):
    report = tmp_path / "devices.json"
    # In a process of its own, since opening a device and running nothing once crashed at exit.
    done = subprocess.run([sys.executable, "-m", "opgen", "devices", "--json", report], capture_output=True, text=True)
    assert done.returncode == 0 and "nanobind" not in done.stderr
    rows = json.loads(report.read_text())
    assert {row["name"].partition(":")[0] for row in rows} == {"cpu", "cuda", "rocm", "vulkan"}
    assert [line.split()[0] for line in done.stdout.splitlines()] == [row["name"] for row in rows]
    assert rows[0]["available"]
    assert all(row["target"] if row["available"] else row["problem"] for row in rows)


def test_cache_is_described_and_cleared(command, tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path))
    assert command("cache")[1] == f"{tmp_path}: 0 modules, 0.0 MB\n"
    _cache.store(Source("text", ()), bytes(300_000))
    foreign = tmp_path / "modules" / "notes.txt"
    foreign.write_text("not ours")
    assert command("cache")[1] == f"{tmp_path}: 1 module, 0.3 MB\n"
    assert command("cache path")[1] == f"{tmp_path}\n"
    assert command("cache clear") == (0, f"{tmp_path}: removed 1 module, 0.3 MB\n", "")
    assert list(foreign.parent.iterdir()) == [foreign]
