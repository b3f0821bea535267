"""Every candidate kernel of products, attention and convolution on a GPU, checked and timed beside PyTorch.

The shapes are drawn as the benchmark of each kind draws them. A row gives the default's share and the best candidate's:
of copy speed where the kind is bound by memory, and else of PyTorch's speed. The exit status is 1 if a result is wrong.
"""

import argparse
import collections
import itertools
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import attention
import convolution
import products
import torch
from contenders import MAX_COPIES, ROTATION_BYTES, Contender, as_torch
from peers import torch_dtype
from timers import kernel_seconds, wall_seconds

import opgen
from opgen._jit import Compiler, candidates
from opgen._jit.alternatives import tile_name
from opgen_runtime._arrays import View
from opgen_runtime._devices import Device, Target, get_device
from opgen_runtime._launch import Choice, KernelSource
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import Kernel, geometry_of, why_invalid

BOUND_BY_MEMORY = ("few", "4-bit", "cache", "masked")
KINDS = ("many", *BOUND_BY_MEMORY, "attention", "resnet", "depthwise")
# A static cache has room for so many keys.
MASKED_KEYS = (1024, 4096, 16384)


class Race(NamedTuple):
    """`theirs` takes the case's arrays. A mask leaves the share `used` of them open."""

    kind: str
    name: str
    entry: dict[str, Any]
    theirs: Callable[..., torch.Tensor]
    used: float = 1


