import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opgen
from opgen_runtime._ops import Case

X = np.array([[1, 2, 4], [0, 3, -1]], np.float32)
W = np.array([1, 2, 5], np.float32)


def both(logits, labels, dy=1.0, **keywords):
    return opgen.cross_entropy(logits, labels, **keywords), opgen.cross_entropy_backward(logits, labels, dy, **keywords)


@pytest.mark.slow_cases(but="mean-False|sum-True")
@pytest.mark.parametrize(
    ("reduction", "weighted", "smoothing"),
    [("none", False, 0), ("mean", False, 0.2), ("sum", True, 0), ("mean", True, 1)],
)
def test_agrees_with_torch_and_its_autograd(reduction, weighted, smoothing):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(0)
    x, labels = 3 * random.standard_normal((12, 67)), np.array([0, 66, 5, 5, *range(8)])
    w, dy = random.random(67) if weighted else None, random.standard_normal(12 if reduction == "none" else ())
    options = {"ignore_index": 5, "label_smoothing": smoothing, "reduction": reduction}
    theirs = torch.tensor(x, requires_grad=True)
    loss = torch.nn.functional.cross_entropy(
        theirs, torch.tensor(labels), torch.tensor(w) if weighted else None, **options
    )
    loss.backward(torch.tensor(dy))
    for got, expected in zip(both(x, labels, dy, weights=w, **options), (loss.detach(), theirs.grad)):
        assert_allclose(got, expected, rtol=1e-12, atol=1e-16, strict=True)


@pytest.mark.slow_cases()
def test_weights_and_smoothing(device):
    loss, dx = both(X, [0, 2], weights=W, label_smoothing=0.3, device=device)
    assert_allclose(loss, 3.273012, rtol=1e-6)
    assert_allclose(dx[0], [-0.1228308, -0.004784533, 0.1276154], atol=1e-7)


@pytest.mark.slow_cases(but="mean")
@pytest.mark.parametrize(("reduction", "expected"), [("sum", 0), ("mean", np.nan)])
def test_ignored_rows_count_for_nothing_whatever_they_hold(reduction, expected):
    for x in (X, X * np.float32(np.nan), X[:0]):
        loss, dx = both(x, np.full(len(x), -100), reduction=reduction)
        assert_array_equal(loss, expected)
        assert_array_equal(dx, np.zeros_like(x))


@pytest.mark.parametrize("label", [3, -1, -3, 2**32, 2**40 + 1, -(2**63), 2**63 - 1])
def test_a_label_outside_the_classes_is_an_error(device, label):
    for options in ({"reduction": "none"}, {"weights": W, "label_smoothing": 0.3}):
        with pytest.raises(opgen.BadIndex, match="label"):
            opgen.cross_entropy(X, [0, label], device=device, **options)
        with pytest.raises(opgen.BadIndex, match="label"):
            opgen.cross_entropy_backward(X, [0, label], 0.0, device=device, **options)
    assert_allclose(opgen.cross_entropy(X, [0, -100], reduction="none", device=device), [3.169846, 0], rtol=1e-6)


def test_a_huge_unsigned_label_is_not_the_ignored_one():
    with pytest.raises(IndexError):
        opgen.cross_entropy(X, np.array([0, 2**64 - 100], np.uint64), reduction="none")


def test_the_last_class_of_a_long_row(device):
    x = np.array([*[-20] * 4098, -12], np.float32)
    assert_allclose(opgen.cross_entropy(x, 4098, reduction="none", device=device), 0.864882, rtol=1e-6)


def test_huge_logits_tiny_losses_and_masked_classes(device):
    x = np.array([[8000000, 8000001, 8000003], [0, 30, 0], [-np.inf, 2, 2], [-np.inf, 2, 2]], np.float32)
    loss, dx = both(x, [0, 1, 1, 0], reduction="none", device=device)
    assert_allclose(loss, [3.169846, 2 * np.exp(-30), np.log(2), np.inf], rtol=5e-6)
    assert_allclose(dx[2:], [[0, -0.5, 0.5], [-1, 0.5, 0.5]], rtol=1e-6)
    options = {"weights": W, "label_smoothing": 0.3, "device": device}
    assert_allclose(opgen.cross_entropy(X + 8000000, [0, 2], **options), 3.273012, rtol=1e-6)


@pytest.mark.parametrize("shape", ["8192x50257", "2x3000001", "100000x10"])
@pytest.mark.parametrize("options", [{}, {"weights": {}, "label_smoothing": 0.1}])
def test_nothing_of_the_logits_size_is_stored(shape, options):
    for entry in ({"op": "cross_entropy"}, {"op": "cross_entropy_backward", "out": "logits"}):
        case = Case.from_entry({"shape": shape, "dtype": "bf16", **entry, **options})
        plan = case.planned()[0]
        assert all(it.size <= case.first.shape[0] for it in plan.temporaries)
        assert sum(np.prod(it.shape) == case.first.size for it in plan.problems) == 1


def test_the_gradient_may_overwrite_the_logits(device):
    x = opgen.asarray(X.copy(), device)
    assert opgen.cross_entropy_backward(x, [0, 2], 1.0, reduction="none", out=x) is x
    assert_array_equal(x.numpy(), both(X, [0, 2], reduction="none", device=device)[1])


def test_value_and_grad_of_the_operator_sweeps_the_logits_in_one_kernel():
    step = opgen.value_and_grad(lambda x, labels: opgen.cross_entropy(x, labels))
    for labels in ([0, 2], [-100, 1], [-100, -100]):
        for got, expected in zip(step(X, np.array(labels)), both(X, labels)):
            assert_allclose(got, expected, atol=1e-6)
    with pytest.raises(opgen.BadIndex):
        step(X, np.array([0, 3]))
    plan = step.explain(np.zeros((8192, 50257), np.float16), np.zeros(8192, np.int64))
    assert plan.bytes_moved < 1.001 * plan.bytes_needed


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": X[:, :0]}, opgen.InvalidArgument, "at least one class"),
        ({"logits": X.astype(np.int32)}, opgen.Unimplemented, "logits has type s32"),
        ({"labels": [0.0, 1.0]}, opgen.InvalidArgument, "labels has type f64"),
        ({"labels": [0]}, opgen.InvalidArgument, "labels.* must have 2"),
        ({"weights": W[:2]}, opgen.InvalidArgument, "weights.* must have 3"),
        ({"dy": W[:2]}, opgen.InvalidArgument, "dy.* has the shape 2"),
        ({"reduction": "average"}, opgen.InvalidArgument, "reduction"),
        *(({"ignore_index": it}, opgen.InvalidArgument, "ignore_index") for it in (0.5, 2**63)),
        *(({"label_smoothing": it}, opgen.InvalidArgument, "label_smoothing") for it in (-0.1, 2, np.nan, "0")),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        opgen.cross_entropy_backward(**{"logits": X, "labels": [0, 1], "dy": 1} | change)


def test_files_on_the_command_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", logits=X, labels=[0, 2], weights=W)
    assert command("run cross_entropy in.npz in.npz in.npz -o loss.npy --set label_smoothing=0.3")[0] == 0
    assert_allclose(np.load("loss.npy"), 3.273012, rtol=1e-6)
