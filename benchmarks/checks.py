"""What checking indices and labels costs: each call beside the same one planned without checks.

On the CPU it gives one thread's processor time; on CUDA the kernels' time, which needs torch.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable, Iterator
from unittest import mock

os.environ.setdefault("OPGEN_NUM_THREADS", "1")

import numpy as np

import opgen
from opgen_runtime._ops import Operators
from opgen_runtime._revisions import CHANGES, NEWEST

ROUNDS = 60


def embedding(table, at, checks):
    return table[at]


def embedding_and_norm(table, at, checks):
    x = table[at]
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def cases(scale: int) -> Iterator[tuple[str, Callable, tuple[int, ...], int]]:
    """A name, a call, the shape of its floats, and the number of its indices.

    A trace is remembered by its arguments, so `checks` is one of them.
    """
    for shape, count in (((5000, 768), 512 * scale), ((5000,), 2**18 * scale), ((64, 16), 64)):
        yield "embedding", lambda ops, *it: ops.fuse(embedding)(*it), shape, count
    yield "embedding and norm", lambda ops, *it: ops.fuse(embedding_and_norm)(*it), (5000, 768), 512 * scale
    for shape in ((64 * scale, 32000), (20000 * scale, 12)):
        yield "cross-entropy", lambda ops, x, at, _: ops.cross_entropy(x, at), shape, shape[0]
        yield "its gradient", lambda ops, x, at, _: ops.cross_entropy_backward(x, at, 1.0), shape, shape[0]


def cpu_seconds(calls: list[Callable]) -> list[float]:
    def once(call: Callable) -> float:
        start = time.thread_time()
        for _ in range(5):
            call()
        return (time.thread_time() - start) / 5

    return list(np.min([[*map(once, calls)] for _ in range(ROUNDS)], axis=0))


def cuda_seconds(calls: list[Callable]) -> list[float]:
    import torch
    from contenders import Contender
    from timers import kernel_seconds

    return [*kernel_seconds([Contender(str(n), it, torch.cuda.synchronize) for n, it in enumerate(calls)]).values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    on_gpu, random = parser.parse_args().device == "cuda", np.random.default_rng(0)
    print("| call | floats | indices | unchecked, us | checked, us | ratio |\n|---|---|--:|--:|--:|--:|")
    for name, call, shape, count in cases(64 if on_gpu else 1):
        extent = shape[0] if name.startswith("embedding") else shape[1]
        arrays, calls = [random.random(shape, np.float32), random.integers(0, extent, count)], []
        if on_gpu:
            import torch

            arrays = [torch.from_numpy(it).cuda() for it in arrays]
        for checks in (False, True):
            calls.append(functools.partial(call, Operators(opgen._operators._source), *arrays, checks))
            with mock.patch.dict(CHANGES, {} if checks else {"kernels check their data": NEWEST + 1}):
                calls[-1]()
        without, with_checks = (cuda_seconds if on_gpu else cpu_seconds)(calls)
        figures = f"{without * 1e6:.1f} | {with_checks * 1e6:.1f} | {with_checks / without:.3f}"
        print(f"| {name} | {'x'.join(map(str, shape))} | {count:,} | {figures} |")


if __name__ == "__main__":
    main()
