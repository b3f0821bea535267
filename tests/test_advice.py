"""Doing what an error message says gets past the error."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opgen
import opgen_runtime
from opgen._jit import read_entries

X = np.random.default_rng(0).standard_normal((6, 40), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def advice(pattern, call, *arguments, **keywords):
    with pytest.raises(opgen.OpgenError) as raised:
        call(*arguments, **keywords)
    return re.search(pattern, str(raised.value), re.DOTALL)[1]


def test_a_layout_is_advised_only_if_asarray_can_make_it():
    blocked = opgen.prepare("softmax", opgen.Descriptor(X.shape, "f32", "aB16b"))
    assert blocked(opgen.asarray(X, layout=advice("layout='(.*)'\\) converts", blocked, X))).shape == X.shape
    with_gaps = opgen.prepare("softmax", opgen.Descriptor(X.shape, "f32", strides=(64, 1)))
    assert "asarray" not in advice("(.*)", with_gaps, X)


def test_a_blocked_tensor_gets_its_views():
    blocked = opgen.asarray(X, layout="aB16b")
    plain = opgen.asarray(blocked, layout=advice("layout='(.*)'", lambda: blocked[1:]))
    assert_array_equal(plain[1:].numpy(), X[1:])


def test_arrays_move_to_one_device(gpu):
    y, dy = opgen.asarray(X), opgen.asarray(X, device=gpu)
    move = getattr(opgen, advice("move them with (\\w+)", opgen.softmax_backward, y, dy))
    assert opgen.softmax_backward(y, move(dy, device="cpu")).device == "cpu"


@pytest.mark.parametrize("name", ["f8", "i8"])
def test_each_reading_of_an_ambiguous_type_exists(name):
    for reading in re.split(", | or ", advice("write (.*)", opgen.empty, (1,), name)):
        assert opgen.empty((1,), reading).shape == (1,)


def test_a_bundle_for_another_machine_is_built_for_this_one():
    recipe = {"kernel": [{"op": "softmax", "shape": "6x40"}]}
    target = advice("--target (.*)", opgen_runtime.load, opgen.build(recipe, "ops.opgen", ["cuda:sm_80"]), "cpu")
    ops = opgen_runtime.load(opgen.build(recipe, "ops.opgen", [target]))
    Path("more.toml").write_text(advice("(\\[\\[kernel.*)", ops.log_softmax, X))
    assert opgen_runtime.load(opgen.build("more.toml", "more.opgen")).log_softmax(X).shape == X.shape


def test_a_damaged_tuning_file_is_deleted_first(monkeypatch):
    """Tuning reads the file too, so tuning again cannot mend it."""
    monkeypatch.setenv("OPGEN_TUNING_FILE", "tuning.json")
    Path("tuning.json").write_text("{")
    assert advice("; (.*)", read_entries) == "mend it, or delete it and tune again"
    Path("tuning.json").unlink()
    assert read_entries() == {}


@pytest.mark.parametrize(
    ("line", "mistake", "pattern"),
    [
        ("run sofmax x.npy -o y.npy", "sofmax", "did you mean '(.*)'"),
        ("run softmax both.npz -o y.npy", "both.npz", "as in (.*)"),
        ("run softmax both.npz:logit -o y.npy", "logit", "did you mean '(.*)'"),
        ("run softmax x.npy --dtype bf16 -o y.npy", "npy$", "write a \\.(\\w+) file"),
        ("run max x.npy --set keep_dims=true -o y.npz", "keep_dims", "did you mean '(.*)'"),
        ("emit softmax --shape 6x40 --target cuda:90", "cuda:90", "as in (.*)"),
        ("emit softmax --shape 6by40", "6by40", "as in (.*)"),
        ("emit softmax --shape 6x40 --set accumulation=f16", "f16", "use (\\w+)"),
        ("miopen reduceextreme -X 6x40 --dimtoreduce 1", "--dimtoreduce", "did you mean '(.*)'"),
    ],
)
def test_a_command_runs_once_it_is_changed_as_advised(command, line, mistake, pattern):
    np.savez("both.npz", logits=X, other=X)
    status, _, message = command(line)
    assert status == 2
    assert command(re.sub(mistake, re.search(pattern, message)[1], line))[0] == 0
