"""A decoding step of a Llama with 1.2 billion bf16 weights, as one program, and the cost of a call at new extents.

A step reads each weight once, so its limit is the speed of a copy. Its cache is full, and is not written.
"""

import argparse
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import opgen
import opgen_runtime

BF16 = ml_dtypes.bfloat16
HEAD, GROUP = 64, 4
ROUNDS, CALLS = 5, 30
CHAIN_STEPS, MOST_ROWS = 200, 4096


class Sizes(NamedTuple):
    width: int = 2048
    hidden: int = 8192
    vocabulary: int = 128256
    layers: int = 16
    places: int = 512


SMALL = Sizes(256, 512, 300, 2, 16)


def _project(weights, x):
    return (weights.astype(np.float32) * x.astype(np.float32)).sum(-1)


def _normalise(x, scale):
    x = x.astype(np.float32)
    return (x / np.sqrt((x * x).mean() + 1e-5) * scale).astype(BF16)


def _attend(queries, cos, sin, keys, values):
    low, high = np.split(queries.reshape(-1, GROUP, 1, HEAD).astype(np.float32), 2, -1)
    turned = np.concatenate((low * cos - high * sin, low * sin + high * cos), -1).astype(BF16)
    scores = _project(keys[:, None], turned) / HEAD**0.5
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares = shares / shares.sum(-1, keepdims=True)
    return (shares[..., None] * values[:, None].astype(np.float32)).sum(2).astype(BF16).reshape(-1)


def _layer(x, cos, sin, scale, qkv, keys, values, out, later_scale, gate, up, down):
    queries = _project(qkv, _normalise(x, scale)).astype(BF16)[: x.size]
    x = (_project(out, _attend(queries, cos, sin, keys, values)) + x).astype(BF16)
    normal = _normalise(x, later_scale)
    gated = _project(gate, normal)
    return (_project(down, (gated / (1 + np.exp(-gated)) * _project(up, normal)).astype(BF16)) + x).astype(BF16)


