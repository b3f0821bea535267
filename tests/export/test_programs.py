"""Saving programs, and playing them."""

import collections
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import opgen
import opgen_runtime
from opgen import Dim
from opgen._build.writer import zipped
from opgen_runtime._archive import checksum
from opgen_runtime._devices import get_device

Stats = collections.namedtuple("Stats", "mean top")
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((50, 24), np.float32)
ROWS = Dim("rows", min=1, max=1000)


def data(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def norm(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * w


def embed(batch, scale=2.0):
    y = TABLE[batch["ids"]] * scale + batch["extra"][0]
    return {"y": y, "stats": Stats(y.mean(-1), None)}


def programs():
    x, w = data(8, 24), data(24)
    batch = {"ids": np.zeros(8, np.int32), "extra": [x]}
    return {
        "norm": opgen.export(norm, (x, w), {"eps": 1e-3}, dynamic_shapes={"x": {0: ROWS}}),
        "grad": opgen.export(opgen.vjp(norm), (x, x, w), dynamic_shapes=({0: ROWS}, {0: ROWS}, None)),
        "embed": opgen.export(embed, (batch, 3.0), dynamic_shapes={"batch": {"ids": [ROWS], "extra": [{0: ROWS}]}}),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    paths = {}

    def path(device):
        if device not in paths:
            target = str(get_device(device).targets[0])
            paths[device] = opgen.save(programs(), tmp_path_factory.mktemp("programs") / "ops.opgen", [target])
        return paths[device]

    return path


@pytest.fixture
def ops(saved, device):
    return opgen_runtime.load(saved(device), device)


def close(found, wanted):
    np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 8, 333, 1000])
def test_a_program_gives_its_sources_results(ops, rows):
    x, w, dy = data(rows, 24), data(24), data(rows, 24)
    close(ops.programs["norm"](x, w), norm(x, w, 1e-3))
    for found, wanted in zip(ops.programs["grad"](dy, x, w), opgen.vjp(norm)(dy[:, ::-1][:, ::-1], x, w), strict=True):
        close(found, wanted)


def test_arguments_and_results_nest_and_captured_arrays_are_weights(ops):
    batch = {"extra": (data(5, 24),), "ids": np.array([3, -1, 0, 49, 7], np.int32)}
    found, wanted = ops.programs["embed"](batch), embed(batch, 3.0)
    assert [*found] == ["y", "stats"] and found["stats"]._fields == Stats._fields and found["stats"].top is None
    close(found["y"], wanted["y"])
    close(found["stats"].mean, wanted["stats"].mean)
    with pytest.raises(IndexError):
        ops.programs["embed"](batch | {"ids": batch["ids"] + 1})
    close(ops.programs["embed"](batch=batch, scale=3.0)["y"], wanted["y"])


def test_any_view_goes_in_and_any_goes_out(ops):
    program, x, w = ops.programs["norm"], data(14, 48), data(24)
    records = np.zeros((7, 24), [("flag", "u1"), ("x", "f4")])
    records["x"] = x[:7, :24]
    views = x[::2, 1::2], x[6::-1, :24], np.asfortranarray(x[:7, :24]), np.broadcast_to(w, (7, 24)), records["x"]
    for view in (*views, x[:7, :24].astype(">f4")):
        wanted = program(np.ascontiguousarray(view, np.float32), w)
        assert np.array_equal(program(view, w[::-1].copy()[::-1]), wanted)
    assert np.array_equal(program(ops.asarray(x)[:7, :24], ops.asarray(w)).numpy(), wanted)
    out = np.zeros((14, 48), np.float32)
    assert program(x[:7, :24], w, out=out[::2, ::2]).base is out
    assert np.array_equal(out[::2, ::2], wanted) and not out[1::2].any() and not out[:, 1::2].any()
    own = x[:7, :24].copy()
    assert np.array_equal(program(own, w, out=own), wanted)


def test_torchs_tensors_go_in_and_come_out(ops):
    torch = pytest.importorskip("torch")
    home = "cuda" if ops.device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    batch = {"ids": np.arange(9, dtype=np.int32), "extra": [data(9, 24)]}
    tensors = {
        "ids": torch.tensor(batch["ids"], device=home),
        "extra": [torch.tensor(batch["extra"][0].T, device=home).T],
    }
    found = ops.programs["embed"](tensors, device=ops.device)["y"]
    assert found.device.type == home
    close(found.cpu(), embed(batch, 3.0)["y"])


def test_threads_share_a_program(ops):
    program, w, xs = ops.programs["grad"], data(24), [data(3 + it % 5, 24) for it in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda x: program(x, x * x, w)[1], xs)]
    assert all(np.array_equal(it, program(x, x * x, w)[1]) for it, x in zip(found, xs))


