"""Matrix products against PyTorch's, at shapes that a seed draws from those of real models."""

import argparse
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from contenders import MAX_COPIES, ROTATION_BYTES, Contender
from timers import kernel_seconds, wall_seconds

import opgen
from opgen_runtime._devices import get_device

# The width of each model's tokens, of its feed-forward layer, and its vocabulary.
MODELS = {
    "MiniLM": (384, 1536, 30522),
    "SmolLM2": (576, 1536, 49152),
    "GPT-2": (768, 3072, 50257),
    "ViT-L": (1024, 4096, 1000),
    "Qwen2.5-1.5B": (1536, 8960, 151936),
    "Llama-3.2-1B": (2048, 8192, 128256),
    "Llama-3-8B": (4096, 14336, 128256),
    "Falcon-7B": (4544, 18176, 65024),
}
ROWS = {"many": (512, 788, 1024, 1500, 2048, 4096, 8192), "few": (1, 1, 2, 5, 8, 16), "4-bit": (1, 1, 4, 16)}
# A CPU would take minutes over more.
MOST_TERMS = {"cpu": 4e9, "cuda": 5e11, "vulkan": 5e11}
# Below this many weights, a product with few rows takes as long as its launch.
FEWEST_WEIGHTS = 2**24
GROUP = 128
VULKAN_STEPS = 16


class Shape(NamedTuple):
    """Weights are `columns` by `depth`, as `torch.nn.Linear` has them, unless they are `turned`."""

    name: str
    rows: int
    columns: int
    depth: int
    turned: bool


def drawn(seed: int, kind: str, device: str) -> Iterator[Shape]:
    draw = random.Random(seed)
    while True:
        model, (width, hidden, words) = draw.choice([*MODELS.items()])
        layers = {"qkv": (3 * width, width), "out": (width, width), "up": (hidden, width), "down": (width, hidden)}
        layer, (columns, depth) = draw.choice([*layers.items(), ("head", (words, width))])
        shape = Shape(f"{model} {layer}", draw.choice(ROWS[kind]), columns, depth, draw.random() < 0.3)
        is_large = kind == "many" or columns * depth >= FEWEST_WEIGHTS
        is_possible = kind != "4-bit" or (depth % GROUP == 0 and not shape.turned)
        if is_large and is_possible and max(shape.rows, 64) * columns * depth <= MOST_TERMS[device]:
            yield shape


def linear(x: Any, w: Any, turned: bool) -> Any:
    return (x @ (w if turned else w.T)).astype(x.dtype)


def linear_of_four_bits(x: Any, packed: Any, scales: Any) -> Any:
    integers = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape[:2], GROUP)
    return linear(x, ((integers.astype(x.dtype) - 8) * scales).astype(x.dtype).reshape(len(packed), -1), False)


