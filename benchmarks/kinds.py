"""Transposes, permutations and other kinds of layer under torch.compile: opgen beside Inductor and a copy, in one run.

Times on CUDA are sums of kernels. On the CPU they are one thread's processor time, at an eighth of the size.
The processes compile side by side, and then take turns to time their cases. The exit status is 1 if one fails.
"""

import argparse
import functools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

os.environ.setdefault("OPGEN_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch
from contenders import Contender
from kind_cases import KINDS, Kind, drawn_kinds
from peers import backend_named
from timers import kernel_seconds
from workers import Failure, in_turns

ROUNDS = 21
LIMIT_SECONDS = 300


class Timed(NamedTuple):
    """`shares` has each contender's share of copy speed."""

    first_input: str
    shares: dict[str, float]


def _scale(options: argparse.Namespace) -> int:
    return 1 if options.device == "cpu" else 8


def _kinds(options: argparse.Namespace) -> list[Kind]:
    return [*KINDS, *drawn_kinds(options.seed, options.count, _scale(options))]


def _results(function: Callable, arguments: tuple, cotangent: list) -> tuple:
    """`cotangent` is filled by the first call that needs one."""
    results = function(*arguments)
    if not (wanting := [it for it in arguments if it.requires_grad]):
        return results if isinstance(results, tuple) else (results,)
    cotangent += [] if cotangent else [torch.randn_like(results)]
    return results, *torch.autograd.grad(results, wanting, cotangent)


def _prepared(kind: Kind, options: argparse.Namespace) -> tuple[dict[str, Callable], tuple]:
    """The calls, each made once and checked for gross faults. The copy moves the bytes of the inputs and results."""
    arguments, cotangent = kind.arguments(functools.partial(torch.randn, device=options.device), _scale(options)), []
    functions = {"eager": kind.function}
    functions |= {it: torch.compile(kind.function, backend=backend_named(it), dynamic=False) for it in options.backends}
    calls = {name: functools.partial(_results, it, arguments, cotangent) for name, it in functions.items()}
    wanted = calls["eager"]()
    for name in options.backends:
        for ours, theirs in zip(calls[name](), wanted, strict=True):
            assert (ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm(), (
                f"{name} differs: {kind.name}"
            )
    nbytes = sum(it.nbytes for it in (*arguments, *cotangent, *wanted))
    source, target = torch.ones(2, nbytes // 32 * 4, device=options.device)
    return calls | {"copy": functools.partial(target.copy_, source)}, arguments


def _seconds(calls: dict[str, Callable], device: str) -> dict[str, float]:
    if device == "cuda":
        return kernel_seconds([Contender(name, call, torch.cuda.synchronize) for name, call in calls.items()])

    def once(call: Callable) -> float:
        start = time.thread_time()
        call()
        return time.thread_time() - start

    # Each call pays for what the one before left in the caches, so the order changes.
    orders = random.Random(0)
    rounds = [{name: once(calls[name]) for name in orders.sample([*calls], len(calls))} for _ in range(ROUNDS)]
    return {name: statistics.median(it[name] for it in rounds) for name in calls}


def _timing(number: int, options: argparse.Namespace) -> Callable[[], Timed]:
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 1000
    calls, (first, *_) = _prepared(_kinds(options)[number - 1], options)
    shown = f"{'x'.join(map(str, first.shape))} {str(first.dtype).removeprefix('torch.')}"
    if options.device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The other processes share the GPU.

    def timed() -> Timed:
        times = _seconds(calls, options.device)
        return Timed(shown, {it: times["copy"] / times[it] for it in times})

    return timed


def _summary(title: str, rows: dict[int, dict[str, float]], names: list[str]) -> str:
    means = {name: statistics.geometric_mean(it[name] for it in rows.values()) for name in names}
    text = f"Geometric means of {len(rows)} {title}: {', '.join(f'{name} {it:.2f}' for name, it in means.items())}."
    if not {"opgen", "inductor"} <= means.keys():
        return text
    ratios = {number: it["inductor"] / it["opgen"] for number, it in rows.items()}
    behind = ", ".join(f"{number} ({it:.2f})" for number, it in ratios.items() if it > 1.05) or "none"
    speed = means["opgen"] / means["inductor"]
    return f"{text}\nopgen is {speed:.2f} times as fast as Inductor. Over 1.05 times Inductor's time: {behind}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0, help="of the drawn transposes and permutations")
    parser.add_argument("--count", type=int, default=15, help="how many to draw")
    parser.add_argument("--backends", type=lambda it: it.split(","), default=["opgen", "inductor"])
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("numbers", nargs="*", type=int)
    options = parser.parse_args()
    kinds, names, rows = _kinds(options), [*options.backends, "eager"], {}
    numbers = options.numbers or range(1, len(kinds) + 1)
    print(f"PyTorch {torch.__version__}. The figures are shares of copy speed.\n")
    print(f"| | kind | first input | {' | '.join(names)} |\n|--:|---|---|{'--:|' * len(names)}")
    preparations = [functools.partial(_timing, it, options) for it in numbers]
    for row, number in zip(in_turns(preparations, options.jobs, LIMIT_SECONDS), numbers):
        if isinstance(row, Failure):
            cells = [f"FAILED: {row.reason}"]
        else:
            rows[number], cells = row.shares, [row.first_input, *(f"{row.shares[it]:.2f}" for it in names)]
        print(f"| {number} | {kinds[number - 1].name} | {' | '.join(cells)} |", flush=True)
    for title, is_drawn in (("kinds", False), ("drawn orders", True)):
        if own := {number: it for number, it in rows.items() if (number > len(KINDS)) == is_drawn}:
            print(f"\n{_summary(title, own, names)}")
    return int(len(rows) < len(numbers))


if __name__ == "__main__":
    sys.exit(main())
