"""Record a small transformer's training at one length, build its bundle, and time that at other lengths."""

import argparse
import functools
import sys
import time
from pathlib import Path

import numpy as np

import opgen
import opgen_runtime
from opgen_runtime._bundle import Archive, summary
from opgen_runtime._devices import get_device
from opgen_runtime._verify import seconds_per_call

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import small_transformer

RECORDED, LENGTHS = 37, (1, 5, 16, 100, 256, 1001)


def build(path: Path, targets: list[str]) -> None:
    with opgen.record() as calls:
        list(small_transformer.train(opgen, RECORDED))
    calls.save(path.with_suffix(".toml"), targets, dynamic=True)
    start = time.perf_counter()
    opgen.build(path.with_suffix(".toml"), path)
    print(f"{summary(Archive(path))}\nbuilt in {time.perf_counter() - start:.0f} s")


def compare(path: Path, device: str) -> None:
    """The bundle's time over the compiler's, each the best of several turns."""
    sources = opgen_runtime.load(path, device), opgen
    print(f"{'length':>6}", *(f"{layer.__name__:>9}" for layer, *_ in small_transformer.calls(1)))
    for length in LENGTHS:
        ratios = []
        for layer, *arrays in small_transformer.calls(length):
            tensors = [opgen.asarray(it, device) for it in arrays]
            calls = [functools.partial(it.fuse(layer), *tensors) for it in sources]
            bundled, compiled = np.min(
                [[seconds_per_call(it, get_device(device), 0.02) for it in calls] for _ in range(7)], 0
            )
            ratios.append(bundled / compiled)
        print(f"{length:6}", *(f"{it:9.2f}" for it in ratios), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="It is built if it does not exist.")
    parser.add_argument("--targets", nargs="+", default=["cpu", "cuda:sm_90", "rocm:gfx942"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not arguments.bundle.exists():
        build(arguments.bundle, arguments.targets)
    compare(arguments.bundle, arguments.device)
