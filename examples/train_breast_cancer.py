"""Train a small PReLU network on scikit-learn's breast-cancer data, once with torch's layers and once with opgen's.

Needs torch and scikit-learn. Exits with status 1 if the two loss curves differ.
"""

import argparse
import sys
from types import ModuleType

import torch
from sklearn.datasets import load_breast_cancer

import opgen.torch

# The two runs round differently, and each step builds on the last.
TOLERANCE = 1e-4


def load_data(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Standardised features, and labels of -1 and 1."""
    x, y = (torch.tensor(it, dtype=torch.float32, device=device) for it in load_breast_cancer(return_X_y=True))
    return (x - x.mean(0)) / x.std(0), 2 * y[:, None] - 1


def train(layers: ModuleType, x: torch.Tensor, y: torch.Tensor, steps: int) -> tuple[torch.Tensor, float]:
    """The loss at each step and the final accuracy. `layers` is `torch.nn` or `opgen.torch`."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(x.shape[1], 16), layers.PReLU(16), torch.nn.Linear(16, 1)).to(x.device)
    criterion, optimizer = layers.SoftMarginLoss(), torch.optim.SGD(model.parameters(), lr=0.2)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), (model(x).sign() == y).float().mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch has no CUDA device")

    x, y = load_data(arguments.device)
    expected, _ = train(torch.nn, x, y, arguments.steps)
    losses, accuracy = train(opgen.torch, x, y, arguments.steps)
    print("step      torch      opgen")
    for step in sorted({*range(0, arguments.steps, 10), arguments.steps - 1}):
        print(f"{step:4} {expected[step]:10.7f} {losses[step]:10.7f}")
    difference = ((losses - expected).abs() / expected).max().item()
    print(f"training accuracy {accuracy:.3f}; the curves differ by at most {difference:.1e}, relatively")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
