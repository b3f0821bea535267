"""Every candidate kernel of products, attention and convolution on a GPU, checked and timed beside PyTorch.

The shapes are drawn as the benchmark of each kind draws them. A row gives the default's share and the best candidate's:
of copy speed where the kind is bound by memory, and else of PyTorch's speed. A candidate that does not load, is wrong
or faults is named at the end, and makes the exit status 1.
"""

import argparse
import collections
import functools
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attention
import convolution
import products
import torch
from contenders import MAX_COPIES, ROTATION_BYTES, Contender, as_torch
from peers import torch_dtype
from timers import kernel_seconds, wall_seconds
from workers import Failure, Worker, side_by_side

import opgen
from opgen._jit import Compiler, candidates
from opgen._jit.alternatives import tile_name
from opgen_runtime._arrays import View
from opgen_runtime._devices import Target, get_device
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import Kernel, geometry_of, why_invalid

BOUND_BY_MEMORY = ("few", "4-bit", "cache", "masked")
KINDS = ("many", *BOUND_BY_MEMORY, "attention", "resnet", "depthwise")
# A static cache has room for so many keys.
MASKED_KEYS = (1024, 4096, 16384)
# For one kernel to compile, or for all of a shape's to run.
LIMIT_SECONDS = 45

# By its name, a candidate's choice for each of a case's problems.
LineUps = dict[str, tuple[Choice, ...]]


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


def drawn(options: argparse.Namespace) -> list[tuple[Race, Case]]:
    """The kinds take turns, so that a run that is cut short has some of each."""
    makers = dict.fromkeys(products.ROWS, _products) | dict.fromkeys(("resnet", "depthwise"), _convolutions)
    streams = {it: makers.get(it, _attention)(it, options.seed, options.shrink) for it in options.kinds}
    lists = [itertools.islice(it, options.count * (1 + (kind in ("many", "few")))) for kind, it in streams.items()]
    races = (it for each in itertools.zip_longest(*lists) for it in each if it)
    return [(it, Case.from_entry(it.entry | {"dtype": options.dtype})) for it in races]


def _line_ups(case: Case, target: Target, most: int) -> LineUps:
    """The defaults come first. Only the last problem's choices differ."""
    *earlier, last = (candidates(it.formula, geometry_of(it), target) for it in case.planned()[0].problems)
    firsts, found = {it.kernel: it for it in reversed(last)}, {}
    for choice in (*(firsts[it.kernel] for it in last), *last):
        found.setdefault(_name(choice), (*(it[0] for it in earlier), choice))
    return dict(itertools.islice(found.items(), most))


def _fill_caches(kernel: Kernel, target: Target, device: str) -> None:
    """Ours and the driver's."""
    get_device(device).load(Compiler().module(kernel, target), False)


class _LineUp(Compiler):
    def __init__(self, choices: Sequence[Choice]) -> None:
        super().__init__()
        self._choices = {it.kernel.formula: it for it in choices}

    def choose(self, problem: Any, geometry: Any, targets: Sequence[Target]) -> Choice:
        choice = self._choices[problem.formula]
        assert not why_invalid(choice.kernel, geometry, choice.target), "the arrays do not lie as they were planned"
        return choice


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


def _run(number: int, line_ups: LineUps, options: argparse.Namespace) -> dict[str, float]:
    """The seconds of PyTorch, and of each candidate that is right."""
    (race, case), device = drawn(options)[number], get_device(options.device)
    torch.backends.cudnn.allow_tf32 = False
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
    for name, choices in line_ups.items():
        operators, out = Operators(_LineUp(choices), device.name), own(_filled(result, 1, home).fill_(torch.nan))
        case.bound(operators, ours[0] | {"out": out})()
        if _is_right(out if is_cuda else as_torch(out.numpy()), wanted):
            wait = torch.cuda.synchronize if is_cuda else device.synchronize
            contenders.append(Contender(name, in_turn([case.bound(operators, it) for it in ours]), wait))
    if race.kind != "4-bit":  # PyTorch has no such product.
        calls = [lambda it=it: race.theirs(*it) for it in arrays]
        contenders.append(
            Contender("torch", in_turn(calls), torch.cuda.synchronize if home == "cuda" else lambda: None)
        )
    return (kernel_seconds(contenders) if is_cuda else wall_seconds(contenders, 0.01, False)) if contenders else {}


