"""How far the default schedule of each case is from the best that the tuner would try. The rules come from such runs.

Nothing is verified or stored. Without a seed, the cases are a grid of the kinds of shape that are hard for a GPU.
"""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import report
from drawn import drawn

from opgen._jit.alternatives import candidates
from opgen._jit.compiler import Compiler
from opgen._tune.tuner import Forcing
from opgen_runtime._bundle.describe import schedule_text
from opgen_runtime._devices import get_device
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import Geometry, geometry_of
from opgen_runtime._verify.timing import seconds_per_call, time_case, timing_arguments

SHOWN = 3
COMPILER = Compiler()


def grid(elements: int) -> list[dict[str, Any]]:
    """Aligned and odd columns of every length, then tiny and long rows."""
    kinds = [("softmax", "f32"), ("softmax", "f16"), ("softmax_backward", "bf16"), ("argmax", "f16")]
    columns = [
        ((length, max(64, elements // length // 64 * 64) + odd), 0)
        for length, odd in itertools.product((3, 12, 50, 450, 4000, 35000), (0, 37))
    ]
    rows = [((max(1, elements // length), length), 1) for length in (2, 6, 20_000, 100_000, 1_000_000)]
    return [
        {"op": op, "dtype": dtype, "shape": "x".join(map(str, shape)), "axis": axis}
        for (op, dtype), (shape, axis) in itertools.product(kinds, columns + rows)
    ]


def _choices(entry: dict[str, Any], device: str) -> tuple[Geometry, list[Choice]]:
    problem = Case.from_entry(entry).planned()[0].problems[0]
    return (geometry := geometry_of(problem)), candidates(problem.formula, geometry, get_device(device).targets[0])


def _fill_caches(choice: Choice, device: str) -> None:
    """Loading a module fills the driver's cache too."""
    get_device(device).load(COMPILER.module(choice.kernel, choice.target), False)


def race(entry: dict[str, Any], device_name: str) -> None:
    case, device, (geometry, choices) = Case.from_entry(entry), get_device(device_name), _choices(entry, device_name)
    arguments, floor = timing_arguments(case, device), time_case(Operators(COMPILER), case, device_name).copy_seconds
    shares = {}
    for choice in choices:
        call = case.bound(Operators(Forcing(COMPILER, geometry, choice), device.name), arguments)
        shares[choice] = floor / seconds_per_call(call, device, 0.002)
    print(report.label(entry))
    for choice in (choices[0], *sorted(choices[1:], key=shares.__getitem__, reverse=True)[:SHOWN]):
        print(f"  {shares[choice]:.2f}  {schedule_text(choice.kernel)}, {choice.spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int, help="take the cases from that drawn set")
    parser.add_argument("--elements", type=int, default=10**8, help="of each case of the grid")
    parser.add_argument("--cases", type=int, nargs="+", help="only these, counted from 0")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile before the timing")
    options = parser.parse_args()
    entries = grid(options.elements) if options.seed is None else drawn(options.seed)
    entries = [entries[number] for number in options.cases or range(len(entries))]
    distinct = {it.kernel: it for entry in entries for it in _choices(entry, options.device)[1]}
    with ProcessPoolExecutor(options.jobs, mp_context=get_context("spawn")) as pool:
        list(pool.map(_fill_caches, distinct.values(), itertools.repeat(options.device)))
    print("The share of copy speed of the default, and then of the best others.")
    for entry in entries:
        race(entry, options.device)


if __name__ == "__main__":
    main()
