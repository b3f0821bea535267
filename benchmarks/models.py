"""Whole models under torch.compile, in training and inference, with opgen's back end and with Inductor.

Each pair of a model and a back end has a process of its own, with empty caches. The processes of a wave compile side by
side, each on its own share of the cores, and then take turns at timing while nothing else runs. "Other" is every kernel
but those of matrix products, convolutions and attention. Of the models set aside, only the totals are kept.

With --json, a run leaves out the rows that the file has times for, so several short runs add up to a whole one.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import queue
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from model_cases import CASES, SEED, set_aside
from model_measures import Contender

CACHES = ("OPGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
FIGURES = ("wall ms", "other ms", "peak GB", "first s")
ROUND_SECONDS = 0.03
# Eager in f32 needs several times a compiled model's memory.
REFERENCES_AT_ONCE = 2
SHOWN = 25

_contender: Contender


def _pin(cores: list[int]) -> None:
    """Every thread, since those that were started meanwhile keep the share that they inherited."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def _first_call(caches: str, cores: list[int], limit: int, *arguments: Any) -> float:
    global _contender
    os.environ.update({it: f"{caches}/{it}" for it in CACHES}, TORCHINDUCTOR_COMPILE_THREADS=str(len(cores)))
    every = [*os.sched_getaffinity(0)]
    _pin(cores)
    signal.alarm(limit)  # It ends the process.
    _contender = Contender(*arguments)
    seconds = _ask("seconds", 1, releases=True)
    signal.alarm(0)
    _pin(every)
    return seconds


def _ask(method: str, *arguments: Any, releases: bool = False) -> Any:
    answer = getattr(_contender, method)(*arguments)
    if releases:
        _contender.release()
    return answer


class Entrant:
    """One back end on one row, seen from outside its process. After a failure it only has that to report."""

    def __init__(self, row: str, backend: str) -> None:
        self.row, self.backend, self.found = row, backend, {}
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))

    def call(self, function: Any, *arguments: Any, under: str = "failed", **named: Any) -> Any:
        if "failed" not in self.found:
            try:
                return self.process.submit(function, *arguments, **named).result()
            except Exception as error:
                self.found[under] = f"{type(error).__name__}: {error}"[:2000]
        return None

    def prepare(self, options: Any, caches: str, shares: queue.Queue, references: threading.Semaphore) -> None:
        (name, mode), cores = self.row.split(), shares.get()
        arguments = (name, mode == "training", self.backend, options.device, options.batch)
        self.found["first s"] = self.call(_first_call, tempfile.mkdtemp(dir=caches), cores, options.limit, *arguments)
        shares.put(cores)
        with references:
            self.found["error"] = self.call(_ask, "error", releases=True, under="unchecked")

    def profile(self, walls: list[float], in_detail: bool) -> None:
        peak, others = self.call(_ask, "peak_bytes"), self.call(_ask, "other_seconds")
        if "failed" in self.found:
            return
        self.found |= {"wall ms": statistics.median(walls) * 1e3, "other ms": sum(others.values()) * 1e3}
        self.found["peak GB"] = peak and peak / 1e9
        if in_detail:
            self.found["kernels"] = others
        if in_detail and self.backend == "opgen":
            self.found["left"] = self.call(_ask, "left_to_torch")
            self.found["regions"] = self.call(_ask, "regions", under="no regions")


def time_row(entrants: list[Entrant], rounds: int, in_detail: bool) -> None:
    """Wall times come first, since a profiler slows a process's later launches too."""
    for it in entrants:
        it.call(_ask, "seconds", 1)
    calls = max(1, round(ROUND_SECONDS / min(it.call(_ask, "seconds", 1) or 1 for it in entrants)))
    walls = [[it.call(_ask, "seconds", calls) for it in entrants] for _ in range(rounds)]
    for it, own in zip(entrants, zip(*walls)):
        it.profile([*own], in_detail)
        it.call(_ask, "release")


