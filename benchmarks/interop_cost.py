"""What a call on torch tensors costs beside one on opgen's own: the median microseconds of a softmax.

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


def microseconds(call: Callable[[], object], finish: Callable[[], object], calls: int = 100) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times[1:])


def measure(shape: tuple[int, int], device: str) -> dict[str, float]:
    x = torch.randn(shape, device=device)
    tensor = opgen.asarray(x.cpu().numpy(), device=device)
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    calls = {
        "opgen on Tensors, queued": lambda: opgen.softmax(tensor),
        "opgen on Tensors, waiting for each": lambda: opgen.softmax(tensor).wait(),
        "opgen on torch tensors": lambda: opgen.softmax(x),
        "opgen.torch": lambda: opgen.torch.softmax(x),
        "torch, queued": lambda: torch.softmax(x, -1),
        "torch, waiting for each": lambda: (torch.softmax(x, -1), synchronize()),
    }
    return {name: microseconds(call, lambda: (tensor.wait(), synchronize())) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=SHAPES)
    device = parser.parse_args().device
    columns = [measure(shape, device) for shape in SHAPES[device]]
    print(f"| f32 softmax on {device}, us |", *(f"{rows}x{length} |" for rows, length in SHAPES[device]))
    print("|---" * (1 + len(columns)) + "|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{column[name]:.1f} |" for column in columns))


if __name__ == "__main__":
    main()
