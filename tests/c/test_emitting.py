"""`opgen emit-c`: its files, its names and its refusals."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from from_c import LIBRARIES, WARNINGS, Failure, Library, compile_with, needs, run

import opgen
import opgen_runtime
from opgen._c import emit_c
from opgen._c.text import parameter_names, prefix_from
from opgen._jit import resolve_target
from opgen_runtime._archive import BundleFile, StoredCases, StoredProgram

GAINS = np.arange(5, dtype=np.float32)
EVERY_KIND = ["cpu", "cuda:sm_80", "rocm:gfx942", "vulkan:llvmpipe"]
FEWEST = dict.fromkeys(("cpu", "cuda", "rocm", "vulkan"), 0)
X = np.ones(5, np.float32)


def scaled(x):
    return x * GAINS


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name="ops.opgen", programs=("scaled",), targets=("cpu",)):
        return opgen.save(dict.fromkeys(programs, opgen.export(scaled, (X,))), name, targets)

    return save


@pytest.mark.no_compile
def test_names_become_identifiers():
    names = ["class", "Größe", "N", "n", "2nd", "名前", "x */ #include", "handle", "int64_t", "a.b[0]"]
    assert parameter_names([(it, "input") for it in names], ["handle"]) == [
        *("class_", "gro_e", "n", "n_2", "input2nd", "input", "x_include", "handle_2", "int64_t_", "a_b_0")
    ]
    assert [*map(prefix_from, ("my-ops.v2", "3d", "café"))] == ["my_ops_v2", "bundle_3d", "cafe"]
    for name in "math", "size", "pthread", "模型", "":
        with pytest.raises(opgen.InvalidArgument, match="give another with --prefix"):
            prefix_from(name)


def test_the_header_describes_each_program(saved, command):
    saved(programs=("scaled", "reset"))
    assert command("emit-c ops.opgen -o out") == (
        0,
        "Wrote out/ops.h, out/ops.safetensors, 13 sources and out/CMakeLists.txt.\n",
        "",
    )
    header = Path("out/ops.h").read_text()
    assert "/* scaled\n *   input   x: f32[5]\n *   output  y: f32[5]\n */\n" in header
    assert "int ops_scaled(ops_t *handle, void *stream, const float *x, float *y);" in header
    assert "int ops_reset_(ops_t *handle, void *stream," in header and "int ops_reset_shapes(" in header
    assert any(np.array_equal(it, GAINS) for it in safetensors.numpy.load_file("out/ops.safetensors").values())
    command("emit-c ops.opgen -o out --program reset")
    assert "scaled" not in Path("out/ops.h").read_text()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("ops.opgen --target cuda", "has no target cuda; it has cpu:"),
        ("ops.opgen --program scale", "did you mean 'scaled'?"),
        ("ops.opgen --prefix stdio", "is one of the system's names"),
        ("ops.opgen", "'scaled' and 'scaled_shapes' would both have a function"),
        ("absent.opgen", "cannot read absent.opgen"),
        (str(Path(__file__).parents[1] / "data/format1.opgen"), "has no programs"),
    ],
    ids=["target", "program", "prefix", "clash", "absent", "kernels"],
)
def test_a_refusal_names_its_cause_and_writes_nothing(saved, command, arguments, message):
    saved(programs=("scaled", "scaled_shapes"))
    status, _, errors = command(f"emit-c {arguments} -o out")
    assert status == 2 and message in errors and not Path("out").exists()


@pytest.mark.parametrize("name", ["ops.c", "ops.h", "CMakeLists.txt", "ops.safetensors"])
def test_a_users_file_is_not_replaced(saved, command, name):
    saved()
    Path(name).write_text("The user has written this.")
    status, _, errors = command("emit-c ops.opgen -o .")
    assert status == 2 and f"{name} was not written by emit-c" in errors
    assert Path(name).read_text() == "The user has written this."


@pytest.mark.slow
def test_emitting_again_leaves_nothing_of_dropped_targets(saved):
    bundle = saved(targets=EVERY_KIND)
    emit_c(bundle, Path("again"))
    for folder in "again", "fresh":
        emit_c(bundle, Path(folder), ["cpu"])
    again, fresh = ({it.name: it.read_bytes() for it in Path(folder).iterdir()} for folder in ("again", "fresh"))
    assert again == fresh and not any("vulkan" in it or "cuda" in it for it in fresh)


@needs("gcc", "g++", "clang", "clang++")
@pytest.mark.slow
@pytest.mark.parametrize("compiler, for_header", [("gcc", "g++"), ("clang", "clang++")])
def test_no_compiler_warns_whatever_the_names(tmp_path, compiler, for_header):
    def awkward(arrays, I, linux):  # noqa: E741
        return {'*/ "\\\n??/': arrays["a b"] + I, "new": linux.max()}

    arguments = {"a b": X, "a-b": X > 0}, X, X.astype(np.float16)
    program = opgen.export(awkward, arguments, dynamic_shapes=(None, None, {0: opgen.Dim("class")}), variants=FEWEST)
    emit_c(opgen.save({"int": program}, tmp_path / "my ops.opgen", EVERY_KIND), tmp_path)
    compile_with(tmp_path, tmp_path / "library.so", "-O2", "-shared", "-fPIC", compiler=compiler)
    for standard in "c++11", "gnu++20":
        assert not run(
            for_header,
            f"-std={standard}",
            *WARNINGS,
            "-fsyntax-only",
            "-include",
            tmp_path / "my_ops.h",
            "-xc++",
            "/dev/null",
        )
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", tmp_path / "library.so").splitlines()}
    assert all(it.startswith("my_ops_") and "_og_" not in it for it in exported)


@needs("cc", "cmake", "make")
@pytest.mark.slow
def test_two_bundles_share_a_folder_and_a_program(saved):
    emit_c(saved(), Path("out"))
    emit_c(opgen.save({"scaled": opgen.export(lambda x: x + GAINS * 2, (X,))}, "ops_cpu.opgen", ["cpu"]), Path("out"))
    Path("main.c").write_text("""
        #include <stdio.h>
        #include "ops.h"
        #include "ops_cpu.h"
        int main(void) {
          ops_t *a;
          ops_cpu_t *b;
          float x[5] = {1, 1, 1, 1, 7};
          if (ops_open(&a, "auto", "out/ops_cpu.safetensors") != OPGEN_BAD_WEIGHTS) return 1;
          if (ops_open(&a, "auto", "out/ops.safetensors")) return 2;
          if (ops_cpu_open(&b, "cpu", "out/ops_cpu.safetensors")) return 2;
          if (ops_scaled(a, NULL, x, x) || ops_cpu_scaled(b, NULL, x, x)) return 3;
          printf("%g", x[4]);
        }""")
    run("cc", "main.c", *Path("out").glob("*.c"), "-Iout", *LIBRARIES)
    assert run("./a.out") == "36"
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(main C)", "add_subdirectory(out)"]
    lines += ["add_executable(main main.c)", "target_link_libraries(main ops ops_cpu)"]
    Path("CMakeLists.txt").write_text("\n".join(lines))
    run("cmake", "-B", "build")
    run("cmake", "--build", "build")
    assert run("build/main") == "36"


@needs("cc")
@pytest.mark.slow
def test_a_processor_without_the_features_is_refused(saved, tmp_path):
    other = "cpu:x86-64-v3" if resolve_target("cpu").arch == "aarch64" else "cpu:aarch64"
    with pytest.raises(Failure, match=f"this processor's features are those of .*has code only for {other}"):
        Library(saved(targets=[other]), tmp_path / "out").on("cpu").__enter__()


@needs("cc")
def test_verify_finds_a_wrong_kernel_that_no_case_would_choose(tmp_path, monkeypatch):
    """The last alternative serves only huge arrays. Here it is another function's."""
    shapes = {"dynamic_shapes": ({0: opgen.Dim("n", min=1)},)}
    programs = {name: opgen.export(it, (X,), **shapes) for name, it in (("f", lambda x: -x), ("g", lambda x: abs(x)))}
    bundle, target = opgen.save(programs, tmp_path / "ops.opgen", ["cpu"]), resolve_target("cpu")
    f, g = (
        it.program_on(target).variants[0].steps[0].alternatives for it in opgen_runtime.load(bundle).programs.values()
    )
    module = BundleFile.module
    monkeypatch.setattr(BundleFile, "module", lambda self, it: module(self, g[-1].module if it == f[-1].module else it))
    with Library(bundle, tmp_path / "out").on("cpu") as library:
        assert len(f) > 1 and library.call(opgen_runtime.load(bundle).programs["f"], [X], [X])[0].tolist() == [-1] * 5
        with pytest.raises(Failure, match=r"8, 'f at n=\d+: element \d+ of y is .*, but should be from"):
            library.check("verify", library.handle)


@needs("cc")
@pytest.mark.slow
def test_a_program_without_cases_does_not_pass(saved, tmp_path, monkeypatch):
    bundle = saved()
    monkeypatch.setattr(StoredProgram, "cases", StoredCases([], "none could be made"))
    with (
        Library(bundle, tmp_path / "out").on("cpu") as library,
        pytest.raises(Failure, match="9, 'scaled has no stored"),
    ):
        library.check("verify", library.handle)
