"""How well a program of many small steps uses a CPU's threads: a decoding step of SmolLM2-135M's shapes in f32.

Run it with OPGEN_NUM_THREADS=1 too. The limit is one product that reads as many weights in a single step.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import opgen
import opgen_runtime

WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD = 576, 1536, 9, 3, 64
PLACES, SEEN = 1024, 40
LAYER = [(WIDTH + 2 * KEY_HEADS * HEAD, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]


def _normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def step_of(layers: list[list[np.ndarray]], cache: np.ndarray) -> Callable:
    def step(x, mask):
        for qkv, out, up, down in layers:
            queries = (_normalised(x) @ qkv.T)[:, :WIDTH].reshape(-1, HEADS, HEAD).transpose(1, 0, 2)
            x = x + opgen.attention(queries, cache, cache, mask).transpose(1, 0, 2).reshape(-1, WIDTH) @ out.T
            gate, value = np.split(_normalised(x) @ up.T, 2, -1)
            x = x + (gate / (1 + np.exp(-gate)) * value) @ down.T
        return x

    return step


def report(name: str, call: Callable[[], Any], nbytes: int, calls: int) -> None:
    call()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    usual = statistics.median(times)
    print(f"| {name} | {usual * 1e3:.2f} | {min(times) * 1e3:.2f} | {nbytes / usual / 1e9:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--torch", action="store_true", help="pass torch's tensors, and so run on its OpenMP threads")
    options = parser.parse_args()
    random, count = np.random.default_rng(0), options.layers
    noise = random.standard_normal(2**16 + 1, np.float32) / 40
    layers = [[np.resize(np.roll(noise, random.integers(noise.size)), it) for it in LAYER] for _ in range(count)]
    nbytes = sum(it.nbytes for layer in layers for it in layer)
    whole = np.resize(noise, (nbytes // (4 * WIDTH), WIDTH))
    arguments = random.standard_normal((options.rows, WIDTH), np.float32), np.arange(PLACES) < SEEN
    programs = {
        "steps": opgen.export(step_of(layers, np.resize(noise, (KEY_HEADS, PLACES, HEAD))), arguments),
        "one product": opgen.export(lambda x, mask: x @ whole.T, arguments),
    }
    if options.torch:
        import torch

        arguments = tuple(map(torch.from_numpy, arguments))
    with tempfile.TemporaryDirectory() as folder:
        loaded = opgen_runtime.load(opgen.save(programs, Path(folder) / "steps.opgen", targets=["cpu"])).programs
        print("| program | median, ms | least, ms | weights, GB/s |\n|---|--:|--:|--:|")
        for name, program in loaded.items():
            report(name, lambda program=program: program(*arguments), nbytes, options.calls)


if __name__ == "__main__":
    main()
