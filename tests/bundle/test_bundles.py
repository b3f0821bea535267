"""Building, loading and running bundles."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._build import building
from opgen._build.writer import zipped
from opgen_runtime._bundle import source
from opgen_runtime._bundle.archive import Archive
from opgen_runtime._devices import get_device
from opgen_runtime._devices import targets as _targets
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.check import check_case

FIXED = {"kernel": [{"op": "softmax", "shape": "4x8"}]}
FIXED_TEXT = '[[kernel]]\nop = "softmax"\nshape = "4x8"\n'
OPEN = {"variants": 2, "kernel": [{"op": "softmax", "shape": "?x?"}, {"op": "softmax", "shape": "4x8"}]}
X = np.random.default_rng(0).standard_normal((4, 8), np.float32)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.toml").write_text(FIXED_TEXT)


def built(recipe, device="cpu"):
    return opgen_runtime.load(opgen.build(recipe, "ops.opgen", [device]), device)


def chosen(operators, **entry):
    problem = Case.from_entry(entry).planned()[0].problems[0]
    return Scheduled(problem, operators._source, get_device("cpu").targets).choice.kernel


@pytest.mark.slow_cases("vulkan", but="301x7")
@pytest.mark.parametrize(
    "entry",
    [
        *({"shape": shape} for shape in ("1x1", "0x5", "3x0", "301x7", "5x1027", "2x300007")),
        {"shape": "33x65", "axis": 0},
        {"shape": "9x31", "strides": [-100, 3], "offset": 1},
    ],
    ids=str,
)
def test_run_time_extents_serve_any_shape(device, entry):
    outcome = check_case(built(OPEN, device), Case.from_entry({"op": "softmax", **entry}), device)
    assert outcome.status == "passed", outcome.message


def test_the_most_specific_kernel_is_chosen():
    ops = built(OPEN)._operators
    assert chosen(ops, op="softmax", shape="4x8") == chosen(opgen._operators, op="softmax", shape="4x8")
    assert chosen(ops, op="softmax", shape="500x999").accesses[0].lanes == "vector"
    assert chosen(ops, op="softmax", shape="500x999", strides=[2000, 2]).accesses[0].lanes == "strided"


def test_a_bundle_outlives_the_rules_that_made_it(monkeypatch):
    ops, rule = built(OPEN), source.default_kernel

    def other_rule(*problem):
        return rule(*problem)._replace(schedule=rule(*problem).schedule._replace(unroll=7))

    monkeypatch.setattr(source, "default_kernel", other_rule)
    assert ops.softmax(X).tobytes() == opgen.softmax(X).tobytes()
    assert check_case(ops, Case.from_entry({"op": "softmax", "shape": "7x333"}), "cpu").status == "passed"


@pytest.mark.slow
def test_side_kernels_come_with_a_blocked_entry():
    ops = built({"variants": 0, "kernel": [{"op": "prelu", "shape": "2x?x?x5", "layout": "nChw16c"}]})
    for shape in (2, 19, 3, 5), (2, 32, 1, 5), (2, 3, 7, 5):
        x = -np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        y = ops.prelu(ops.asarray(x, layout="nChw16c"), np.full(shape[1], 0.5, np.float32))
        assert (y.numpy() == x / 2).all()
        assert y.storage().sum() == (x / 2).sum()


def test_an_empty_reduction_is_served():
    ops = built({"variants": 0, "kernel": [{"op": "soft_margin_loss", "shape": "?"}]})
    assert np.isnan(ops.soft_margin_loss(X[0, :0], X[0, :0]))


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda ops: ops.softmax(X.astype(np.float16)), "takes x as f32, not f16"),
        (lambda ops: ops.softmax(np.tile(X, 300)), "the rows are too long"),
        (lambda ops: ops.transform(lambda v: v * v + 2, X), "is another operation"),
        (lambda ops: ops.prepare("log_softmax", X)(X), "is another operation"),
        (lambda ops: ops.asarray(X, layout="ba").numpy(), "is another operation"),
    ],
)
def test_a_miss_says_why_and_gives_the_entry_that_mends_it(call, reason):
    with pytest.raises(opgen.KernelNotFound, match=reason) as miss:
        call(built(FIXED))
    entry = str(miss.value)[str(miss.value).index("[[kernel]]") :]
    assert np.array_equal(call(built(tomllib.loads(entry))), call(opgen))


def test_the_best_target_is_picked_and_a_foreign_one_refused(monkeypatch):
    here = [*map(str, get_device("cpu").targets)]
    foreign = "cpu:x86-64-v3" if here == ["cpu:aarch64"] else "cpu:aarch64"
    assert opgen_runtime.load(opgen.build(FIXED, "a.opgen", [foreign, *here[::-1]])).target == here[0]
    with pytest.raises(opgen.DeviceError, match=f"{foreign} needs .* which this processor lacks"):
        opgen_runtime.load(opgen.build(FIXED, "b.opgen", [foreign]))
    monkeypatch.setattr(get_device("cpu"), "targets", (_targets.parse_target("cpu:x86-64-v2"),))
    with pytest.raises(opgen.DeviceError, match="--target cpu:x86-64-v2"):
        opgen_runtime.load(opgen.build(FIXED, "c.opgen", ["cpu:x86-64-v3"]))


def test_a_bundle_is_a_plain_zip_that_stores_equal_modules_once():
    path = opgen.build(FIXED, "ops.opgen", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"])
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("manifest.json"))["targets"] == ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"]
        kinds = sorted(name.rpartition(".")[2] for name in archive.namelist())
    assert kinds == ["json"] * 5 + ["sha256", "vmfb", "vmfb"]


def test_equal_inputs_give_equal_bytes_whoever_compiles(tmp_path, monkeypatch):
    first = opgen.build("ops.toml", "first.opgen").read_bytes()
    with ThreadPoolExecutor(1) as executor:
        assert opgen.build(FIXED, "second.opgen", executor=executor).read_bytes() == first
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-m", "opgen", "build", "ops.toml", "--jobs", "1"], check=True)
    assert (tmp_path / "ops.opgen").read_bytes() == first


@pytest.mark.slow
def test_dask_builds_the_same_bundle():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        spread = opgen.build(OPEN, "dask.opgen", executor=client.get_executor())
    assert spread.read_bytes() == opgen.build(OPEN, "local.opgen").read_bytes()


def refuse(*arguments):
    raise opgen.CompileError("no")


def no_space(descriptor):
    raise OSError(28, os.strerror(28))


@pytest.mark.parametrize(
    "owner, name, fault, message", [(building, "cached_module", refuse, "no"), (os, "fsync", no_space, "No space left")]
)
def test_a_failed_build_leaves_the_earlier_bundle(tmp_path, monkeypatch, owner, name, fault, message):
    before = opgen.build(FIXED, "ops.opgen").read_bytes()
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(opgen.OpgenError, match=message):
        opgen.build(OPEN, "ops.opgen")
    assert (tmp_path / "ops.opgen").read_bytes() == before
    assert sorted(os.listdir()) == ["ops.opgen", "ops.toml"]


def test_a_build_killed_while_it_writes_leaves_the_earlier_bundle(tmp_path):
    (tmp_path / "ops.opgen").write_bytes(b"earlier")
    script = "import os, opgen; os.fsync = lambda _: os.kill(os.getpid(), 9); opgen.build('ops.toml', 'ops.opgen')"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert (tmp_path / "ops.opgen").read_bytes() == b"earlier"


def test_verify_runs_every_kernel_and_names_the_device(device, command, tmp_path):
    kernels = Archive(built(OPEN, device)._operators._archive.path).kernels(get_device(device).targets[0])
    assert command(f"verify ops.opgen --device {device} --json r.json --junit r.xml")[0] == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["counts"]["passed"] == len(report["results"])
    assert sum("look-up" not in it["name"] for it in report["results"]) == len(kernels)
    assert report["driver"] == get_device(device).driver
    assert ElementTree.parse("r.xml").find("*/property[@name='model']").get("value") == get_device(device).model
    assert max(len(it.witnesses) for it in kernels) >= 3


def test_verify_catches_a_wrong_kernel_that_calls_would_seldom_get(command, monkeypatch):
    compile_job = building.compile_job

    def with_a_wrong_general_kernel(job):
        kernel, target = job
        wrong = kernel._replace(formula=kernel.formula._replace(op="log_softmax"))
        return compile_job((wrong if kernel.wide else kernel, target))

    monkeypatch.setattr(building, "compile_job", with_a_wrong_general_kernel)
    built(OPEN)
    status, output, _ = command("verify ops.opgen")
    assert status == 1
    assert " 1 failed" in output
    status, output, _ = command(output.partition("repeat: opgen ")[2].splitlines()[0])
    assert (status, "0 passed, 1 failed" in output) == (1, True)


def test_a_large_fixed_shape_is_verified_on_a_smaller_one():
    archive = built({"kernel": [{"op": "softmax", "shape": "100000x4099"}]})._operators._archive
    (witness,) = map(Case.from_entry, archive.cases["witnesses"])
    assert witness.first.size <= 2**22


def test_a_named_function_is_stored_as_data(tmp_path, command):
    (tmp_path / "bundled_functions.py").write_text("def shifted(v):\n    return v * v + 2\n")
    ops = built({"kernel": [{"op": "transform", "shape": "4x8", "function": "bundled_functions:shifted"}]})
    np.testing.assert_allclose(ops.transform(sys.modules.pop("bundled_functions").shifted, X), X * X + 2, rtol=1e-6)
    (tmp_path / "bundled_functions.py").unlink()
    assert command("verify ops.opgen")[0] == 0


def test_an_extracted_module_runs_under_the_stock_tool(device, command):
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("iree-run-module", path=path):
        pytest.skip("iree-run-module is not installed")
    built(FIXED, device)
    status, script, _ = command("inspect ops.opgen --extract 0 -o 'a folder'")
    assert status == 0
    subprocess.run(script, shell=True, check=True, env=os.environ | {"PATH": path})
    x, y = (np.fromfile(f"a folder/{name}.bin", np.float32, 32).reshape(4, 8) for name in ("buffer0", "result1"))
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=2e-6)


def test_inspect_and_bench(command, tmp_path):
    assert command("build ops.toml")[0] == 0
    status, output, _ = command("inspect ops.opgen --json contents.json")
    (kernel,) = json.loads((tmp_path / "contents.json").read_text())["kernels"]
    assert (status, kernel["name"] in output, "softmax" in output) == (0, True, True)
    assert len(zipfile.ZipFile("ops.opgen").read(kernel["module"])) == kernel["bytes"]
    assert command("bench ops.opgen --json times.json")[0] == 0
    assert json.loads((tmp_path / "times.json").read_text())[0]["case"]["shape"] == "4x8"


@pytest.mark.parametrize(
    "line",
    [
        "verify missing.opgen",
        "verify ops.toml",
        "verify ops.opgen --only prelu",
        "verify ops.opgen --json ops.opgen",
        "inspect empty.opgen",
        "inspect ops.opgen --extract 7",
        "bench ops.opgen --shape 4x4",
        "build ops.toml -o ops.toml",
        "build ops.toml -o nowhere/ops.opgen",
        "build ops.toml --target cuda:sm_20",
    ],
)
def test_bad_input_is_a_message_and_status_2(command, tmp_path, line):
    before = opgen.build(FIXED, "ops.opgen").read_bytes()
    (tmp_path / "empty.opgen").write_bytes(*zipped({}))
    status, _, errors = command(line)
    assert (status, errors.startswith("error: ")) == (2, True)
    assert ((tmp_path / "ops.opgen").read_bytes(), (tmp_path / "ops.toml").read_text()) == (before, FIXED_TEXT)


def test_the_runtimes_command_line_imports_no_compiler():
    opgen.build(FIXED, "ops.opgen")
    command = [sys.executable, "-X", "importtime", "-m", "opgen_runtime", "verify", "ops.opgen"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "2 passed, 0 failed" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"opgen", "jinja2", "iree.compiler", "typer", "torch"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_f16_is_exact_on_processors_without_f16c():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    entry = {"op": "transform", "shape": 2**16, "function": "x0"}
    kernels = [entry | {"dtype": "f16", "out_dtype": "f32"}, entry | {"out_dtype": "f16"}]
    ops = opgen_runtime.load(opgen.build({"kernel": kernels}, "ops.opgen", ["cpu:x86-64-v2"]))
    singles = ops.transform(lambda v: v, halves, dtype="f32")
    np.testing.assert_array_equal(singles, halves.astype(np.float32), strict=True)
    with np.errstate(all="ignore"):
        ties = (singles + np.nextafter(halves, np.float16(np.inf)).astype(np.float32)) / 2
        for x in singles, ties, np.nextafter(ties, 0), singles * 1.0004:
            np.testing.assert_array_equal(ops.transform(lambda v: v, x, dtype="f16"), x.astype(np.float16))
