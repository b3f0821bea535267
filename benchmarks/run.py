"""Runs the benchmark set, and writes JSON, a table and a chart. See docs/performance.md."""

import argparse
import functools
import os
import shlex
import sys
from pathlib import Path
from typing import Any

# NumPy asks for huge pages for large arrays. This has torch do the same, so that allocating costs all alike.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("KMP_BLOCKTIME", "5")

import cases
import numpy as np
import report
import torch
from contenders import Contender, contenders, disagreement
from drawn import drawn
from onednn import OneDnn
from timers import kernel_seconds, wall_seconds
from workers import Failure, side_by_side

import opgen
import opgen_runtime
from opgen_runtime._devices import get_device
from opgen_runtime._devices.cpu import thread_count
from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.check import check_case
from opgen_runtime._verify.host_buffers import recycling
from opgen_runtime._verify.timing import floor_bytes

PEERS = {"cpu": ["torch", "torch.compile", "numpy"], "cuda": ["torch", "torch.compile"]}
COPY_BYTES = 1 << 29
# Peers round after each step, so they are only held to computing the same thing.
PEER_TOLERANCE = 0.05


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmark"), help="written with .json, .md and .svg")
    parser.add_argument("--set", choices=["benchmark", "drawn"], default="benchmark")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="of the drawn set; several are pooled")
    parser.add_argument("--cases", type=int, nargs="+", help="only these, counted from 0")
    parser.add_argument("--peers", nargs="*", help="by default, all that the device has")
    parser.add_argument("--fuse", action="store_true", help="time each case as written with opgen.fuse too")
    parser.add_argument("--onednn", metavar="LIBDNNL", help="the path of oneDNN's library, to time it too")
    parser.add_argument("--bundle", help="a bundle, to time it too")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile and check before the timing")
    return parser.parse_args()


def _engines(options: argparse.Namespace) -> dict[str, Any]:
    bundle = {"bundle": opgen_runtime.load(options.bundle, device=options.device)} if options.bundle else {}
    return {"opgen": opgen._operators, **bundle}


def _check(entry: dict[str, Any], options: argparse.Namespace) -> list[str]:
    """Verify opgen against its reference, and each peer against opgen. Leaves everyone's caches warm."""
    torch.cuda.empty_cache()  # Of the last case, since the other processes share the GPU.
    case, engines = Case.from_entry(entry), _engines(options)
    with recycling():
        outcomes = {name: check_case(engine, case, options.device) for name, engine in engines.items()}
    faults = [f"{name}: {it.status}: {it.message}" for name, it in outcomes.items() if it.status != "passed"]
    ours, *others = contenders(case, options.device, engines, options.peers, options.onednn and OneDnn(options.onednn))
    expected = ours.call()
    for peer in others[len(engines) - 1 :]:
        if (distance := disagreement(expected, peer.call())) > PEER_TOLERANCE:
            print(f"    {peer.name} is {distance:.2g} away from opgen on {case.flags()}")
            faults += [f"{peer.name}: differs from the built-in"] * (peer.name in report.OURS)
    return faults


def _copier(device_name: str) -> Contender:
    """The memory limit: torch's copy on the same hardware, and where torch has none, a copying kernel."""
    device = get_device(device_name)
    same_gpu = [f"cuda:{n}" for n in range(torch.cuda.device_count()) if torch.cuda.get_device_name(n) == device.model]
    if names := [device.name] if device.targets[0].kind in PEERS else same_gpu:
        source, target = (torch.randn(COPY_BYTES // 4, device=names[0]) for _ in range(2))
        return Contender("copy", lambda: target.copy_(source), torch.cuda.synchronize if device.is_gpu else int)
    ours, theirs = (opgen.asarray(np.ones(COPY_BYTES // 4, np.float32), device=device.name) for _ in range(2))
    return Contender("copy", lambda: opgen.reorder(ours, out=theirs), device.synchronize)


def main() -> int:
    options = _options()
    device, kind = get_device(options.device), get_device(options.device).targets[0].kind
    options.peers = [*(PEERS.get(kind, []) if options.peers is None else options.peers), *["fuse"] * options.fuse]
    torch.set_num_threads(thread_count())
    sets = {None: cases.BENCHMARK} if options.set == "benchmark" else {it: drawn(it) for it in options.seed}
    entries = [(seed, own[number]) for seed, own in sets.items() for number in options.cases or range(len(own))]
    faults = side_by_side([functools.partial(_check, entry, options) for _, entry in entries], options.jobs)

    engines, copier, onednn = _engines(options), _copier(options.device), options.onednn and OneDnn(options.onednn)

    def field(entry: dict[str, Any]) -> list[Contender]:
        """Made anew for each timing, since a GPU has no room for the inputs of all cases."""
        return [*contenders(Case.from_entry(entry), options.device, engines, options.peers, onednn), copier]

    rows, failed = [], []
    for (seed, entry), found in zip(entries, faults):
        if isinstance(found, Failure):
            failed.append(f"{report.label(entry)} FAILED, and is in no figure: {found.reason}")
            continue
        case = Case.from_entry(entry)
        wall = wall_seconds(field(entry), 0.01 if kind == "cuda" else 0.05, settle=not device.is_gpu)
        nbytes = floor_bytes(case, case.planned()[0])
        rows.append({"case": entry, "seed": seed, "bytes": nbytes, "faults": found, "wall": wall})
        print(
            report.label(entry),
            *(f"{name} {it * 1e6:.0f} us" for name, it in wall.items()),
            *found,
            sep=" | ",
            flush=True,
        )
    if not rows:
        sys.exit("\n".join(failed))
    # The profiler slows launches even after it has stopped, so it comes last.
    for row in rows if kind == "cuda" else ():
        row["kernel"] = kernel_seconds(field(row["case"]))

    about = {
        "device": device.model,
        "driver": device.driver,
        "target": str(device.targets[0]),
        "torch": torch.__version__,
    }
    about |= {"onednn": onednn.version} if onednn else {}
    words = [Path(word).name if Path(word).is_absolute() else word for word in sys.argv]
    run = {"command": shlex.join(["python", *words]), **about, "copy_bytes": 2 * COPY_BYTES}
    run |= {"rows": rows, "failed": failed}
    report.write(run, options.out)
    print(*report.summary(run), sep="\n")
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
