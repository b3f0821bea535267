"""Plays a bundle of `exported.py` in a process without torch. It times one call for each title on standard input."""

import functools
import json
import re
import sys
import time
from pathlib import Path

import numpy as np

import opgen_runtime

NEW_TOKENS = 32
QUEUED_CALLS = 20


def median_seconds(call, budget: float) -> float:
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def budget_on(device: str) -> float:
    return 0.5 if device == "cpu" else 0.1


def greedy_tokens(next_logits, ids: np.ndarray) -> list[int]:
    tokens, start = [], 0
    while len(tokens) < NEW_TOKENS:
        tokens.append(int(next_logits(ids, np.arange(start, start := start + len(ids))).argmax()))
        ids = np.array(tokens[-1:])
    return tokens


def seconds_on_gpu(ops, arrays, device: str, count: int) -> float:
    """The arrays stay there, as the peers' do. The last of `count` calls is awaited."""
    program, inputs = ops.programs["model"], [ops.asarray(it, device=device) for it in arrays]

    def calls() -> None:
        for _ in range(count):
            result = program(*inputs)
        result.wait()

    return median_seconds(calls, budget_on(device)) / count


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
        elif device == "cpu":
            answer = median_seconds(functools.partial(program, *calls[title][0]), budget_on(device))
        else:
            count = QUEUED_CALLS if title.startswith("queued ") else 1
            answer = seconds_on_gpu(ops, calls[title.removeprefix("queued ")][0], device, count)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
