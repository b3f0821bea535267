"""`opgen run`, and the files that it reads and writes."""

import io
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import opgen

X = np.random.default_rng(0).standard_normal((6, 40), np.float32)
PROBS = np.exp(X) / np.exp(X).sum(-1, keepdims=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def test_softmax(command, device):
    assert command(f"run softmax x.npy --axis -1 --device {device} -o y.npy") == (0, "y.npy  6x40 f32\n", "")
    assert_allclose(np.load("y.npy"), PROBS, rtol=1e-5)


CALLS = {
    "softmax": ("x.npy --axis 0", lambda: opgen.softmax(X, 0)),
    "log_softmax": ("x.npy --dtype f16", lambda: opgen.log_softmax(X, dtype="f16")),
    "softmax_backward": ("p.npy x.npy", lambda: opgen.softmax_backward(PROBS, X)),
    "log_softmax_backward": ("p.npy x.npy", lambda: opgen.log_softmax_backward(PROBS, X)),
    "attention": ("x.npy p.npy x.npy --set is_causal=true", lambda: opgen.attention(X, PROBS, X, is_causal=True)),
    "prelu": ("x.npy 0.25", lambda: opgen.prelu(X, 0.25)),
    "prelu_backward": ("x.npy p.npy --set weights=-0.5", lambda: opgen.prelu_backward(X, -0.5, PROBS)),
    "soft_margin_loss": ("x.npy p.npy --reduction sum", lambda: opgen.soft_margin_loss(X, PROBS, "sum")),
    "soft_margin_loss_backward": ("x.npy p.npy 2", lambda: opgen.soft_margin_loss_backward(X, PROBS, 2)),
    "min": ("x.npy --set keepdims=true", lambda: (X.min(1, keepdims=True), X.argmin(1, keepdims=True))),
    "max": ("x.npy --axis 0", lambda: (X.max(0), X.argmax(0))),
    "argmin": ("x.npy --set index_dtype=int32", lambda: X.argmin(1).astype(np.int32)),
    "argmax": ("x.npy", lambda: X.argmax(1)),
    "reorder": ("x.npy --set layout=aB16b", lambda: X),
    "transform": ("x.npy p.npy --function numpy:maximum", lambda: np.maximum(X, PROBS)),
    "transform_reduce": ("x.npy --function numpy:abs --set op=max", lambda: abs(X).max()),
}


@pytest.mark.slow_cases(but="^(softmax|prelu_backward|max|transform_reduce)$")
@pytest.mark.parametrize("op", CALLS)
def test_each_operator_gives_what_the_call_does(command, op):
    np.save("p.npy", PROBS)
    arguments, call = CALLS[op]
    assert command(f"run {op} {arguments} -o out.npz")[0] == 0
    expected = call()
    with np.load("out.npz") as results:
        for got, wanted in zip(results.values(), expected if isinstance(expected, tuple) else [expected], strict=True):
            assert_array_equal(got, wanted, strict=True)


def test_a_function_comes_from_the_working_folder(command):
    Path("blends.py").write_text(
        "def both(a, b):\n    return a + b, a * b\n\ndef broken(a):\n    return a + {}['gain']\n"
    )
    assert command("run transform x.npy 2 --function blends:both -o y.safetensors")[0] == 0
    assert_array_equal(list(load_file("y.safetensors").values()), [X + 2, X * 2])
    status, _, message = command("run transform x.npy --function blends:broken -o y.npy")
    assert status == 2 and "gain" in message


def test_several_results_go_to_several_files_or_names(command):
    assert command("run max x.npy -o v.npy -o more.safetensors:where")[0] == 0
    assert_array_equal(np.load("v.npy"), X.max(1))
    assert_array_equal(load_file("more.safetensors")["where"], X.argmax(1))
    assert command("run max x.npy -o both.npz:file -o both.npz")[0] == 0
    with np.load("both.npz") as both:
        assert list(both) == ["file", "indices"]


def test_arrays_are_found_by_name(command):
    save_file({"act.weight": np.full(40, 0.5, np.float32), "other": X}, "model.safetensors")
    np.savez_compressed("call.npz", x=X, weights=np.full(40, 0.5, np.float32))
    for inputs in ("x.npy model.safetensors:act.weight", "call.npz call.npz"):
        assert command(f"run prelu {inputs} -o y.npy")[0] == 0
        assert_array_equal(np.load("y.npy"), np.maximum(X, X / 2))


def test_a_post_op_reads_its_operand_from_a_file(command):
    assert command("""run softmax x.npy --set 'post_ops=[["add", {"file": "x.npy"}]]' -o y.npy""")[0] == 0
    assert_allclose(np.load("y.npy"), PROBS + X, atol=1e-6)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_safetensors_carries_the_narrow_types(command, dtype):
    save_file({"logits": X.astype(dtype)}, "x.safetensors")
    assert command("run softmax x.safetensors -o y.safetensors")[0] == 0
    ((name, stored),) = safetensors.deserialize(Path("y.safetensors").read_bytes())
    assert (name, bytes(stored["data"])) == ("y", opgen.softmax(X.astype(dtype)).tobytes())


@pytest.mark.parametrize("saved", [np.asfortranarray(X), X.astype(">f4")], ids=["fortran", "big-endian"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_how_a_file_was_saved_makes_no_difference(command, saved, version):
    with open("my logits.NPY", "wb") as file:
        np.lib.format.write_array(file, saved, version)
    assert command("run softmax 'my logits.NPY' -o y.safetensors")[0] == 0
    assert_allclose(load_file("y.safetensors")["y"], PROBS, rtol=1e-5)


def written(write, *arguments, **keywords):
    file = io.BytesIO()
    write(file, *arguments, **keywords)
    return file.getvalue()


def header(shape):
    return written(np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": shape})


def zipped(file, name, content):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, content)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


GOOD, GOOD_ARCHIVE = written(np.save, X), written(np.savez, x=X)
BAD_FILES = {
    "empty.npy": (b"", "damaged"),
    "text.npy": (b"1,2,3\n4,5,6\n", "no .npy file"),
    "cut.npy": (GOOD[:-5], "promises 960 bytes"),
    "two.npy": (GOOD + GOOD, "promises 960 bytes"),
    "garbled.npy": (GOOD.replace(b"(6, 40)", b"(6, 40 "), "damaged"),
    "vast.npy": (header((2**40, 2**10)), "promises"),
    "long-header.npy": (header((1,) * 5000), "large"),
    "objects.npy": (written(np.save, np.array([Trap()])), "pickled"),
    "pickle.npy": (pickle.dumps(Trap()), "pickle"),
    "words.npy": (written(np.save, np.array(["a"])), "has type <U1"),
    "typeless.npy": (written(np.save, X.astype(ml_dtypes.bfloat16)), "safetensors"),
    "cut.npz": (GOOD_ARCHIVE[:-30], "damaged"),
    "flipped.npz": (GOOD_ARCHIVE.replace(X.tobytes()[:4], b"\0\0\0\0"), "CRC"),
    "objects.npz": (written(np.savez, x=np.array([Trap()])), "pickled"),
    "vast.npz": (written(zipped, "x.npy", header((2**50,))), "promises"),
    "checkpoint.npz": (written(zipped, "data.pkl", pickle.dumps(Trap())), "no arrays"),
    "several.npz": (written(np.savez, a=X, b=X), "several.npz:a"),
    "cut.safetensors": (safetensors.numpy.save({"x": X})[:-5], "damaged"),
    "long-header.safetensors": (b"\xff" * 64, "damaged"),
    "model.pt": (GOOD_ARCHIVE, "not a .npy"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_a_message(command, name):
    content, words = BAD_FILES[name]
    Path(name).write_bytes(content)
    status, _, message = command(f"run softmax {name} -o y.npy")
    assert status == 2 and words in message and message.count("\n") == 1
    assert {path.name for path in Path().iterdir()} == {"x.npy", name}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sofmax x.npy -o y.npy", "did you mean 'softmax'"),
        ("softmax missing.npy -o y.npy", "missing.npy: No such file"),
        ("softmax x.npy x.npy -o y.npy", "takes 1 input (x), not 2"),
        ("softmax x.npy --axis 2 -o y.npy", "axis 2 is out of range"),
        ("softmax x.npy --reduction sum -o y.npy", "no setting 'reduction'"),
        ("softmax x.npy --dtype bf16 -o y.npy", "write a .safetensors file"),
        ("softmax x.npy --set inf_as_zero=False -o y.npy", "true or false"),
        ("softmax x.npy -o y.txt", "not a .npy"),
        ("softmax x.npy -o y.npy -o z.npy", "give -o once"),
        ("softmax all.npz:z -o y.npy", "no array 'z'"),
        ("softmax all.npz:x -o all.npz:y", "would lose"),
        ("transform x.npy -o y.npy", "needs --function"),
        ("transform x.npy --function nowhere:f -o y.npy", "cannot import nowhere"),
        ("max x.npy -o y.npy", "2 results (values, indices)"),
        ("max x.npy -o y.npy -o ./y.npy", "both go to"),
        ("max x.npy -o y.npy -o nowhere/z.npy", "z.npy: No such file"),
    ],
)
def test_a_bad_command_changes_no_file(command, arguments, words):
    np.savez("all.npz", x=X, y=X)
    Path("y.npy").write_text("earlier work")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, message = command(f"run {arguments}")
    assert status == 2 and words in message
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
