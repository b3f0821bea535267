"""Operators and results that only an export has to deal with."""

import dataclasses

import numpy as np
import pytest

import opgen

torch = pytest.importorskip("torch")
from modules import BATCH, LENGTH, Decoder, Lambda, export_decoder, run_both  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from opgen._models.experts import EXPERTS  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_ties(x):
    return torch.where(x > 1.5, torch.nan, x.round())


# Each gets x with the shape (batch, 4, 6), and the modules that follow it.
OPERATORS = {
    "cells": (lambda m, x: (m.a(x[:, 0]), m.b(x[:, 1])), lambda: nn.LSTMCell(6, 4), lambda: nn.GRUCell(6, 4)),
    "similarity": (lambda m, x: (F.cosine_similarity(x, x + 1), torch.cdist(x, x.cos()), x.diagonal(-1, 2, 1) * 2),),
    "volume": (
        lambda m, x: m.a(x[..., None, None] * torch.arange(6.0).view(2, 3)),
        lambda: nn.Conv3d(4, 6, 2, (2, 1, 1), (1, 0, 1), (2, 1, 1), groups=2),
    ),
    "sampling": (lambda m, x: F.grid_sample(x[:, None], x.unflatten(2, (3, 2)), align_corners=False),),
    "search": (lambda m, x: [torch.bucketize(with_ties(x), torch.arange(-1.0, 2), right=it) for it in (False, True)],),
    "histogram": (lambda m, x: torch.histc(x.round(), 3, -1, 1),),
    "masked": (lambda m, x: x.masked_scatter(x[..., :1] > 0, x.cos()),),
    "sort": (lambda m, x: [with_ties(x).flatten().sort(stable=True, descending=it) for it in (False, True)],),
    "item": (lambda m, x: x / (2 * x.abs().max().item() + 1),),
    "branch": (
        lambda m, x: [torch.cond(it.sum() > 0, lambda y: m.a(y), torch.cos, (it,)) for it in (x, -x)],
        lambda: nn.Linear(6, 6),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_matches_torch(name):
    function, *makers = OPERATORS[name]
    model = Lambda(function, **{member: make() for member, make in zip("ab", makers)}).eval()
    program = opgen.export(model, (torch.randn(2, 4, 6),), dynamic_shapes=({0: BATCH},))
    run_both(program, model, torch.randn(3, 4, 6))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings(mode):
    model = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2, include_last_offset=mode == "sum")
    inputs = torch.tensor([1, 2, 8, 2, 5, 5, 0]), torch.tensor([0, 3, 3, 4, 7])
    run_both(opgen.export(model, inputs), model, *inputs)


def test_a_check_of_data_is_made_in_each_call():
    model = Lambda(lambda m, x: torch._check_tensor_all(x < 100) or x * 2)
    program = opgen.export(model, (torch.randn(4),))
    with pytest.raises(opgen.BadValue, match="assertion"):
        program(np.float32([1, 2, 300, 4]))
    run_both(program, model, torch.randn(4))


def test_each_row_gets_its_own_experts_matrix(device):
    model = Lambda(lambda m, x, ends: EXPERTS(x, m.weights, ends), weights=torch.randn(4, 24, 16))
    example, rows = (torch.randn(6, 16), torch.tensor([1, 1, 4, 6])), opgen.Dim("rows", max=512)
    program = opgen.export(model, example, dynamic_shapes=({0: rows}, None), cases=[example])
    for counts in ([0, 1, 0, 0], [2, 0, 0, 1], [0, 0, 0, 9], [51, 1, 97, 51], [1, 1, 1, 197], [9, 9, 0, 0]):
        x = torch.randn(sum(counts) + 3 * (counts[0] == 9), 16)  # The last has rows of no expert.
        owners = torch.arange(4).repeat_interleave(torch.tensor(counts))
        expected = torch.einsum("rk,rnk->rn", x[: len(owners)], model.weights[owners])
        got = program(x.numpy(), np.cumsum(counts), device=device)
        np.testing.assert_allclose(got, F.pad(expected, (0, 0, 0, len(x) - len(owners))), atol=1e-5)


@pytest.mark.no_compile
@pytest.mark.parametrize("rows", [2, 40])
def test_experts_are_read_where_they_lie(rows):
    model = Lambda(lambda m, x, ends: EXPERTS(x, m.weights, ends), weights=torch.randn(4, 256, 256))
    program = opgen.export(model, (torch.randn(rows, 256), torch.tensor([0, 1, 1, rows])), dtype="bf16")
    ((_, planned),) = program.plans
    assert max(it.size for it in planned.plan.temporaries) < 256 * 256
    assert sum(it.nbytes for it in program.captured.values()) == 2 * model.weights.numel()


def writing(m, at, values):
    m.kept[at] = values
    return m.kept.clone(), torch.zeros(5, 3).scatter(0, at[:, None].expand(-1, 3) % 5, values)


def test_the_last_write_to_a_place_wins(device):
    example, count = (torch.arange(4), torch.randn(4, 3)), {0: opgen.Dim("count", max=2000)}
    program = opgen.export(Lambda(writing, kept=torch.zeros(5, 3)), example, dynamic_shapes=(count, count))
    at, values = torch.randint(-5, 5, (2000,)).numpy(), torch.randn(2000, 3).numpy()
    expected = np.zeros((5, 3), np.float32)
    expected[at] = values
    for got in program(at, values, device=device):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.no_compile
def test_positions_that_count_on_are_not_searched_for_repeats():
    def marks(program):
        nodes = program.subject._lowered[0].graph.graph.nodes
        return [it.meta["may_repeat"] for it in nodes if "may_repeat" in it.meta]

    assert marks(export_decoder(Decoder())) == [False, False]
    assert (
        marks(opgen.export(Lambda(writing, kept=torch.zeros(5, 3)), (torch.arange(4), torch.randn(4, 3)))) == [True] * 2
    )


class LayerCache:
    def __init__(self, keys):
        self.keys = keys


@pytest.mark.no_compile
def test_objects_become_dicts_and_caches_are_left_out():
    def function(m, x):
        output = dataclasses.make_dataclass("Output", ["doubled", "cache"])(x * 2, LayerCache(x))
        return output, torch.distributions.Normal(x, x.exp(), validate_args=False), LayerCache(x)

    program = opgen.export(Lambda(function), (torch.ones(4),))
    assert program._nested("abc") == ({"doubled": "a"}, {"loc": "b", "scale": "c"}, None)
    with pytest.raises(opgen.Unimplemented, match="keep the cache in buffers"):
        opgen.export(Lambda(lambda m, it: it.keys), (LayerCache(torch.ones(4)),))


@pytest.mark.no_compile
def test_torchs_own_transformer_with_its_masks():
    def function(m, x, padding):
        causal = m.inner.generate_square_subsequent_mask(x.shape[1])
        return m.inner.encoder(x, src_key_padding_mask=padding), m.inner.decoder(x, x, causal)

    model = Lambda(function, inner=nn.Transformer(16, 2, 1, 1, 16, batch_first=True)).eval()
    example = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[4], [1]])
    source = opgen.export(model, example, cases=[example]).source
    assert source.cases[-1].samples and not source.obstacle


def at_the_last_end(m, x, ends):
    torch._check(torch.unique_consecutive(ends.sum(1)).numel() == 1)
    picked = x[ends, :]
    torch._check(picked.shape[0] // x.shape[0] >= 1)
    return picked.view(x.shape[0], -1, x.shape[-1])[:, -1, :]


def test_a_classifier_finds_the_end_of_each_text():
    model, ends = Lambda(at_the_last_end), torch.tensor([[0, 1, 0, 0, 1], [1, 0, 1, 0, 0], [0, 0, 1, 1, 0]]).bool()
    program = opgen.export(model, (torch.randn(2, 5, 4), ends[:2]), dynamic_shapes=({0: BATCH, 1: LENGTH},) * 2)
    for given in (ends, ends[:1, :3]):
        run_both(program, model, torch.randn(*given.shape, 4), given)
    for unfit in (ends[:, :3], ends[:1, :1]):
        with pytest.raises(opgen.BadValue):
            program(np.ones((*unfit.shape, 4), np.float32), unfit.contiguous().numpy())