def _dequantised(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Rounded to the type of the scales."""
    integers = torch.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape[:2], -1)
    return x @ ((integers.to(scales.dtype) - 8) * scales).reshape(len(packed), -1).T.to(x.dtype)


def _products(kind: str, seed: int, shrink: int) -> Iterator[Race]:
    for shape in products.drawn(seed, kind, "cuda"):
        rows = max(17, shape.rows // shrink) if kind == "many" else shape.rows
        columns, depth = shape.columns // shrink, shape.depth if shrink == 1 else 5 * products.GROUP
        weights, theirs = "x1" if shape.turned else "x1.T", torch.matmul if shape.turned else torch.nn.functional.linear
        inputs: list[Any] = [[depth, columns] if shape.turned else [columns, depth]]
        if kind == "4-bit":
            integers = f"stack([x1 & 15, x1 >> 4], -1).reshape({columns}, -1, {products.GROUP}).astype(x0.dtype)"
            weights, theirs = f"(({integers} - 8) * x2).astype(x0.dtype).reshape({columns}, -1).T", _dequantised
            inputs = [{"shape": [columns, depth // 2], "dtype": "u8"}, [columns, depth // products.GROUP, 1]]
        entry = {"op": "fuse", "function": f"(x0 @ {weights}).astype(x0.dtype)", "shape": [rows, depth]}
        inputs = [{}, *(it if isinstance(it, dict) else {"shape": it} for it in inputs)]
        yield Race(kind, f"{rows}x{columns}x{depth}" + " turned" * shape.turned, entry | {"inputs": inputs}, theirs)


def _attention(kind: str, seed: int, shrink: int) -> Iterator[Race]:
    draw = random.Random(seed)
    models = [name for name, it in attention.MODELS.items() if it[3] or kind == "attention"]
    while True:
        heads, key_heads, size, is_causal = attention.MODELS[model := draw.choice(models)]
        batch, queries, used = draw.choice([1, 4, 16]), 1, 1.0
        keys = attention.CACHE_BYTES // (4 * batch * key_heads * size) // shrink
        if kind == "attention":
            queries = keys = max(17, draw.choice(attention.LENGTHS) // shrink)
            batch = max(1, 16384 // shrink**2 // keys)
        elif kind == "masked":
            batch, keys, used = 1, draw.choice(MASKED_KEYS) // shrink, draw.choice([0.1, 0.5, 1])
        entry = {
            "op": "attention",
            "shape": [batch, heads, queries, size],
            "k": {"shape": [batch, key_heads, keys, size]},
        }
        options = {"is_causal": is_causal and queries > 1}
        entry |= options | ({"mask": {"shape": [1, 1, 1, keys]}} if kind == "masked" else {})

        def theirs(*arrays: torch.Tensor, options: dict = options | {"enable_gqa": heads != key_heads}) -> torch.Tensor:
            return torch.nn.functional.scaled_dot_product_attention(*arrays, **options)

        yield Race(kind, f"{model} {batch}x{queries}x{keys}" + f" {used:.0%}" * (used < 1), entry, theirs, used)


def _convolutions(kind: str, seed: int, shrink: int) -> Iterator[Race]:
    draw = random.Random(seed)
    while True:
        before, after, side, window, stride = draw.choice(
            convolution.RESNET if kind == "resnet" else convolution.DEPTHWISE
        )
        batch, side = (draw.choice((32, 50, 64, 128)), side) if shrink == 1 else (1, 14)
        options = {"stride": stride, "padding": window // 2, "groups": 1 if kind == "resnet" else before}
        w = {"shape": [after, before // options["groups"], window, window], "layout": "nhwc"}
        entry = {"op": "conv", "shape": [batch, before, side, side], "layout": "nhwc", "w": w, **options}
        name = f"{batch}x{before}x{side}x{side} to {after}, {window}/{stride}"
        yield Race(kind, name, entry, lambda x, w, options=options: torch.conv2d(x, w, **options))


def drawn(kinds: Sequence[str], count: int, seed: int, shrink: int) -> list[Race]:
    """The kinds take turns, so that a run that is cut short has some of each."""
    makers = dict.fromkeys(products.ROWS, _products) | dict.fromkeys(("resnet", "depthwise"), _convolutions)
    counts = (2 * count if it in ("many", "few") else count for it in kinds)
    lists = [itertools.islice(makers.get(it, _attention)(it, seed, shrink), n) for it, n in zip(kinds, counts)]
    return [it for each in itertools.zip_longest(*lists) for it in each if it]


def _line_ups(case: Case, target: Target, most: int) -> list[tuple[Choice, ...]]:
    """A choice for each of the case's problems, the defaults first. Only the last problem's differ."""
    *earlier, last = (candidates(it.formula, geometry_of(it), target) for it in case.planned()[0].problems)
    firsts = {it.kernel: it for it in reversed(last)}
    ordered = dict.fromkeys([*(firsts[it.kernel] for it in last), *last])
    return [(*(it[0] for it in earlier), choice) for choice in itertools.islice(ordered, most)]


def _module(kernel: Kernel, target: Target) -> bytes:
    return Compiler().module(kernel, target)


class _LineUp(KernelSource):
    def __init__(self, choices: Sequence[Choice], modules: dict[Kernel, bytes]) -> None:
        self._choices, self._modules = {it.kernel.formula: it for it in choices}, modules

    def choose(self, problem: Any, geometry: Any, targets: Sequence[Target]) -> Choice:
        choice = self._choices[problem.formula]
        assert not why_invalid(choice.kernel, geometry, choice.target), "the arrays do not lie as they were planned"
        return choice

    def module(self, kernel: Kernel, target: Target) -> bytes:
        return self._modules[kernel]


def _name(choice: Choice) -> str:
    kernel, (team, splits), _ = choice
    sizes = "" if kernel.tiling else f" {kernel.schedule.threads}x{kernel.schedule.unroll}x{team}"
    return f"{tile_name(kernel) or 'loops'}{sizes}" + f" /{splits}" * kernel.chunked


def _filled(view: View, used: float, home: str) -> torch.Tensor:
    strides = [it // view.dtype.itemsize for it in view.strides]
    array = torch.empty_strided(view.shape, strides, dtype=torch_dtype(view.dtype), device=home)
    if array.dtype == torch.bool:
        return array.copy_(torch.arange(view.shape[-1], device=home) < used * view.shape[-1])
    return array.normal_() if array.is_floating_point() else array.random_(256)


def _is_right(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Within a last place of the value, and two of a usual one for attention's rounded weights."""
    usual = wanted.square().mean(-1, keepdim=True).sqrt().clamp(min=wanted.square().mean().sqrt())
    return bool(((found.to(wanted) - wanted).abs() <= torch.finfo(found.dtype).eps * (wanted.abs() + 2 * usual)).all())


def _run(race: Race, case: Case, sources: dict[str, KernelSource], device: Device) -> tuple[dict[str, float], float]:
    """The seconds of PyTorch and of each candidate that is right, and the bytes that must be read."""
    home, is_cuda = "cuda" if torch.cuda.is_available() else "cpu", device.name.startswith("cuda")
    nbytes, (result,) = sum(it.nbytes for it in case.views), case.planned()[0].outputs
    copies = min(MAX_COPIES, 1 + ROTATION_BYTES // nbytes) if race.kind in BOUND_BY_MEMORY and home == "cuda" else 1
    arrays = [[_filled(it, race.used, home) for it in case.views] for _ in range(copies)]

    def own(array: torch.Tensor) -> Any:
        """A transfer keeps no strides, so the axes travel in the order of memory."""
        if is_cuda:
            return array
        order = sorted(range(array.ndim), key=lambda it: -array.stride(it))
        return opgen.asarray(array.permute(order).cpu(), device=device.name).transpose(
            *map(order.index, range(array.ndim))
        )

    def arguments(each: Sequence[torch.Tensor]) -> dict[str, Any]:
        remaining = iter(each)
        return case.with_arrays(lambda *_: own(next(remaining)))

    def in_turn(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
        return lambda: calls[next(turns) % copies]()

    # The scales of packed weights keep their type, to which the weights are rounded.
    widened = (
        it.float() if it.is_floating_point() and (race.kind, n) != ("4-bit", 2) else it
        for n, it in enumerate(arrays[0])
    )
    wanted, ours, turns, contenders = race.theirs(*widened), [*map(arguments, arrays)], itertools.count(), []
    for name, source in sources.items():
        operators, out = Operators(source, device.name), own(_filled(result, 1, home).fill_(torch.nan))
        case.bound(operators, ours[0] | {"out": out})()
        if _is_right(out if is_cuda else as_torch(out.numpy()), wanted):
            wait = torch.cuda.synchronize if is_cuda else device.synchronize
            contenders.append(Contender(name, in_turn([case.bound(operators, it) for it in ours]), wait))
    if race.kind != "4-bit":  # PyTorch has no such product.
        calls = [lambda it=it: race.theirs(*it) for it in arrays]
        contenders.append(
            Contender("torch", in_turn(calls), torch.cuda.synchronize if home == "cuda" else lambda: None)
        )
    times = (kernel_seconds(contenders) if is_cuda else wall_seconds(contenders, 0.01, False)) if contenders else {}
    return times, nbytes * race.used


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "vulkan"])
    parser.add_argument("--dtype", default="bf16", choices=["f16", "bf16"])
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=3, help="of shapes of each kind; twice as many of plain products")
    parser.add_argument("--candidates", type=int, default=8, help="the most for one shape")
    parser.add_argument("--jobs", type=int, default=16, help="the processes that compile")
    parser.add_argument("--seconds", type=float, default=90, help="no further shape is started after so many")
    parser.add_argument("--shrink", type=int, default=1, help="makes the shapes small, for a software driver")
    parser.add_argument("--json", type=Path, help="gets every candidate's seconds")
    return parser.parse_args()


