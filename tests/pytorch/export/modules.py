"""Small modules to export, and a way to hold a program against its source."""

import numpy as np
import torch
from torch import nn

import opgen

BATCH, LENGTH = opgen.Dim("batch", max=8), opgen.Dim("length", max=16)


class Lambda(nn.Module):
    """`function` gets the module first. Keywords become its submodules or buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, it in members.items():
            self.register_buffer(name, it) if torch.is_tensor(it) else self.add_module(name, it)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def accumulator():
    return Lambda(lambda m, x: m.total.add_(x).clone(), total=torch.zeros(()))


class Decoder(nn.Module):
    """One layer with tied weights, grouped heads and a cache for 16 tokens, whose length it counts itself."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 32)
        self.q, self.k, self.v = (nn.Linear(32, it, bias=False) for it in (32, 16, 16))
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.table.weight
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 1, 16, 16))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        x, positions = self.table(ids)[None], torch.arange(ids.shape[0]) + self.count
        q, k, v = (it(x).unflatten(-1, (-1, 16)).transpose(1, 2) for it in (self.q, self.k, self.v))
        self.keys[:, :, positions] = k
        self.values.index_copy_(2, positions, v)
        self.count += ids.shape[0]
        mask = torch.arange(16) <= positions[:, None]
        y = nn.functional.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        return {"logits": self.head(y.transpose(1, 2).flatten(2))[0, -1]}


def export_decoder(model, **options):
    return opgen.export(model, (torch.tensor([1, 2, 3]),), dynamic_shapes=({0: LENGTH},), **options)


def assert_matches(got, expected, tolerance=1e-5):
    got, expected = (torch.utils._pytree.tree_leaves(it) for it in (got, expected))
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected):
        theirs = theirs.detach().double().numpy()
        assert ours.shape == theirs.shape
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(ours, np.float64), theirs, rtol=tolerance, atol=tolerance * scale)


def run_both(program, model, *inputs, tolerance=1e-5, **keywords):
    with torch.no_grad():
        assert_matches(program(*(it.numpy() for it in inputs), **keywords), model(*inputs), tolerance)
