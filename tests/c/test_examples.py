"""The examples in C and C++, built as their own instructions say."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from from_c import FOLDER, compile_with, need_vulkans_headers, needs, run

from opgen_runtime._devices import get_device

pytestmark = [needs("cc"), pytest.mark.slow_cases]


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))  # Mesa complains without one.
    return lambda name: monkeypatch.chdir(shutil.copytree(FOLDER.parents[1] / "examples" / name, tmp_path / name))


@needs("c++")
def test_the_manuals_page_leads_to_a_linked_program(tmp_path, monkeypatch, command):
    page = (FOLDER.parents[1] / "docs/c.md").read_text(encoding="utf-8")
    recipe, generating, declaration, source, linking = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:5]
    monkeypatch.chdir(tmp_path)
    Path("ops.toml").write_text(recipe.replace("x86-64-v3", get_device("cpu").targets[0].arch))
    Path("main.cpp").write_text(source)
    assert all(command(it.removeprefix("opgen "))[0] == 0 for it in generating.splitlines())
    assert declaration in Path("out/ops.h").read_text()
    assert f"It prints `{run('bash', '-ec', linking).strip()}`." in page


@needs("cmake", "make", "c++")
def test_softmax_and_prelu_from_cpp(example, command, device):
    example("cpp_operators")
    if device == "vulkan":
        need_vulkans_headers()
    assert command("build ops.toml --dry-run")[0] == 0
    assert command(f"build ops.toml --target {get_device(device).targets[0]}")[0] == 0
    assert command("emit-c ops.opgen -o out")[0] == 0
    run("cmake", "-B", "build", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    run("cmake", "--build", "build")
    assert run("build/operators").splitlines() == [
        f"verified on {get_device(device).name}",
        "softmax: 0.09 0.245 0.665 0.333 0.333 0.333",
        "prelu: 1 2 3 -1 -1 -1",
    ]


def test_a_language_model_writes_the_tokens_that_torch_does(example, command, device, monkeypatch):
    torch, _ = map(pytest.importorskip, ("torch", "transformers"))
    example("c_language_model")
    monkeypatch.setattr(sys, "argv", ["export.py", "--tiny", "--target", str(get_device(device).targets[0])])
    model, _ = runpy.run_path("export.py", run_name="__main__")["tiny_model"]()
    assert command("emit-c model.opgen -o out")[0] == 0
    compile_with("out", Path("generate"), "main.c")
    tokens = [*b"Once upon a time"]
    for _ in range(24):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    written = subprocess.run(["./generate", device, "24", "Once upon a time"], capture_output=True, check=True).stdout
    assert written == bytes(tokens) + b"\n" and len(set(tokens[16:])) > 8
