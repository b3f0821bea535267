"""What users of NumPy and PyTorch write without thinking."""

import pickle

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._build import read_recipe, select
from opgen._jit import operators
from opgen_runtime._bundle import entry_of_call
from opgen_runtime._ops import Case
from opgen_runtime._verify import check_case

X = np.random.default_rng(0).integers(-9, 9, (3, 4, 5)).astype(np.float32)


def softmax(x, axis):
    exps = np.exp(np.float64(x) - np.max(x, axis, keepdims=True))
    return exps / exps.sum(axis, keepdims=True)


@pytest.mark.parametrize("axis", [None, (0, 2), (-1, 0), [1, 2], (np.int64(1),)])
def test_several_axes_are_reduced_together(axis):
    numpy_axis = tuple(axis) if axis else None
    np.testing.assert_allclose(opgen.softmax(X, axis), softmax(X, numpy_axis), 3e-6)
    for keepdims in (False, True):
        values = opgen.max(X, axis, keepdims=keepdims).values
        np.testing.assert_array_equal(values, X.max(numpy_axis, keepdims=keepdims), strict=True)


def test_an_index_over_several_axes_is_the_first_in_row_major_order(device):
    for x in (X, X.T):
        assert opgen.max(x, None, device=device).indices == x.argmax()
    assert (opgen.max(X, (2, 0), device=device).indices == X.transpose(1, 0, 2).reshape(4, 15).argmax(1)).all()


SEVERAL = [
    {"op": "argmin", "shape": "37x41x5", "axis": "all", "layout": "cba"},
    {"op": "min", "shape": "9x70x33", "axis": "0,2", "keepdim": True, "dtype": "s8"},
    {"op": "max", "shape": "6x19x3x5", "axis": "0,1", "layout": "nChw16c"},
    {"op": "max", "shape": "300x700x3", "dim": "0,1"},
    {"op": "max", "shape": "()", "axis": "all"},
    {"op": "max", "shape": "3x5", "axis": "()"},
    {"op": "softmax", "shape": "()", "axis": "all"},
    {"op": "softmax", "shape": "3x5", "axis": "()"},
    {"op": "softmax", "shape": "2x21x33x31", "axis": "2,3", "layout": "nhwc"},
    {"op": "softmax", "shape": "9x7x33", "axis": "0,2", "layout": "cba", "dropout": 0.3},
    {"op": "log_softmax", "shape": "40x3x5000", "axis": "0,2", "dtype": "bf16"},
    {"op": "softmax_backward", "shape": "130x67", "axis": "all"},
    {"op": "log_softmax_backward", "shape": "9000x5x4x8", "axis": "1,3"},
    {"op": "rms_norm", "shape": "33x1027", "weights": "none", "dtype": "bf16"},
    {"op": "rms_norm_backward", "shape": "33x100", "weights": "none"},
]


@pytest.mark.parametrize(
    "entry", [it if n in (1, 11) else pytest.param(it, marks=pytest.mark.slow) for n, it in enumerate(SEVERAL)], ids=str
)
def test_the_verifier_knows_them(entry, device):
    outcome = check_case(operators, Case.from_entry(entry), device)
    assert outcome.status == "passed", outcome


@pytest.mark.parametrize("entry", SEVERAL, ids=str)
def test_their_entries_read_back(entry):
    case = Case.from_entry(entry)
    (request,) = read_recipe({"kernel": [case.entry()]}).requests
    assert Case.from_entry(request.entry) == case


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"axis": (0, -3)}, "twice"),
        ({"axis": (0, 3)}, "axis 3 is out of range"),
        ({"axis": (0, 1.0)}, "each axis must be a whole number"),
        ({"axis": (True,)}, "each axis must be a whole number"),
        ({"dim": "1"}, "whole number"),
        ({"axis": -1, "dim": 0}, "axis and dim are the same"),
        ({"keepdims": True, "keepdim": False}, "keepdims and keepdim are the same"),
    ],
)
def test_bad_axes(keywords, words):
    with pytest.raises(opgen.InvalidArgument, match=words):
        opgen.max(X, **keywords)


def test_no_elements_have_no_extreme():
    with pytest.raises(opgen.InvalidArgument, match="axis 1 of the shape 3x0 is empty"):
        opgen.min(np.zeros((3, 0)), None)


