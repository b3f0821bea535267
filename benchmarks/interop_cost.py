"""What a call on torch tensors costs beside torch's own: microseconds for a softmax, called back to back.

python benchmarks/interop_cost.py [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import opgen
import opgen.torch

SHAPES = {"cpu": [(8, 128), (1024, 1024)], "cuda": [(8, 128), (16384, 4096)]}
ROUNDS = 15


def microseconds(call: Callable[[], object], finish: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    finish()
    return (time.perf_counter() - start) / count * 1e6


def measure(shape: tuple[int, int], device: str) -> dict[str, float]:
    x, leaf = torch.randn(shape, device=device), torch.randn(shape, device=device, requires_grad=True)
    array = x.cpu().numpy()
    tensor = opgen.asarray(array, device=device)
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    compiled = torch.compile(lambda v: torch.softmax(v, -1), dynamic=False)
    calls = {
        "torch": lambda: torch.softmax(x, -1),
        "opgen on torch tensors": lambda: opgen.softmax(x),
        "`opgen.torch`": lambda: opgen.torch.softmax(x),
        "opgen on Tensors": lambda: opgen.softmax(tensor),
    }
    if device == "cpu":
        calls["opgen on NumPy arrays"] = lambda: opgen.softmax(array)
        calls["torch, then torch's `x + 1`"] = lambda: torch.softmax(x, -1) + 1
        calls["opgen on torch tensors, then torch's `x + 1`"] = lambda: opgen.softmax(x) + 1
    calls |= {
        "forward and backward: torch": lambda: torch.autograd.grad(torch.softmax(leaf, -1), leaf, x),
        "forward and backward: torch.compile": lambda: torch.autograd.grad(compiled(leaf), leaf, x),
        "forward and backward: `opgen.torch`": lambda: torch.autograd.grad(opgen.torch.softmax(leaf), leaf, x),
    }

    def finish() -> None:
        tensor.wait()
        synchronize()

    # The calls take turns, so that a change in the machine's load meets them all. The first round warms up.
    count = 300 if x.numel() < 2**16 else 30
    rounds = [[microseconds(call, finish, count) for call in calls.values()] for _ in range(ROUNDS + 1)]
    return dict(zip(calls, map(statistics.median, zip(*rounds[1:]))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=SHAPES)
    device = parser.parse_args().device
    columns = [measure(shape, device) for shape in SHAPES[device]]
    print(f"| f32 softmax on {device}, us |", *(f"{rows}x{length} |" for rows, length in SHAPES[device]))
    print("|---" + "|--:" * len(columns) + "|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{column[name]:.1f} |" for column in columns))


if __name__ == "__main__":
    main()
