"""Programs from a recipe's named entries, and in `run`, `bench` and `inspect`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
import opgen_runtime
from opgen._build import export_named, read_recipe

RECIPE = """
variants = 0

[[kernel]]
name = "softmax"
op = "softmax"
shape = "?rows x 40"
axis = 0
extents = { rows = [1, 500] }

[[kernel]]
name = "split"
op = "fuse"
function = "split_layer:split"
shape = "?x40"
inputs = [{}, "40", "()"]

[[kernel]]
op = "argmax"
shape = "6x40"
"""
LAYER = """
import numpy as np
SHIFT = np.arange(40, dtype=np.float32)
def split(x, w, gain):
    return {"scaled": x * w * gain, "parts": (x + SHIFT, None)}
"""
X = np.random.default_rng(0).standard_normal((6, 40), np.float32)
W = np.linspace(-1, 1, 40, dtype=np.float32)
both_commands = pytest.mark.parametrize("program", ["opgen", "opgen_runtime"])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    (folder / "split_layer.py").write_text(LAYER)
    (folder / "ops.toml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return opgen.build(folder / "ops.toml", folder / "ops.opgen")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("w.npy", W)
    np.savez("all.npz", gain=np.float32(2), w=W, x=X)


def signature(**entry):
    return repr(export_named(read_recipe({"kernel": [{"name": "it", **entry}]}))["it"]).partition("(")[2][:-1]


def test_a_recipe_mixes_programs_and_entries(bundle):
    ops = opgen_runtime.load(bundle)
    assert [*ops.programs] == ["softmax", "split"]
    assert_allclose(ops.programs["softmax"](X), np.exp(X) / np.exp(X).sum(0), rtol=1e-5)
    assert_array_equal(ops.argmax(X), X.argmax(1))
    with pytest.raises(opgen.InvalidArgument, match="rows from 1 to 500"):
        ops.programs["softmax"](np.zeros((501, 40), np.float32))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (
            {"op": "prelu", "shape": "?x?x3", "dtype": "bf16"},
            "x: bf16[axis0, axis1, 3], weights: bf16[axis1]); axis0 from 0 up; axis1 from 0 up",
        ),
        (
            {"op": "prelu", "shape": "2x?cx?", "weights": "?", "extents": {"axis2": {"max": 9}, "c": [2, 2]}},
            "x: f32[2, c, axis2], weights: f32[c]); c from 2 to 2; axis2 from 0 to 9",
        ),
        (
            {"op": "cross_entropy", "shape": ["?n", 10], "extents": {"n": {"min": 5000}}},
            "logits: f32[n, 10], labels: s64[n]); n from 5,000 up",
        ),
        (
            {"op": "fuse", "function": "x0[x1]", "shape": "?max, 8", "inputs": [{}, {"shape": "?k", "dtype": "s32"}]},
            "x0: f32[max, 8], x1: s32[k]); max from 0 up; k from 0 up",
        ),
        (
            {"op": "fuse", "function": "x0[::2] + x0[1::2]", "shape": "2*?pairs"},
            "x0: f32[2*pairs]); pairs from 0 up",
        ),
        (
            {"op": "softmax", "shape": "?rowsx8", "post_ops": [["add", {"shape": "?x1"}], "relu"]},
            "x: f32[rows, 8], post_ops[0][1]: f32[rows, 1]); rows from 0 up",
        ),
    ],
)
def test_question_marks_become_extents(entry, expected):
    assert signature(**entry) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": ["f32", "f16"]}, "dtype has a list"),
        ({"op": ["softmax", "log_softmax"]}, "op has a list"),
        ({"shape": "*"}, r"in place of \*"),
        ({"axis": "*"}, r"in place of \*"),
        ({"op": "prelu", "weights": "*"}, r"in place of \*"),
        ({"name": ["a", "b"]}, "name must be printable text"),
        ({"dynamic": True}, "in place of dynamic"),
        ({"out": "x"}, "out belongs to a call"),
        ({"shape": "?rows 8"}, r"as in \?rows x 1000"),
        ({"extents": {"row": [1, 2]}}, "none of the entry's shapes.*rows"),
        ({"extents": {"rows": 7}}, r"needs \[least, most\]"),
        ({"extents": {"rows": [3, 2]}}, "min <= max"),
        ({"extents": [1, 2]}, "extents is a table"),
        ({"op": "transform", "function": "x0", "inputs": [{"counting": 0}]}, "counting input"),
        ({"op": "fuse", "function": "math:sqrt"}, "entry 1"),
    ],
)
def test_what_is_no_single_program_is_refused(change, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        signature(**{"op": "softmax", "shape": "?rows x 8", **change})


def test_names_are_distinct_and_extents_need_one():
    entry = {"op": "softmax", "shape": "?x8"}
    with pytest.raises(opgen.InvalidArgument, match="entry 2: an earlier entry is named a too"):
        read_recipe({"kernel": [entry | {"name": "a"}] * 2})
    with pytest.raises(opgen.InvalidArgument, match="give the entry a name"):
        read_recipe({"kernel": [entry | {"extents": {}}]})


def test_a_dry_run_counts_the_kernels_that_variants_allows(command):
    def count(variants):
        Path("r.toml").write_text(f'[[kernel]]\nname = "s"\nop = "softmax"\nshape = "?x?"\nvariants = {variants}')
        status, out, _ = command("build r.toml --dry-run --target cuda:sm_80")
        assert status == 0 and out.startswith("s(x: f32[axis0, axis1])")
        return int(out.split()[-2])

    assert count(0) < count(3) and not Path("r.opgen").exists()


@both_commands
def test_a_programs_name_wins_over_an_operators(command, bundle, program):
    assert command(f"run softmax x.npy --bundle {bundle} -o y.npy", program) == (0, "y.npy  6x40 f32\n", "")
    assert_allclose(np.load("y.npy").sum(0), 1, rtol=1e-5)
    assert command(f"run argmax x.npy --bundle {bundle} -o y.npy", program)[0] == 0
    assert_array_equal(np.load("y.npy"), X.argmax(1))


@both_commands
@pytest.mark.parametrize("inputs", ["x.npy w.npy 2", "gain=2 w=all.npz x.npy", "all.npz", "x=all.npz:x all.npz"])
def test_inputs_go_by_position_or_name_and_results_are_named(command, bundle, program, inputs):
    assert command(f"run split --bundle {bundle} -o y.npz {inputs}", program)[0] == 0
    with np.load("y.npz") as results:
        assert [*results] == ["scaled", "parts.0"]
        assert_array_equal(results["scaled"], X * W * 2)
        assert_array_equal(results["parts.0"], X + np.arange(40, dtype=np.float32))


@pytest.mark.parametrize("saved", [np.asfortranarray(X), X.astype(">f4")], ids=["fortran", "big-endian"])
def test_how_an_input_was_saved_makes_no_difference(command, bundle, saved):
    np.save("a=b.npy", saved)
    assert command(f"run softmax a=b.npy --bundle {bundle} -o y.npy")[0] == 0
    assert_array_equal(np.load("y.npy"), opgen_runtime.load(bundle).programs["softmax"](X))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run split x.npy w.npy", "split takes 3 inputs (x, w, gain), not 2"),
        ("run split x.npy v=w.npy 2", "split has no input 'v'"),
        ("run split x=x.npy x=x.npy 2", "x is given twice"),
        ("run split x.npy 1 2", "w is f32[40], so it needs a file"),
        ("run split w.npy w.npy 2", "declared as f32[axis0, 40]"),
        ("run softmax x.npy --axis 1", "leave out --axis"),
        ("run spilt x.npy", "split"),
        ("inspect split --extent rows=3", "split has no extent 'rows'"),
        ("bench softmax --extent rows=501", "rows from 1 to 500"),
        ("inspect softmax --target cuda", "has no target cuda"),
    ],
)
def test_bad_input_is_named(command, bundle, line, message):
    status, _, error = command(f"{line} --bundle {bundle}" + " -o y.npz" * line.startswith("run"))
    assert status == 2 and message in error and not Path("y.npz").exists()


@both_commands
def test_inspect_lists_programs_and_shows_one(command, bundle, program):
    line = "softmax(x: f32[rows, 40], axis=0) -> y: f32[rows, 40]; rows from 1 to 500"
    assert f"program {line}" in command(f"inspect {bundle}", program)[1].splitlines()
    status, out, _ = command(f"inspect {bundle} --extent axis0=100 split --json it.json", program)
    shown = json.loads(Path("it.json").read_text())
    assert status == 0 and "at axis0=100" in out and "weights 0.2 kB" in out
    assert shown["memory"] == {"inputs": 16164, "results": 32000, "weights": 160, "arena": 0}
    assert {name for step in shown["steps"] for name in step["arrays"]} == {
        *["x", "w", "gain", "weight0", "scaled", "parts.0"]
    }
    assert all(step["elements"] == 4000 and step["kernel"] < len(shown["kernels"]) for step in shown["steps"])


@both_commands
def test_bench_times_a_program_beside_a_copy_of_its_bytes(command, bundle, program, monkeypatch):
    monkeypatch.setattr("opgen_runtime._verify.timing.seconds_per_call", lambda call, device: [call(), 1.0][1])
    assert command(f"bench {bundle} split --extent axis0=100 --json t.json", program)[0] == 0
    (row,) = json.loads(Path("t.json").read_text())
    assert (row["program"], row["extents"], row["nbytes"]) == ("split", {"axis0": 100}, 16164 + 32000 + 160)
    assert "softmax at rows=500" in command(f"bench {bundle} --only softmax", program)[1]


@both_commands
def test_verify_reports_programs_and_kernels(command, bundle, program):
    status, out, _ = command(f"verify {bundle} --json all.json --junit all.xml", program)
    results = json.loads(Path("all.json").read_text())["results"]
    assert status == 0 and {it["status"] for it in results} == {"passed"}
    assert {it["op"] for it in results} >= {"softmax", "split", "argmax"} and 'classname="split"' in Path(
        "all.xml"
    ).read_text()
    assert all(f" at rows={rows} " in out for rows in (1, 16, 19, 500))
    own = [it["name"] for it in results if it["op"] == "split"]
    command(f"verify {bundle} --only split --shard 2/2 --json some.json", program)
    assert [it["name"] for it in json.loads(Path("some.json").read_text())["results"]] == own[1::2]
    assert "\n1 passed, 0 failed" in command(f"verify {bundle} --only {own[0].split()[0]}", program)[1]


def test_running_and_inspecting_a_program_import_no_planner(bundle):
    script = f"""
import sys
from opgen_runtime.__main__ import main
for words in (["run", "softmax", "x.npy", "-o", "y.npy"], ["inspect", "softmax"]):
    sys.argv[1:] = [*words, "--bundle", {str(bundle)!r}]
    assert not main()
assert not {{f"opgen_runtime.{{it}}" for it in ("_graph", "_partition", "_schedule", "_ops")}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
