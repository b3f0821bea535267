"""Train and serve a small transformer from one bundle, where there is only opgen's runtime and torch.

python compiled_transformer.py build model.opgen            # With opgen, on any machine.
python compiled_transformer.py run model.opgen --device cuda
"""

import argparse
import copy
import tomllib
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

TEXT = b"Record on any machine, ship one small bundle, and run where there is no compiler. "
WIDTH, HEADS, LAYERS, CONTEXT, TOKENS = 64, 4, 2, 128, 128
TARGETS = ["cpu:x86-64-v3", "cuda:sm_80", "rocm:gfx942"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before, self.after = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = self.before(x)
        heads = (it(normal).unflatten(-1, (HEADS, -1)).transpose(1, 2) for it in (self.query, self.key, self.value))
        x = x + self.mix(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(self.after(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        """The loss if there are labels, and otherwise the next token."""
        places = torch.arange(tokens.shape[1], device=tokens.device)
        logits = self.head(self.blocks(self.tokens(tokens) + self.places(places)))
        if labels is None:
            return logits[:, -1].argmax(-1, keepdim=True)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(rows: int, length: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    at = torch.randint(len(TEXT), (rows, 1)) + torch.arange(length)
    return tuple(torch.tensor(list(TEXT), device=device)[(at + shift) % len(TEXT)] for shift in (0, 1))


@torch.no_grad()
def continued(model: nn.Module, prompt: bytes, count: int, device: str) -> bytes:
    tokens = torch.tensor([list(prompt)], device=device)
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens)], 1)
    return bytes(tokens[0].tolist())


def build(bundle: Path, targets: list[str]) -> None:
    import opgen

    model = torch.compile(Transformer(), backend="opgen", dynamic=True)
    with opgen.record() as calls:
        model(*batch(6, 24, "cpu")).backward()
        continued(model, TEXT[:20], 1, "cpu")
    calls.save(bundle.with_suffix(".toml"), targets, dynamic=True)
    # One kernel for each formula beside the general one keeps the build short. Leave this out for the most speed.
    opgen.build(tomllib.loads(bundle.with_suffix(".toml").read_text()) | {"variants": 1}, bundle)
    print(f"{bundle} has {bundle.stat().st_size:,} bytes, for {', '.join(targets)}.")


def run(bundle: Path, device: str) -> None:
    torch.manual_seed(0)
    plain = Transformer().to(device)
    model = torch.compile(plain, backend="opgen", dynamic=True, options={"bundle": bundle})
    optimiser = torch.optim.AdamW(plain.parameters(), 5e-3)
    for step in range(100):
        data = batch(8 + step % 3, 30 + 17 * (step % 4), device)
        optimiser.zero_grad()
        loss = model(*data)
        loss.backward()
        if step % 25 == 0:
            twin = copy.deepcopy(plain)
            twin.zero_grad()
            twin(*data).backward()
            gradients = [[it.grad for it in each.parameters()] for each in (plain, twin)]
            torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
            print(f"Step {step}: the loss is {loss.item():.3f}, and the gradients are eager's.")
        optimiser.step()
    text = continued(model, TEXT[:9], 72, device)
    assert text == continued(plain, TEXT[:9], 72, device), "eager writes another text"
    print(text.decode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["build", "run"])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--targets", nargs="+", default=TARGETS, help="for build")
    parser.add_argument("--device", default="cpu", help="for run")
    options = parser.parse_args()
    build(options.bundle, options.targets) if options.command == "build" else run(options.bundle, options.device)