def _operands(shape: Shape, kind: str, dtype: torch.dtype, device: str) -> tuple[Any, list[torch.Tensor], torch.Tensor]:
    """Our function, its arguments, and the weights that PyTorch multiplies by."""
    normal = functools.partial(torch.randn, dtype=dtype, device=device)
    x, (columns, depth) = normal(shape.rows, shape.depth), shape[2:4]
    if kind != "4-bit":
        w = normal(depth, columns) if shape.turned else normal(columns, depth)
        return functools.partial(linear, turned=shape.turned), [x, w], w if shape.turned else w.T
    packed = torch.randint(256, (columns, depth // 2), dtype=torch.uint8, device=device)
    scales = normal(columns, depth // GROUP, 1) / 8
    integers = torch.stack([packed & 15, packed >> 4], -1).reshape(columns, -1, GROUP)
    return linear_of_four_bits, [x, packed, scales], ((integers.to(dtype) - 8) * scales).reshape(columns, -1).T


def _seconds(calls: dict[str, list[Callable[[], Any]]], device: str) -> dict[str, float]:
    """The calls of each contender take turns."""
    waits = {"opgen": get_device(device).synchronize} if device == "vulkan" else {}
    usual = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    turns = {name: itertools.cycle(own) for name, own in calls.items()}
    contenders = [Contender(name, lambda it=it: next(it)(), waits.get(name, usual)) for name, it in turns.items()]
    return kernel_seconds(contenders) if device == "cuda" else wall_seconds(contenders, 0.05, device == "cpu")


def _through_vulkan(
    function: Callable[..., Any], copies: list[list[Any]], theirs: list[Callable[[], Any]]
) -> list[float]:
    """As steps of one call, each with its barrier, since a submission takes longer than most products do.

    PyTorch's time is that of its kernels.
    """
    count = len(copies[0])
    together = opgen.fuse(lambda *arrays: tuple(function(*arrays[at:][:count]) for at in range(0, len(arrays), count)))
    (seconds,) = _seconds({"opgen": [functools.partial(together, *itertools.chain(*copies))]}, "vulkan").values()
    return [seconds / len(copies), *_seconds({"torch": theirs}, "cuda").values()]


def measure(shape: Shape, kind: str, dtype: torch.dtype, device: str) -> tuple[float, float, int]:
    """Our seconds, PyTorch's, and the bytes of our arguments."""
    function, arguments, weights = _operands(shape, kind, dtype, "cpu" if device == "cpu" else "cuda")
    fused, nbytes, x = opgen.fuse(function), sum(it.nbytes for it in arguments), arguments[0]
    copies = range(1 if kind == "many" else min(MAX_COPIES, 1 + ROTATION_BYTES // nbytes))
    if device == "vulkan":
        copies = range(min(VULKAN_STEPS, 1 + 4 * ROTATION_BYTES // nbytes))

    def own(array: torch.Tensor) -> Any:
        return opgen.asarray(array.cpu(), device=device) if device == "vulkan" else array.clone()

    ours = [functools.partial(fused, *map(own, arguments)) for _ in copies]
    theirs = [functools.partial(torch.matmul, x, weights.clone()) for _ in copies]
    found, wanted = ours[0](), theirs[0]().float()
    found = torch.from_numpy(found.numpy()) if device == "vulkan" else found
    assert (found.to(wanted) - wanted).abs().max() <= 0.02 * wanted.abs().max(), f"{shape} is wrong"
    if device == "vulkan":
        return *_through_vulkan(function, [[*it.args] for it in ours], theirs), nbytes
    return *_seconds({"opgen": ours, "torch": theirs}, device).values(), nbytes


def copy_rate(device: str) -> float:
    """Bytes read and written a second."""
    source = torch.randn(2**26, device="cpu" if device == "cpu" else "cuda")
    call = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / _seconds({"copy": [call]}, device)["copy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=[*MOST_TERMS], help="PyTorch runs on CUDA beside Vulkan")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16", "float64"])
    parser.add_argument("--rows", nargs="+", default=["many", "few"], choices=[*ROWS])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12, help="of shapes for each kind of rows")
    options = parser.parse_args()
    rate = copy_rate(options.device)
    print(f"PyTorch {torch.__version__}; a copy moves {rate / 1e9:,.0f} GB/s.")
    for kind in options.rows:
        print(f"\n| {kind} | shape | opgen, us | PyTorch, us | TFLOP/s | of PyTorch's speed | of copy speed |")
        print("|---|---|--:|--:|--:|--:|--:|")
        shares = []
        for shape in itertools.islice(drawn(options.seed, kind, options.device), options.count):
            ours, theirs, nbytes = measure(shape, kind, getattr(torch, options.dtype), options.device)
            shares.append((theirs / ours, nbytes / rate / ours))
            extents, work = "x".join(map(str, shape[1:4])) + " turned" * shape.turned, 2e-12 * np.prod(shape[1:4])
            times = f"{ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {work / ours:.3g}"
            print(f"| {shape.name} | {extents} | {times} | {shares[-1][0]:.2f} | {shares[-1][1]:.2f} |", flush=True)
        print("| geometric mean | | | | | {:.2f} | {:.2f} |".format(*map(statistics.geometric_mean, zip(*shares))))


if __name__ == "__main__":
    main()
