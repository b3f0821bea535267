"""Attention beside PyTorch's default, on shapes drawn by a seed from those of real models.

Times on CUDA are sums of kernels, and all others come from the wall clock. A single query is also set against a copy
of as many bytes as its cache has.
"""

import argparse
import functools
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
from contenders import Contender
from timers import kernel_seconds, wall_seconds

import opgen

# The heads of the queries and of the keys, the head size, and whether the model is causal.
MODELS = {
    "MiniLM": (12, 12, 32, False),
    "BERT": (12, 12, 64, False),
    "ViT-H": (16, 16, 80, False),
    "GPT-2": (12, 12, 64, True),
    "SmolLM2": (9, 3, 64, True),
    "Phi-3": (32, 32, 96, True),
    "Llama-3": (32, 8, 128, True),
    "Gemma": (8, 4, 256, True),
}
LENGTHS = (197, 257, 512, 1000, 1500, 2048, 4096)
CACHE_BYTES = 100_000_000


def seconds(calls: dict[str, Callable[[], Any]], device: str) -> dict[str, float]:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    contenders = [Contender(name, call, wait) for name, call in calls.items()]
    return kernel_seconds(contenders) if device == "cuda" else wall_seconds(contenders, 0.05, True)


def share_of_torch(model: str, batch: int, queries: int, keys: int, dtype: torch.dtype, device: str) -> float:
    heads, key_heads, size, is_causal = MODELS[model]
    is_causal = is_causal and queries > 1
    q = torch.randn(batch, heads, queries, size, device=device).to(dtype)
    k, v = torch.randn(2, batch, key_heads, keys, size, device=device).to(dtype)
    theirs = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=heads != key_heads)
    calls = {
        "opgen": lambda: opgen.attention(q, k, v, is_causal=is_causal),
        "torch": lambda: theirs(q, k, v, is_causal=is_causal),
        "copy": functools.partial(torch.empty_like(k).copy_, k),
    }
    torch.testing.assert_close(calls["opgen"](), calls["torch"](), rtol=0, atol=10 * torch.finfo(dtype).eps + 1e-5)
    times = seconds(calls, device)
    operations = 4 * q.numel() * keys / (1 + is_causal)
    speed = (
        f"{times['copy'] / times['opgen']:.2f} of a copy"
        if queries == 1
        else f"{operations / times['opgen'] / 1e12:.3g} TFLOP/s"
    )
    share = times["torch"] / times["opgen"]
    print(
        f"| {model} | {batch} | {queries} | {keys} | {times['opgen'] * 1e6:.0f} | {speed} | {share:.2f} |", flush=True
    )
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12)
    options = parser.parse_args()
    draw, dtype = random.Random(options.seed), getattr(torch, options.dtype)
    tokens = 16384 if options.device == "cuda" else 1024
    print("| model | batch | queries | keys | us | speed | share of torch's speed |\n|---|--:|--:|--:|--:|--:|--:|")
    shares = []
    for model in draw.choices([*MODELS], k=options.count):
        length = draw.choice([it for it in LENGTHS if it <= tokens])
        shares.append(share_of_torch(model, tokens // length, length, length, dtype, options.device))
    for model in draw.sample([name for name, it in MODELS.items() if it[3]], 3):
        batch, (_, key_heads, size, _) = draw.choice([1, 4, 16]), MODELS[model]
        keys = CACHE_BYTES // (2 * batch * key_heads * size * dtype.itemsize)
        share_of_torch(model, batch, 1, keys, dtype, options.device)
    print(f"\nGeometric mean over the whole sequences: {statistics.geometric_mean(shares):.2f} of torch's speed")


if __name__ == "__main__":
    main()