def main() -> int:
    options, start = _options(), time.monotonic()
    device, races = get_device(options.device), drawn(options.kinds, options.count, options.seed, options.shrink)
    target, cases = device.targets[0], [Case.from_entry(it.entry | {"dtype": options.dtype}) for it in races]
    line_ups = [_line_ups(it, target, options.candidates) for it in cases]
    kernels = [*dict.fromkeys(it.kernel for each in line_ups for line_up in each for it in line_up)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        modules = dict(zip(kernels, pool.map(_module, kernels, itertools.repeat(target))))
    if options.device == "cuda":  # The driver translates them side by side.
        device.load_all([(it, False) for it in modules.values()])
    rate, torch.backends.cudnn.allow_tf32 = products.copy_rate("cuda" if torch.cuda.is_available() else "cpu"), False
    print(f"{device.model}: {len(kernels)} kernels in {time.monotonic() - start:.0f} s; copy {rate / 1e9:,.0f} GB/s")
    print("| kind | shape | default | us | share | best | share |\n|---|---|---|--:|--:|---|--:|")
    shares, wrong, records = collections.defaultdict(list), [], {}
    for race, case, each in zip(races, cases, line_ups):
        if time.monotonic() - start > options.seconds:
            break
        sources = {_name(it[-1]): _LineUp(it, modules) for it in each}
        times, nbytes = _run(race, case, {**sources}, device)
        records[f"{len(records)} {race.kind} {race.name}"], default = times, _name(each[0][-1])
        wrong += [f"{race.kind} {race.name}: {it}" for it in sources if it not in times]
        if default in times:
            floor = nbytes / rate if race.kind in BOUND_BY_MEMORY else times["torch"]
            best = min(sources.keys() & times, key=times.__getitem__)
            shares[race.kind].append(pair := (floor / times[default], floor / times[best]))
            cells = default, f"{times[default] * 1e6:.1f}", f"{pair[0]:.2f}", best * (best != default), f"{pair[1]:.2f}"
            print(f"| {race.kind} | {race.name} | {' | '.join(cells)} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps(records, indent=1))
    for kind, pairs in shares.items():
        means = (statistics.geometric_mean(it) for it in zip(*pairs))
        print("| {} | geometric mean of {} | | | {:.2f} | | {:.2f} |".format(kind, len(pairs), *means))
    print(f"{len(records)} of {len(races)} shapes ran; {len(wrong)} candidates were wrong.", *wrong, sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
