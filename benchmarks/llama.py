"""A Llama from `transformers` with opgen's RMSNorm and SwiGLU, beside the same model in eager torch.

python benchmarks/llama.py forward    on CUDA: 4 layers of width 2048, with random bf16 weights
python benchmarks/llama.py decode     on two CPU threads: SmolLM2-135M-Instruct, which it downloads
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import opgen
from opgen_runtime.functions import silu_mul

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three most important things to know about the ocean are"
TOKENS, THREADS = 32, 2


def _norm(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return opgen.rms_norm(x, layer.weight, layer.variance_epsilon)


def _mlp(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return layer.down_proj(opgen.transform(silu_mul, layer.gate_proj(x), layer.up_proj(x)))


@contextlib.contextmanager
def with_opgen() -> Iterator[None]:
    with mock.patch.object(LlamaRMSNorm, "forward", _norm), mock.patch.object(LlamaMLP, "forward", _mlp):
        yield


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Milliseconds, and the result."""
    start, result = time.perf_counter(), call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3, result


def forward() -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=4, vocab_size=128256, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"| {torch.cuda.get_device_name()}, ms | eager | with opgen | largest change of a logit |\n|---|--:|--:|--:|")
    for shape, rounds in (((8, 2048), 20), ((1, 16), 200)):
        tokens, times = torch.randint(config.vocab_size, shape, device="cuda"), []
        for _ in range(rounds + 3):
            eager, expected = timed(lambda: model(tokens).logits)  # noqa: B023
            with with_opgen():
                ours, logits = timed(lambda: model(tokens).logits)  # noqa: B023
            times.append((eager, ours))
        eager, ours = map(statistics.median, zip(*times[3:]))
        print(f"| {shape[0]}x{shape[1]} | {eager:.2f} | {ours:.2f} | {(logits - expected).abs().max():.3f} |")


def decode() -> None:
    """The two take turns at each token, so that a change in the machine's load meets both."""
    os.environ["OPGEN_NUM_THREADS"] = str(THREADS)
    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32).eval()
    prompt = AutoTokenizer.from_pretrained(SMALL_MODEL)(PROMPT, return_tensors="pt").input_ids

    def greedy(patch: Callable[[], Any]) -> Iterator[tuple[float, int]]:
        tokens, cache = prompt, None
        for _ in range(TOKENS + 1):
            with patch():
                milliseconds, output = timed(lambda: model(tokens, past_key_values=cache, use_cache=True))  # noqa: B023
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            yield milliseconds, tokens.item()

    steps = [step for _ in range(4) for step in [*zip(greedy(contextlib.nullcontext), greedy(with_opgen))][1:]]
    eager, ours = (statistics.median(step[side][0] for step in steps[TOKENS:]) for side in (0, 1))
    same = all(theirs[1] == mine[1] for theirs, mine in steps)
    print(f"ms a token: eager {eager:.1f}, with opgen {ours:.1f}; the tokens {'are the same' if same else 'DIFFER'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["forward", "decode"])
    task = {"forward": forward, "decode": decode}[parser.parse_args().task]
    torch.manual_seed(0)
    with torch.no_grad():
        task()


if __name__ == "__main__":
    main()
