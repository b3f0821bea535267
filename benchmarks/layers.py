"""Fused layers beside a copy, eager PyTorch and torch.compile, in one run.

Times on CUDA are sums of kernels; others come from the wall clock. On the CPU a layer has a sixteenth of its rows.
"""

import argparse
import functools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from contenders import Contender
from layer_cases import LAYERS, Layer
from timers import kernel_seconds, wall_seconds

import opgen
import opgen_runtime


def _arguments(layer: Layer, device: str) -> tuple:
    home = "cpu" if device == "cpu" else "cuda"
    rows = max(1, layer.rows // 16) if device == "cpu" else layer.rows
    return layer.arguments(functools.partial(torch.randn, device=home), rows)


def _build(path: Path, target: str) -> None:
    """The layers are recorded on the CPU with few rows, so the bundle has never seen the shapes that are timed."""
    with opgen.record() as calls:
        for layer in LAYERS:
            layer.ours(*layer.arguments(torch.randn, 3))
    calls.save(path.with_suffix(".toml"), [target], dynamic=True)
    opgen.build(path.with_suffix(".toml"), path)


def _exported(layer: Layer) -> Any:
    """From an example of three rows, with any count of rows left open."""
    example, rows = layer.arguments(torch.randn, 3), opgen.Dim("rows", min=1)
    return opgen.export(layer.ours, example, dynamic_shapes=[{0: rows} if len(it) == 3 else None for it in example])


def _calls(layer: Layer, arguments: tuple, options: argparse.Namespace, bundle: Any = None) -> dict[str, Any]:
    device = options.device
    ours = [opgen.asarray(it, device) for it in arguments] if device == "vulkan" else arguments
    calls = {"opgen": functools.partial(layer.ours, *ours)}
    if bundle:
        calls["bundle"] = functools.partial(bundle.fuse(layer.ours), *ours)
    if options.programs:
        calls["program"] = functools.partial(_exported(layer), *ours)
    if options.peers:
        torch._dynamo.reset()
        calls["eager"] = functools.partial(layer.theirs, *arguments)
        calls["compiled"] = functools.partial(torch.compile(layer.theirs, dynamic=False), *arguments)
    return calls


def _fill_caches(number: int, options: argparse.Namespace) -> None:
    layer = LAYERS[number - 1]
    for name, call in _calls(layer, _arguments(layer, options.device), options).items():
        if name != "eager":
            call()


def _check(found: Any, wanted: Any) -> None:
    """Only against gross faults: the peers round differently, and `opgen verify` applies the real rules."""
    for ours, theirs in zip(*(it if isinstance(it, tuple) else (it,) for it in (found, wanted)), strict=True):
        if isinstance(ours, torch.Tensor):
            ours, theirs = (it.reshape(-1)[-(2**24) :].float() for it in (ours, theirs))
            assert (ours - theirs).norm() <= 0.02 * theirs.norm(), "the results differ"


def _seconds(calls: dict[str, Any], device: str) -> dict[str, float]:
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    contenders = [Contender(name, call, wait) for name, call in calls.items()]
    for contender in contenders:
        contender.call()
    return kernel_seconds(contenders) if device == "cuda" else wall_seconds(contenders, 0.05, device == "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "vulkan"])
    parser.add_argument("--peers", action="store_true", help="time eager PyTorch and torch.compile too")
    parser.add_argument("--bundle", type=Path, help="time a dynamic bundle too; it is built if it does not exist")
    parser.add_argument("--programs", action="store_true", help="time each as a program with open rows too")
    parser.add_argument("--jobs", type=int, default=1, help="compile in so many processes first")
    parser.add_argument("numbers", nargs="*", type=int, default=range(1, len(LAYERS) + 1))
    options = parser.parse_args()
    device = options.device
    if options.bundle and not options.bundle.exists():
        _build(options.bundle, device)
    bundle = options.bundle and opgen_runtime.load(options.bundle, device)
    if options.jobs > 1:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(functools.partial(_fill_caches, options=options), options.numbers))
    source = torch.randn(2**24 if device == "cpu" else 2**27, device="cpu" if device == "cpu" else "cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    rate = 2 * source.nbytes / _seconds({"copy": copy}, "cpu" if device == "cpu" else "cuda")["copy"]
    names = [
        "opgen",
        *["program"] * options.programs,
        *["bundle"] * bool(bundle),
        *["eager", "compiled"] * options.peers,
    ]
    print(f"PyTorch {torch.__version__}; a copy moves {rate / 1e9:,.0f} GB/s. Times are in microseconds.\n")
    print(f"| | layer | first input | kernels | {' | '.join(names)} | share of copy speed |")
    print("|--:|---|---|" + "--:|" * (len(names) + 2))
    shares: dict[str, list[float]] = {name: [] for name in names}
    for number in options.numbers:
        layer = LAYERS[number - 1]
        arguments = _arguments(layer, device)
        calls, plan = _calls(layer, arguments, options, bundle), layer.ours.explain(*arguments)
        # On the CPU, PyTorch sums a 16-bit gradient in 16 bits.
        wide = (it.float() if device == "cpu" and it.is_floating_point() else it for it in arguments)
        wanted = layer.theirs(*wide)
        for name in calls.keys() & {"opgen", "program", "bundle"}:
            _check(calls[name](), wanted)
        times = _seconds(calls, device)
        for name in names:
            shares[name].append(plan.bytes_needed / rate / times[name])
        first = f"{'x'.join(map(str, arguments[0].shape))} {str(arguments[0].dtype).removeprefix('torch.')}"
        cells = [number, layer.name, first, len(plan.kernels), *(f"{times[name] * 1e6:,.0f}" for name in names)]
        print(f"| {' | '.join(map(str, cells))} | {shares['opgen'][-1]:.2f} |", flush=True)
    print("\nGeometric means: " + ", ".join(f"{it} {statistics.geometric_mean(shares[it]):.2f}" for it in names))
    for name in {"program", "bundle"} & {*names}:
        ratios = [compiled / own for compiled, own in zip(shares["opgen"], shares[name])]
        mean, worst = statistics.geometric_mean(ratios), max(ratios)
        print(f"As a {name}, a layer takes {mean:.3f} times as long, and {worst:.3f} times at worst.")


if __name__ == "__main__":
    main()
