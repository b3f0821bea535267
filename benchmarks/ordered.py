"""top_k, cumsum and a sampling step beside PyTorch and a copy, in one run.

Times on CUDA are sums of kernels, except for the sampling step. All others come from the wall clock.
"""

import argparse
import functools
import itertools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from contenders import MAX_COPIES, ROTATION_BYTES, Contender
from timers import kernel_seconds, wall_seconds

import opgen

# The shape, k or None for cumsum, the data, the type and the axis.
Entry = tuple[tuple[int, ...], int | None, str, str, int]
MAIN: list[Entry] = [
    ((4096, 32000), None, "random", "float32", -1),
    *(((1024, 128256), 50, data, "float32", -1) for data in ("random", "ascending", "descending", "equal", "-inf")),
    ((1, 128256), 50, "random", "float32", -1),
    ((1048576, 64), 8, "random", "float32", -1),
]
MORE: list[Entry] = [
    ((4096, 32000), None, "random", "bfloat16", -1),
    ((2048, 50257), None, "random", "float32", -1),
    ((1048576, 64), None, "random", "float32", -1),
    ((4096, 32000), None, "random", "float32", 0),
    ((1, 2**26), None, "random", "float32", -1),
    ((1024, 128256), 50, "random", "bfloat16", -1),
    ((1024, 128256), 1024, "random", "float32", -1),
    ((2048, 50257), 50, "random", "float32", -1),
    ((1, 2**26), 50, "random", "float32", -1),
    ((65536, 1024), 32, "random", "float32", -1),
    ((65536, 256), 256, "random", "float32", -1),
    ((4096, 8192), 50, "random", "float32", 0),
]


def _data(shape: tuple[int, ...], kind: str, dtype: str, device: str) -> torch.Tensor:
    if kind == "random":
        return torch.randn(shape, device=device).to(getattr(torch, dtype))
    ramp = torch.arange(shape[-1], device=device, dtype=getattr(torch, dtype))
    rows = {"ascending": ramp, "descending": -ramp, "equal": ramp * 0 + 1, "-inf": ramp - torch.inf}
    return rows[kind].expand(shape).contiguous()


def _times(calls: dict[str, Callable[[Any], Any]], x: torch.Tensor, by_kernels: bool) -> dict[str, float]:
    """Small inputs take turns, so that none is still in a cache when its turn comes."""
    copies = itertools.cycle([x, *(x.clone() for _ in range(min(MAX_COPIES, ROTATION_BYTES // x.nbytes)))])
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None
    contenders = [Contender(name, lambda call=call: call(next(copies)), wait) for name, call in calls.items()]
    for contender in contenders:
        contender.call()
    return kernel_seconds(contenders) if by_kernels else wall_seconds(contenders, 0.05, not x.is_cuda)


def _copy_rate(device: str) -> float:
    """Bytes read and written a second."""
    source = torch.randn(2**26, device=device)
    return 2 * source.nbytes / _times({"copy": torch.empty_like(source).copy_}, source, source.is_cuda)["copy"]


def _line(name: str, times: dict[str, float], floor: float | None) -> str:
    ours, theirs = times["opgen"], times["torch"]
    share = f"{floor / ours:.2f}" if floor else ""
    return f"| {name} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {theirs / ours:.1f} | {share} |"


def _operator(entry: Entry, device: str, copy_rate: float) -> str:
    shape, k, kind, dtype, axis = entry
    x, arguments = _data(shape, kind, dtype, device), (axis,) if k is None else (k, axis)
    ours, theirs = (opgen.cumsum, torch.cumsum) if k is None else (opgen.top_k, torch.topk)
    if k is not None:
        assert torch.equal(ours(x, *arguments).values, theirs(x, *arguments).values)
    times = _times({"opgen": lambda x: ours(x, *arguments), "torch": lambda x: theirs(x, *arguments)}, x, x.is_cuda)
    written = x.nbytes if k is None else x.numel() // shape[axis] * k * (x.element_size() + 8)
    what = f"{'cumsum' if k is None else f'top {k}'} of {'x'.join(map(str, shape))} {dtype}"
    name = what + f", axis {axis}" * (axis != -1) + f", {kind}" * (kind != "random")
    return _line(name, times, (x.nbytes + written) / copy_rate)


def sample_with_torch(logits: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    best, tokens = torch.topk(logits, 50)
    running = torch.softmax(best / 0.8, -1).cumsum(-1)
    mass = running.gather(-1, (running < 0.95).sum(-1, keepdim=True))
    return tokens.gather(-1, torch.searchsorted(running, uniform * mass))[:, 0]


def _sampling(rows: int, device: str) -> str:
    sample = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sample_tokens.py"))["sample"]
    logits, uniform = 3 * torch.randn(rows, 128256, device=device), torch.rand(rows, 1, device=device)
    calls = {
        name: functools.partial(it, uniform=uniform) for name, it in (("opgen", sample), ("torch", sample_with_torch))
    }
    assert torch.equal(calls["opgen"](logits), calls["torch"](logits))
    return _line(f"sampling step of {rows}x128256 float32, wall clock", _times(calls, logits, False), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--more", action="store_true", help="other types, axes, lengths and values of k too")
    options = parser.parse_args()
    torch.manual_seed(0)
    copy_rate = _copy_rate(options.device)
    print(f"PyTorch {torch.__version__}; a copy moves {copy_rate / 1e9:,.0f} GB/s.\n")
    print("| case | opgen, us | PyTorch, us | times as fast | share of copy speed |\n|---|--:|--:|--:|--:|")
    for entry in MAIN + MORE * options.more:
        print(_operator(entry, options.device, copy_rate), flush=True)
    for rows in (1, 32):
        print(_sampling(rows, options.device), flush=True)


if __name__ == "__main__":
    main()
