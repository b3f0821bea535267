"""Plays a bundle of `exported.py` in a process without torch. It times one call for each title on standard input."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

import opgen_runtime

NEW_TOKENS = 32


def median_seconds(call, budget: float = 0.5) -> float:
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def greedy_tokens(next_logits, ids: np.ndarray) -> list[int]:
    tokens, start = [], 0
    while len(tokens) < NEW_TOKENS:
        tokens.append(int(next_logits(ids, np.arange(start, start := start + len(ids))).argmax()))
        ids = np.array(tokens[-1:])
    return tokens


def main() -> None:
    path, device, calls = sys.argv[1], sys.argv[2], np.load(sys.argv[3], allow_pickle=True).item()
    ops = opgen_runtime.load(path, device)
    program = ops.programs["model"]
    for title in map(str.strip, sys.stdin):
        if title == "tokens":
            ops.reset()
            answer = greedy_tokens(program, calls["prompt"])
        elif title == "memory":
            answer = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        elif title.startswith("error "):
            inputs, expected = calls[title.removeprefix("error ")]
            answer = float(abs(program(*inputs).astype(np.float64) - expected).max() / abs(expected).max())
        else:
            # On a GPU the arrays stay there, as the peers' do, and the call is awaited.
            inputs = [it if device == "cpu" else ops.asarray(it, device=device) for it in calls[title][0]]
            answer = median_seconds(lambda: program(*inputs) if device == "cpu" else program(*inputs).wait())  # noqa: B023
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
