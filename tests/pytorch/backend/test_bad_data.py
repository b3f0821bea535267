"""The back end raises for bad data where eager does."""

import pytest
from compiling import compiled, torch
from torch.nn import functional

import opgen

X = torch.linspace(0.1, 0.9, 12).reshape(3, 4)
WHOLE = torch.arange(12).reshape(3, 4)
LABELS, PAST_THE_END, NEGATIVE = torch.tensor([0, 3, 1]), torch.tensor([0, 4, 1]), torch.tensor([0, -1, 1])
BAD_LABELS = [PAST_THE_END, NEGATIVE, LABELS + 2**32]
BAD_PROBABILITIES = [X + 0.2, X - 0.2, X * torch.nan]
NLL_BACKWARD = torch.ops.aten.nll_loss_backward
DIVISORS = torch.tensor([1, -2, 3, 4])

# A function, its first argument, a sound second one, and bad ones.
CASES = {
    "embedding": (lambda x, i: functional.embedding(i, x.T).argmax(-1), X, LABELS, BAD_LABELS),
    "last token": (lambda x, i: functional.embedding(i, x.T)[-1] * 2, X, LABELS, BAD_LABELS),
    "dropped part": (lambda x, i: torch.cat([x.T[i], x.T[:, :3]])[3:] * 2, X, LABELS, [PAST_THE_END]),
    "index": (lambda x, i: x[:, i] * 2, X, NEGATIVE, [PAST_THE_END, -PAST_THE_END - 1]),
    "index_select": (lambda x, i: x.index_select(1, i), X, LABELS, BAD_LABELS),
    "gather": (lambda x, i: x.gather(1, i[:, None]), X, LABELS, BAD_LABELS),
    "scatter": (lambda x, i: x.scatter(1, i[:, None], 5.0), X, LABELS, BAD_LABELS),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[:, None], x), X, LABELS, BAD_LABELS),
    "cross_entropy": (lambda x, i: functional.cross_entropy(x, i), X, LABELS.where(LABELS > 0, -100), BAD_LABELS),
    "nll_loss_backward": (lambda x, i: NLL_BACKWARD(x[0, 0], x, i, None, 1, -100, x[0, 1]), X, LABELS, BAD_LABELS),
    "multi_margin": (lambda x, i: functional.multi_margin_loss(x, i), X, LABELS, BAD_LABELS),
    "floor_divide": (lambda a, b: a // b, WHOLE, DIVISORS, [DIVISORS - 3]),
    "trunc": (lambda a, b: torch.div(a, b, rounding_mode="trunc"), WHOLE, DIVISORS, [DIVISORS - 3]),
    "remainder": (lambda a, b: (a % b).sum(), WHOLE, DIVISORS, [DIVISORS - 3]),
    "fmod": (lambda a, b: a.fmod(b), WHOLE.int(), torch.tensor(3), [torch.tensor(0), torch.tensor(2**32)]),
    "input": (lambda t, p: functional.binary_cross_entropy(p, t), X, X.round(), BAD_PROBABILITIES),
    "target": (lambda p, t: functional.binary_cross_entropy(p, t, p, reduction="sum"), X, X, BAD_PROBABILITIES),
}
ON_KERNELS = ("embedding", "remainder", "input")


def homes(name):
    return (
        [pytest.param(name, "cpu")]
        if name in ON_KERNELS
        else [(name, "evaluator"), pytest.param(name, "cpu", marks=pytest.mark.slow)]
    )


@pytest.mark.parametrize(("name", "home"), [it for name in CASES for it in homes(name)])
def test_bad_data_raises_what_eager_raises(name, home):
    function, first, sound, bad = CASES[name]
    ours, _ = compiled(function, home)
    for data in bad:
        with pytest.raises((IndexError, RuntimeError)) as theirs:
            function(first, data)
        with pytest.raises(theirs.type) as error:
            ours(first, data)
        assert isinstance(error.value, opgen.OpgenError)
        assert isinstance(error.value, IndexError) == (data.shape == LABELS.shape)
        torch.testing.assert_close(ours(first, sound), function(first, sound))


def test_a_number_that_is_zero_is_left_to_torch():
    ours, _ = compiled(lambda a: (a + 1) % 0, "evaluator")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ours(WHOLE)


def test_a_failed_call_changes_no_input():
    ours, _ = compiled(lambda x, i: x.add_(functional.embedding(i, x.T).sum()), "evaluator")
    with pytest.raises(opgen.BadIndex):
        ours(x := X.clone(), PAST_THE_END)
    assert x.equal(X)
