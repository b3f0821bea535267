"""Whole models on CUDA under torch.compile, with opgen's back end and with Inductor, each in its default mode.

Each pair of a model and a back end has a process of its own, with empty caches. "Other" is every kernel but those of
matrix products, convolutions and attention, as CUPTI reports them.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIGS = {
    "llama": LLAMA | {"num_hidden_layers": 4, "vocab_size": 128256},
    "gpt2": {"n_layer": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
# The model, whether it trains, the batch and the length.
ROWS = {
    "llama-training": ("llama", True, 4, 2048),
    "llama-inference": ("llama", False, 8, 2048),
    "llama-short": ("llama", False, 1, 16),
    "gpt2-training": ("gpt2", True, 16, 1024),
}
HEAVY = re.compile("gemm|gemv|nvjet|cutlass|cublas|splitK|xmma|fmha|flash|sdpa|cudnn|convolve", re.IGNORECASE)
ROUNDS = 11


def stepper(row: str, backend: str, device: str = "cuda") -> Any:
    import torch
    import transformers

    name, trains, batch, length = ROWS[row]
    config = transformers.AutoConfig.for_model(name, use_cache=False, **CONFIGS[name])
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train(trains)
        tokens = torch.randint(config.vocab_size, (batch, length))
    run = model if backend == "eager" else torch.compile(model, backend=backend, dynamic=False)

    def step() -> Any:
        if not trains:
            with torch.no_grad():
                return run(input_ids=tokens).logits[0, -1, :64].float().norm()
        model.zero_grad()
        loss = run(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    return step


def seconds(step: Any, calls: int) -> float:
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def kernels_of(step: Any, calls: int = 3) -> list[tuple[str, float]]:
    """The name and microseconds of each kernel of the last of a few calls."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step, calls)
    events = [it for it in profiler.profiler.kineto_results.events() if it.device_type().name == "CUDA"]
    events.sort(key=lambda it: it.start_ns())
    return [(it.name(), it.duration_ns() / 1e3) for it in events[-len(events) // calls :]]


def measure(row: str, backend: str, ready: Any, turn: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ.update(
            {
                it: f"{caches}/{it}"
                for it in ("OPGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
            }
        )
        import torch

        try:
            step = stepper(row, backend)
            first = seconds(step, 1)
            torch.cuda.empty_cache()
        finally:
            ready.wait()
        walls, calls = [], 50 if ROWS[row][3] < 100 else 4
        for _ in range(ROUNDS):  # The processes take turns.
            with turn:
                seconds(step, 1)
                walls.append(seconds(step, calls))
            time.sleep(0.01)
        with turn:
            torch.cuda.reset_peak_memory_stats()
            check, kernels = float(step()), kernels_of(step)
        # Inductor names a kernel after its neighbours too.
        others = [us for name, us in kernels if name.startswith("triton_") or not HEAVY.search(name)]
        return {
            "wall ms": statistics.median(walls) * 1e3,
            "other": len(others),
            "other ms": sum(others) / 1e3,
            "peak GB": torch.cuda.max_memory_allocated() / 1e9,
            "first s": first,
            "check": check,
            "kernels": kernels,
        }


def main() -> None:
    from concurrent.futures import ProcessPoolExecutor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--backends", nargs="+", default=["opgen", "inductor"], help="eager is one too")
    parser.add_argument("--together", action="store_true", help="compile side by side, which slows the first calls")
    parser.add_argument("--json", type=Path, help="a file for all figures, each kernel's time included")
    options = parser.parse_args()
    jobs = [(row, backend) for row in options.rows for backend in options.backends]
    context, results = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager:
        for group in [jobs] if options.together else [[it] for it in jobs]:
            ready, turn = manager.Barrier(len(group)), manager.Lock()
            with ProcessPoolExecutor(len(group), context) as pool:
                for job, future in [(it, pool.submit(measure, *it, ready, turn)) for it in group]:
                    if error := future.exception():
                        print(*job, "failed:", error.__cause__ or error)
                        continue
                    results[" ".join(job)] = found = future.result()
                    print(
                        f"{job[0]:16}{job[1]:9}",
                        *(f"{key} {it:.4g}" for key, it in found.items() if key != "kernels"),
                        sep="  ",
                        flush=True,
                    )
                    if options.json:
                        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