@pytest.mark.parametrize(
    "name, arguments, keywords, message",
    [
        ("norm", [(1001, 24), (24,)], {}, r"x has the shape 1001x24 .* f32\[rows, 24\], with rows from 1 to 1,000"),
        ("norm", [(0, 24), (24,)], {}, "x has the shape 0x24 .* rows from 1 to"),
        ("norm", [(3, 25), (25,)], {}, r"x has the shape 3x25 .* declared as f32\[rows, 24\]"),
        ("norm", [(3, 24), (1, 24)], {}, r"w has the shape 1x24 .* declared as f32\[24\]"),
        ("norm", [(3, 24)], {"w": np.ones(24)}, r"w has .* the type f64, but was declared as f32\[24\]"),
        ("grad", [(3, 24), (4, 24), (24,)], {}, "x has the shape 4x24 .* and dy makes rows 3"),
        ("norm", [(3, 24)], {}, "is not given w"),
        ("norm", [(3, 24), (24,)], {"eps": 1e-5}, "eps was fixed as 0.001 at export, and cannot be 1e-05"),
        ("norm", [(3, 24), (24,)], {"bias": 1}, "has no argument bias"),
        ("norm", [(3, 24), (24,)], {"out": np.zeros((4, 24), np.float32)}, "out has shape 4x24"),
        ("embed", [(3,)], {}, "batch must be a dict with the keys 'ids', 'extra'"),
        ("nrom", [], {}, "no program 'nrom'; did you mean 'norm'"),
    ],
)
def test_a_call_outside_the_declaration_is_refused(saved, name, arguments, keywords, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        opgen_runtime.load(saved("cpu")).programs[name](*(data(*it) for it in arguments), **keywords)


def test_playing_imports_no_stage_of_the_compiler(saved):
    script = f"""
import sys, numpy as np, opgen_runtime
batch = {{"ids": np.zeros(2, np.int32), "extra": [np.ones((24, 2), np.float32).T]}}
opgen_runtime.load({str(saved("cpu"))!r}).programs["embed"](batch)
print(*sys.modules)"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    stages = {it.split(".")[1] for it in modules if it.startswith("opgen_runtime.")}
    assert "_program" in stages and not stages & {"_graph", "_partition", "_problems", "_schedule", "_launch", "_ops"}


def test_weights_are_aligned_safetensors_that_are_stored_once(saved):
    with zipfile.ZipFile(saved("cpu")) as archive:
        assert archive.testzip() is None
        (weight,) = safetensors.numpy.load(archive.read("weights.safetensors")).values()
    assert np.array_equal(weight, TABLE.ravel())
    assert saved("cpu").read_bytes().index(TABLE.tobytes()) % 64 == 0


def test_a_weight_is_what_it_was_at_export():
    table = np.ones(2**20 + 8, np.float32)
    program = opgen.export(lambda x: x * table[:4] + table.sum(), (data(4),))
    table[:] = 0
    assert program(np.ones(4, np.float32)).tolist() == [2**20 + 9] * 4


def test_equal_programs_give_equal_files(saved, tmp_path):
    again = opgen.save(programs(), tmp_path / "again.opgen", [str(get_device("cpu").targets[0])])
    assert again.read_bytes() == saved("cpu").read_bytes()


def play_all(path):
    stored, x = opgen_runtime.load(path).programs, data(3, 24)
    stored["norm"](x, x[0]), stored["grad"](x, x, x[0]), stored["embed"]({"ids": np.zeros(3, np.int32), "extra": [x]})


def test_a_damaged_weight_is_found(saved, tmp_path):
    content = bytearray(saved("cpu").read_bytes())
    content[content.index(TABLE.tobytes()) + 1000] ^= 1
    (tmp_path / "damaged.opgen").write_bytes(content)
    with pytest.raises(opgen.BundleError, match=r"weight .* does not match its checksum"):
        play_all(tmp_path / "damaged.opgen")


def test_a_bundle_that_another_tool_has_repacked_plays(saved, tmp_path):
    with (
        zipfile.ZipFile(saved("cpu")) as old,
        zipfile.ZipFile(tmp_path / "new.opgen", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    batch = {"ids": np.arange(3, dtype=np.int32), "extra": [data(3, 24)]}
    close(opgen_runtime.load(tmp_path / "new.opgen").programs["embed"](batch)["y"], embed(batch, 3.0)["y"])


def squarings(record):
    for _ in range(40):
        record["expressions"].append(["multiply", *[[len(record["expressions"]) - 1]] * 2])


@pytest.mark.parametrize(
    "member, change",
    [
        ("steps/0", lambda it: it["expressions"].append(["__import__('os').abort()", 1])),
        ("steps/0", lambda it: it["expressions"].append(["extent", "columns"])),
        ("steps/0", lambda it: it["expressions"].append(["add", [10**6], 1])),
        ("steps/0", squarings),
        ("steps/0", lambda it: it["variants"].clear()),
        ("steps/0", lambda it: it["variants"][0].update(guard="rows > 0")),
        ("steps/0", lambda it: it["variants"][0]["outputs"][0].update(shape=[-1, 24])),
        ("steps/0", lambda it: it["variants"][0]["steps"][0]["bindings"].pop()),
        ("steps/0", lambda it: it["variants"][0]["steps"][0].update(bindings=[0, 1, 99])),
        ("steps/0", lambda it: it["choices"][0][0]["words"].pop()),
        ("steps/0", lambda it: it["choices"][0][0].update(counts=[-1, 1])),
        ("steps/0", lambda it: it["modules"][0].update(module="0" * 64)),
        ("steps/2", lambda it: it["variants"][0].update(weights=["other"])),
        ("programs/0", lambda it: it["extents"].update(columns=[0, None])),
        ("programs/0", lambda it: it["inputs"][0].update(order=[0, 0])),
        ("programs/2", lambda it: it.update(results=["namedtuple", ["a; import os"], []])),
    ],
)
def test_an_inconsistent_program_is_a_bundle_error(saved, tmp_path, member, change):
    with zipfile.ZipFile(saved("cpu")) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = next(it for it in members if it.startswith(member) and it.endswith(".json"))
    record, manifest = json.loads(members[name]), json.loads(members["manifest.json"])
    change(record)
    members[name] = json.dumps(record).encode()
    manifest["checksums"][name] = checksum(members[name])
    members["manifest.json"] = json.dumps(manifest).encode()
    members["manifest.sha256"] = checksum(members["manifest.json"]).encode()
    weights = [members.pop("weights.safetensors")]
    (tmp_path / "changed.opgen").write_bytes(b"".join(zipped(members, weights)))
    with pytest.raises(opgen.BundleError):
        play_all(tmp_path / "changed.opgen")


@pytest.mark.slow
def test_a_record_that_is_passed_on_keeps_its_gaps(tmp_path):
    x = np.array([(1, 2.5), (3, -4)], np.dtype([("a", "u1"), ("b", "f4")], align=True))
    program = opgen.export(opgen.transform, (lambda v: v, x), dynamic_shapes=({0: opgen.Dim("n")},))
    y = opgen_runtime.load(opgen.save({"same": program}, tmp_path / "ops.opgen", ["cpu"])).programs["same"](x)
    assert y.dtype == x.dtype and y.tolist() == x.tolist()