def test_pytorchs_keywords_and_named_results():
    result = opgen.max(X, dim=1, keepdim=True)
    values, indices = result
    assert values is result.values and indices is result.indices and isinstance(result, tuple)
    np.testing.assert_array_equal(indices, X.argmax(1, keepdims=True), strict=True)
    assert (pickle.loads(pickle.dumps(result)).values == X.max(1, keepdims=True)).all()
    np.testing.assert_array_equal(opgen.softmax(X, dim=None), opgen.softmax(X, (0, 1, 2)))
    prepared = opgen.prepare("max", opgen.Descriptor(X.shape, "f32"), dim=(0, 2), keepdim=True)
    assert prepared.descriptor("out0").shape == (1, 4, 1)
    assert (prepared(-X, out=prepared(X)).values == -X.min((0, 2), keepdims=True)).all()


def test_rms_norm_without_weights():
    expected = X / np.sqrt((np.float64(X) ** 2).mean(-1, keepdims=True) + 1e-6)
    prepared = opgen.prepare("rms_norm", opgen.Descriptor(X.shape, "f32"), None)
    for y in (opgen.rms_norm(X, None), opgen.rms_norm(X), prepared(X)):
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, expected, 1e-6)


def test_lists_of_integers_are_floats():
    np.testing.assert_allclose(opgen.softmax([1, 2, 3]), softmax([1, 2, 3], 0), 1e-15, strict=True)
    for op, others in (
        ("prelu", [0.5]),
        ("rms_norm", []),
        ("soft_margin_loss", [[1, -1]]),
        ("softmax_backward", [[1, 0]]),
    ):
        assert entry_of_call(op, [[1, -2], *others], {}) == entry_of_call(op, [[1.0, -2.0], *others], {})
    assert entry_of_call("max", [[1, 2]], {})["dtype"] == "s64"
    with pytest.raises(opgen.Unimplemented, match="s64"):
        opgen.softmax(np.arange(3))


def test_pytorchs_types():
    torch = pytest.importorskip("torch")
    names = {"float32": "f32", "bfloat16": "bf16", "half": "f16", "float8_e4m3fn": "f8_e4m3", "long": "s64"}
    for theirs, ours in (names | {"uint8": "u8", "bool": "bool", "float8_e5m2": "f8_e5m2"}).items():
        assert opgen.empty([1], getattr(torch, theirs)).dtype == opgen.empty([1], ours).dtype
    assert entry_of_call("softmax", [X], {"dtype": torch.bfloat16})["out_dtype"] == "bf16"
    assert entry_of_call("argmax", [X], {"index_dtype": torch.int32})["index_dtype"] == "s32"
    assert entry_of_call("transform", [np.negative, X], {"dtype": torch.half})["out_dtype"] == "f16"
    assert entry_of_call("transform_reduce", [np.negative, X], {"dtype": torch.double})["out_dtype"] == "f64"
    with pytest.raises(opgen.InvalidArgument, match=r"unknown type torch\.qint8"):
        opgen.softmax(X, dtype=torch.qint8)


def test_a_recording_of_them_makes_a_bundle_that_serves_them(tmp_path):
    def program(ops):
        pair = ops.max(X, dim=(0, 2), keepdim=True)
        again = ops.max(X, (0, 2), keepdims=True, out=pair)
        return [*again, ops.softmax(X, None), ops.softmax([1, 2, 3]), ops.rms_norm(X, None), ops.rms_norm(X)]

    with opgen.record() as calls:
        expected = program(opgen)
    calls.save(tmp_path / "habits.toml")
    opgen.build(tmp_path / "habits.toml", tmp_path / "habits.opgen")
    for got, wanted in zip(program(opgen_runtime.load(tmp_path / "habits.opgen")), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("table", [{"shape": "?x?x?", "dim": ["0,2", "all"]}, {"shape": "*", "axis": "1,3"}])
def test_a_recipe_with_open_extents_takes_several_axes(table):
    recipe = read_recipe({"kernel": [{"op": "argmax", **table}]})
    (kernels,) = select(recipe, False).kernels().values()
    assert max(kernel.swept_rank for kernel in kernels) > 1