def _times(worker: Worker, number: int, line_ups: LineUps, options: argparse.Namespace) -> dict[str, float | Failure]:
    """After a failure each candidate runs alone, to find whose it was."""
    times = worker.call(functools.partial(_run, number, line_ups, options))
    if not isinstance(times, Failure):
        return dict.fromkeys(line_ups, Failure("its result is wrong")) | times
    if len(line_ups) < 2:
        return dict.fromkeys(line_ups, times)
    alone = (_times(worker, number, {name: it}, options) for name, it in line_ups.items())
    return {name: it for each in alone for name, it in each.items()}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "vulkan"])
    parser.add_argument("--dtype", choices=["f16", "bf16"], help="by default bf16, but on Vulkan its matrices' f16")
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=3, help="of shapes of each kind; twice as many of plain products")
    parser.add_argument("--candidates", type=int, default=8, help="the most for one shape")
    parser.add_argument("--jobs", type=int, default=16, help="the processes that compile")
    parser.add_argument("--seconds", type=float, default=90, help="of timing, after which no further shape is started")
    parser.add_argument("--shrink", type=int, default=1, help="makes the shapes small, for a software driver")
    parser.add_argument("--json", type=Path, help="gets every candidate's seconds")
    options = parser.parse_args()
    options.dtype = options.dtype or ("bf16" if options.device == "cuda" else "f16")
    return options


def main() -> int:
    options, start = _options(), time.monotonic()
    device, races = get_device(options.device), drawn(options)
    line_ups = [_line_ups(case, device.targets[0], options.candidates) for _, case in races]
    kernels = [*dict.fromkeys(it.kernel for each in line_ups for line_up in each.values() for it in line_up)]
    loads = [functools.partial(_fill_caches, it, device.targets[0], options.device) for it in kernels]
    unusable = {kernel: it for kernel, it in zip(kernels, side_by_side(loads, options.jobs, LIMIT_SECONDS)) if it}
    rate = products.copy_rate("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{device.model}: {len(kernels)} kernels in {time.monotonic() - start:.0f} s; copy {rate / 1e9:,.0f} GB/s")
    print("| kind | shape | default | us | share | best | share |\n|---|---|---|--:|--:|---|--:|")
    shares, wrong, records, start = collections.defaultdict(list), [], {}, time.monotonic()
    with Worker(LIMIT_SECONDS) as worker:
        for number, ((race, case), each) in enumerate(zip(races, line_ups)):
            if time.monotonic() - start > options.seconds:
                break
            found = {name: unusable[it.kernel] for name, own in each.items() for it in own if it.kernel in unusable}
            found |= _times(worker, number, {name: it for name, it in each.items() if name not in found}, options)
            times = {name: it for name, it in found.items() if not isinstance(it, Failure)}
            wrong += [f"{race.kind} {race.name}: {it}: {found[it].reason}" for it in each if it not in times]
            records[f"{number} {race.kind} {race.name}"] = times
            if (default := next(iter(each))) in times:
                nbytes = race.used * sum(it.nbytes for it in case.views)
                floor = nbytes / rate if race.kind in BOUND_BY_MEMORY else times["torch"]
                best = min(each.keys() & times, key=times.__getitem__)
                shares[race.kind].append(pair := (floor / times[default], floor / times[best]))
                cells = f"{times[default] * 1e6:.1f} | {pair[0]:.2f} | {best * (best != default)} | {pair[1]:.2f}"
                print(f"| {race.kind} | {race.name} | {default} | {cells} |", flush=True)
            if options.json:
                options.json.write_text(json.dumps(records, indent=1))
    for kind, pairs in shares.items():
        means = (statistics.geometric_mean(it) for it in zip(*pairs))
        print("| {} | geometric mean of {} | | | {:.2f} | | {:.2f} |".format(kind, len(pairs), *means))
    print(f"{len(records)} of {len(races)} shapes ran; {len(wrong)} candidates failed.", *wrong, sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