def run_wave(rows: list[str], options: Any, results: dict[str, Any]) -> None:
    cores, shares = sorted(os.sched_getaffinity(0)), queue.Queue()
    # A CPU's pool of threads keeps the size that it has at the first call.
    jobs = min(options.jobs, len(cores)) if options.device == "cuda" else 1
    for job in range(jobs):
        shares.put(cores[job::jobs][: len(cores) // jobs])
    # Inductor takes longest, and so starts first.
    backends = sorted(options.backends, key=lambda it: it != "inductor")
    entrants = [Entrant(row, backend) for backend in backends for row in rows]
    references, hidden = threading.Semaphore(REFERENCES_AT_ONCE), set_aside(options.seed) | set_aside()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, contextlib.ExitStack() as stack:
        for it in entrants:
            stack.enter_context(it.process)
        with ThreadPoolExecutor(len(entrants)) as pool:
            list(pool.map(lambda it: it.prepare(options, caches, shares, references), entrants))
        for row in rows:
            own = [it for it in entrants if it.row == row]
            time_row(own, options.rounds, row.split()[0] not in hidden)
            results[row] = {it.backend: it.found for it in own}
            print(line(row, results[row], options.backends), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results))


def verdict(found: dict[str, Any]) -> str:
    if "failed" in found or "unchecked" in found:
        return f"FAILED ({found['failed'][:200]})" if "failed" in found else f"UNCHECKED ({found['unchecked'][:200]})"
    share, name = found["error"]
    return "matches" if share <= 1 else f"DIFFERS ({name}, by {share:.2g} of its limit)"


def line(row: str, found: dict[str, Any], backends: list[str]) -> str:
    def cell(figure: str) -> str:
        return " / ".join("-" if (it := found[name].get(figure)) is None else f"{it:.3g}" for name in backends)

    cells = "".join(f"{figure} {cell(figure):18}" for figure in FIGURES)
    return f"{row:24}{cells}{' / '.join(verdict(found[it]) for it in backends)}"


def summarise(title: str, rows: dict[str, Any]) -> None:
    matching = sum(verdict(it["opgen"]) == "matches" for it in rows.values())
    print(f"\n{title}: opgen matches eager in {matching} of {len(rows)} rows. As a share of Inductor's:")
    for figure in FIGURES:
        pairs = {row: [it.get(name, {}).get(figure) for name in ("opgen", "inductor")] for row, it in rows.items()}
        if ratios := {row: ours / theirs for row, (ours, theirs) in pairs.items() if ours and theirs}:
            mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
            print(f"  {figure:9} {mean:.3f} over {len(ratios)} rows, at worst {ratios[worst]:.2f} ({worst})")


def show_losses(rows: dict[str, Any]) -> None:
    kinds, titles, left = collections.defaultdict(list), collections.defaultdict(list), collections.Counter()
    for row, found in rows.items():
        if reason := found["opgen"].get("no regions"):
            print(f"{row} has no times of regions: {reason}")
        for it in found["opgen"].get("regions") or ():
            kinds[it["kind"]].append(it)
            titles[f"{row}: {it['title']}"].append(it)
        for name, reason, count in found["opgen"].get("left") or ():
            left[f"{name} ({reason})"] += count
    for heading, groups in (("kind", kinds), ("region", titles)):
        print(f"\n      ms    floor     lost  runs  {heading}")
        sums = {
            name: [sum(it[key] for it in own) * 1e3 for key in ("seconds", "floor")] for name, own in groups.items()
        }
        for name, (taken, floor) in sorted(sums.items(), key=lambda it: it[1][1] - it[1][0])[:SHOWN]:
            print(f"{taken:8.3f} {floor:8.3f} {taken - floor:8.3f} {len(groups[name]):5}  {name}")
    print("\nLeft to torch:", *(f"{count:5}  {name}" for name, count in left.most_common()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["open", "aside", *CASES]
    parser.add_argument("--models", nargs="+", choices=names, default=names[:2], help="by name, or either group")
    parser.add_argument("--modes", nargs="+", choices=["training", "inference"], default=["training", "inference"])
    parser.add_argument("--backends", nargs="+", default=["opgen", "inductor"], help="eager is one too")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--seed", type=int, default=SEED, help="which sets a third of the models aside")
    parser.add_argument("--jobs", type=int, default=16, help="processes that compile at once")
    parser.add_argument("--wave", type=int, default=12, help="rows that are in memory at once")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--limit", type=int, default=400, help="seconds after which a first call counts as failed")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which no further wave starts")
    parser.add_argument("--json", type=Path, help="a file for all figures, which is written after each row")
    options, start = parser.parse_args(), time.monotonic()
    aside = set_aside(options.seed)
    groups = {"open": [it for it in CASES if it not in aside], "aside": [it for it in CASES if it in aside]}
    models = dict.fromkeys(name for it in options.models for name in groups.get(it, [it]))
    rows = [f"{name} {mode}" for mode in options.modes for name in models]
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    done = [row for row in rows if all("wall ms" in results.get(row, {}).get(it, ()) for it in options.backends)]
    print("Each cell has", " / ".join(options.backends))
    for row in done:
        print(line(row, results[row], options.backends))
    waiting = [row for row in rows if row not in done]
    multiprocessing.set_forkserver_preload(["torch"])
    while waiting and time.monotonic() - start < options.seconds:
        run_wave(waiting[: options.wave], options, results)
        del waiting[: options.wave]
    if "opgen" in options.backends:
        measured = {row: results[row] for row in rows if row not in waiting}
        for title, is_aside in (("Open", False), ("Set aside", True)):
            if group := {row: it for row, it in measured.items() if (row.split()[0] in aside) == is_aside}:
                summarise(title, group)
        show_losses(measured)
    if waiting:
        print(f"\n{len(waiting)} rows were not reached.")


if __name__ == "__main__":
    main()
