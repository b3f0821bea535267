"""Transposes, permutations and other kinds of layer under torch.compile: opgen beside Inductor and a copy, in one run.

Times on CUDA are sums of kernels. On the CPU they are one thread's processor time, at an eighth of the size.
The processes compile side by side, and then take turns to time their cases.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

os.environ.setdefault("OPGEN_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch
from contenders import Contender
from kind_cases import KINDS, Kind, drawn_kinds
from timers import kernel_seconds

ROUNDS = 9


class Timed(NamedTuple):
    """`shares` has each contender's share of copy speed."""

    number: int
    name: str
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
    functions |= {it: torch.compile(kind.function, backend=it, dynamic=False) for it in options.backends}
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

    rounds = [[*map(once, calls.values())] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds))))


def _time_share(numbers: list[int], options: argparse.Namespace, compiled: Any, turn: Any) -> list[Timed]:
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 1000
    kinds, found = _kinds(options), []
    try:
        prepared = {number: _prepared(kinds[number - 1], options) for number in numbers}
        if options.device == "cuda":
            torch.cuda.synchronize()
    finally:
        compiled.wait()
    with turn:
        for number, (calls, (first, *_)) in prepared.items():
            times = _seconds(calls, options.device)
            shown = f"{'x'.join(map(str, first.shape))} {str(first.dtype).removeprefix('torch.')}"
            found.append(Timed(number, kinds[number - 1].name, shown, {it: times["copy"] / times[it] for it in times}))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0, help="of the drawn transposes and permutations")
    parser.add_argument("--count", type=int, default=15, help="how many to draw")
    parser.add_argument("--backends", type=lambda it: it.split(","), default=["opgen", "inductor"])
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("numbers", nargs="*", type=int)
    options = parser.parse_args()
    numbers, context = options.numbers or [*range(1, len(_kinds(options)) + 1)], multiprocessing.get_context("spawn")
    jobs, names = min(options.jobs, len(numbers)), [*options.backends, "eager"]
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        share = functools.partial(_time_share, options=options, compiled=manager.Barrier(jobs), turn=manager.Lock())
        rows = sorted(it for own in pool.map(share, [numbers[job::jobs] for job in range(jobs)]) for it in own)
    print(f"PyTorch {torch.__version__}. The figures are shares of copy speed.\n")
    print(f"| | kind | first input | {' | '.join(names)} |\n|--:|---|---|{'--:|' * len(names)}")
    for row in rows:
        print(f"| {' | '.join([*map(str, row[:3]), *(f'{row.shares[it]:.2f}' for it in names)])} |")
    for title, is_drawn in (("the kinds", False), ("the drawn orders", True)):
        if own := [it.shares for it in rows if (it.number > len(KINDS)) == is_drawn]:
            means = (f"{name} {statistics.geometric_mean(it[name] for it in own):.2f}" for name in names)
            print(f"\nGeometric means of {title}: {', '.join(means)}")


if __name__ == "__main__":
    main()
