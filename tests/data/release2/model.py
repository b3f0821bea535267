"""Models that the release 834c00f compiled with torch 2.13. `model.toml` is a recording of `PARTS`.

Each part takes a function that compiles, and holds the result against eager.
"""

import copy

import torch
from torch import nn
from torch.nn import functional


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.rms = nn.Embedding(20, 16), nn.LayerNorm(16), nn.RMSNorm(16)
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(16, 20)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        gate, value = self.hidden(self.norm(x)).chunk(2, -1)
        x = x + functional.dropout(functional.gelu(gate) * value.clamp(-1, 1), 0.25)
        x = torch.where(x > 0, x, 0.5 * torch.tanh(x))
        scores = (x @ x.mT / 4).masked_fill(torch.ones(6, 6, dtype=torch.bool).triu(1), float("-inf"))
        x = self.rms(functional.silu(scores.softmax(-1) @ x))
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def training(compile):
    torch.manual_seed(0)
    eager, (tokens, labels) = Classifier(), torch.randint(20, (2, 3, 6))
    labels[0, 0] = -100

    def trained(model, run):
        torch.manual_seed(1)
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            optimiser.zero_grad()
            losses.append(run(tokens, labels))
            losses[-1].backward()
            optimiser.step()
        return losses, list(model.parameters())

    ours = copy.deepcopy(eager)
    torch.testing.assert_close(trained(ours, compile(ours)), trained(eager, eager))


def selecting(x, at):
    picked = x.gather(1, at) + x.index_select(0, at[:, 0])[:, :2] + x[at[:, 1]][:, 2:4]
    loss = functional.binary_cross_entropy(x.sigmoid(), torch.full_like(x, 0.25))
    return torch.add(functional.pad(picked, (1, 1), value=2.0), x[:, :4].log_softmax(-1), alpha=3) * loss


def indices(compile):
    torch.manual_seed(0)
    x, at = torch.randn(5, 8, requires_grad=True), torch.randint(5, (5, 2))
    results = [function(x, at) for function in (compile(selecting), selecting)]
    torch.testing.assert_close(*((it, torch.autograd.grad(it.square().sum(), x)) for it in results))


def dividing(small, whole, half):
    chosen = torch.where(small > 9, 3, small.clamp(1, 99)).masked_fill(small == 7, 5)
    return chosen, whole // (whole.abs() + 1) + whole % 3, half // 2 + half.clone()


def types(compile):
    inputs = torch.tensor([7, 200, 0], dtype=torch.uint8), torch.tensor([5, -9, 0]), torch.tensor([0.5, 7, -5]).half()
    torch.testing.assert_close(compile(dividing)(*inputs), dividing(*inputs))


PARTS = [training, indices, types]