def llama(sizes: Sizes) -> tuple[Callable, tuple[np.ndarray, ...], np.ndarray, int]:
    """The step, its arguments, what NumPy makes of them, and the bytes of the weights that the step captures."""
    random, (width, hidden, vocabulary, layers, places) = np.random.default_rng(0), sizes
    noise, weights = random.standard_normal(2**20 + 7, np.float32), []

    def weight(shape: tuple[int, ...], around: float = 0) -> np.ndarray:
        values = np.roll(noise, random.integers(noise.size)) / shape[-1] ** 0.5 + around
        weights.append(np.resize(values.astype(BF16), shape))
        return weights[-1]

    def layer_weights() -> list[np.ndarray]:
        cache = (width // HEAD // GROUP, places, HEAD)
        attention = map(weight, [(width + 2 * width // GROUP, width), cache, cache, (width, width)])
        feed_forward = map(weight, [(hidden, width), (hidden, width), (width, hidden)])
        return [weight((width,), 1), *attention, weight((width,), 1), *feed_forward]

    stack, head = [layer_weights() for _ in range(layers)], weight((vocabulary, width))

    def step_with(layer: Callable, project: Callable) -> Callable:
        def step(x, cos, sin):
            for it in stack:
                x = layer(x, cos, sin, *it)
            return project(head, x).astype(BF16)

        return step

    angles = random.uniform(0, 6, HEAD // 2)
    arguments = tuple(it.astype(BF16) for it in (noise[:width], np.cos(angles), np.sin(angles)))
    expected = step_with(_layer, _project)(*arguments).astype(np.float32)
    # As arguments of fused functions the weights are traced. NumPy would else convert them to f32 for good.
    return step_with(opgen.fuse(_layer), opgen.fuse(_project)), arguments, expected, sum(it.nbytes for it in weights)


def chain(x):
    """Each sum is a step of its own."""
    for _ in range(CHAIN_STEPS):
        x = np.cumsum(x, 1, dtype=np.int32)
    return x


def _seconds(call: Callable[[], Any], wait_each: bool) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            result = call().wait() if wait_each else call()
        result.wait()
        return (time.perf_counter() - start) / CALLS

    batch()
    return statistics.median(batch() for _ in range(ROUNDS))


def copy_speed(device: str, nbytes: int) -> float:
    """In bytes read and written a second."""
    source, target = (opgen.asarray(np.ones(nbytes // 4, np.float32), device=device) for _ in range(2))
    return 2 * nbytes / _seconds(lambda: opgen.reorder(source, out=target), False)


def time_step(program: Callable, arguments: tuple, expected: np.ndarray, device: str, floor: float) -> None:
    there = [opgen.asarray(it, device=device) for it in arguments]
    queued, waited = (_seconds(lambda: program(*there), wait_each) for wait_each in (False, True))
    error = np.linalg.norm(program(*there).numpy().astype(np.float32) - expected) / np.linalg.norm(expected)
    assert error < 0.03, f"the result on {device} is off by {error:.2g}"
    cells = (f"{it * 1e3:.2f} | {floor / it:.2f} |" for it in (queued, waited))
    print(f"| {device} |", *cells, f"{error:.1e} |")


def time_new_extents(program: Callable, device: str) -> None:
    def call(x: opgen.Tensor) -> float:
        start = time.perf_counter()
        program(x).wait()
        return time.perf_counter() - start

    values = np.random.default_rng(0).integers(-9, 9, (MOST_ROWS, 64), np.int32)
    inputs = [opgen.asarray(values[:rows], device=device) for rows in range(40, 61)]
    times = np.median([[call(x) for _ in range(12)] for x in inputs][1:], 0) * 1e3
    assert (program(inputs[-1]).numpy() == chain(values[:60])).all(), f"the result on {device} is wrong"
    print(f"| {device} | {times[0]:.2f} | {times[1:].max():.2f} | {times[-1]:.2f} | {times[0] - times[-1]:.2f} |")


def build(path: Path, options: argparse.Namespace) -> None:
    """Beside the bundle go the step's arguments, its result and its weights' bytes."""
    step, *facts = llama(SMALL if options.small else Sizes())
    rows, example = opgen.Dim("rows", max=MOST_ROWS), np.zeros((8, 64), np.int32)
    programs = {
        "step": opgen.export(step, facts[0]),
        "chain": opgen.export(chain, (example,), dynamic_shapes=({0: rows},)),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".pickle").write_bytes(pickle.dumps(facts))
    opgen.save(programs, path, targets=options.devices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cuda", "vulkan"], help="all of one chip")
    parser.add_argument("--small", action="store_true", help="a model that only shows that this works")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the bundle for later runs")
    parser.add_argument("--build", action="store_true", help="export it, and time nothing")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (path := Path(options.keep or scratch, "decoding.opgen")).exists():
            build(path, options)
        if options.build:
            return
        arguments, expected, nbytes = pickle.loads(path.with_suffix(".pickle").read_bytes())
        speed = max(copy_speed(it, 2**20 if options.small else 2**30) for it in options.devices)
        loaded = {it: opgen_runtime.load(path, device=it).programs for it in options.devices}
        print(f"{nbytes / 1e9:.2f} GB of weights; a copy moves {speed / 1e9:.0f} GB/s\n")
        print("| device | back to back, ms | of copy speed | each awaited, ms | of copy speed | error |")
        print("|---|--:|--:|--:|--:|--:|")
        for device in options.devices:
            time_step(loaded[device]["step"], arguments, expected, device, nbytes / speed)
        print(f"\n| {CHAIN_STEPS} steps, ms | at new extents | the slowest repeat | settled | new less settled |")
        print("|---|--:|--:|--:|--:|")
        for device in options.devices:
            time_new_extents(loaded[device]["chain"], device)


if __name__ == "__main__":
    main()
