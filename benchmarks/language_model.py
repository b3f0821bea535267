"""Pretrained SmolLM2-135M on the CPU, in eager and under torch.compile with opgen: greedy decoding, and a prefill.

It downloads the model. The contenders take turns, and each figure is the median of the rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from peers import backend_named

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The three most important ideas in the design of a compiler are"


def decode(model: Any, prompt: torch.Tensor, count: int = 32) -> tuple[list[int], float]:
    """The new tokens, and the mean seconds of a step after the first."""
    cache, tokens, last = transformers.DynamicCache(config=model.config), [], prompt
    for step in range(count):
        if step == 1:
            start = time.perf_counter()
        last = model(input_ids=last, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        tokens.append(int(last))
    return tokens, (time.perf_counter() - start) / (count - 1)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=getattr(torch, options.dtype)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    long = torch.randint(plain.config.vocab_size, (1, 512), generator=torch.Generator().manual_seed(0))
    models = {"eager": plain, "opgen": torch.compile(plain, backend=backend_named("opgen"))}

    def prefill(model: Any) -> Any:
        return model(input_ids=long, past_key_values=transformers.DynamicCache(config=plain.config), logits_to_keep=1)

    texts = {}
    for name, model in models.items():
        start = time.perf_counter()
        texts[name] = decode(model, prompt)[0]
        prefill(model)
        print(f"{name}: first calls {time.perf_counter() - start:.1f} s: {tokenizer.decode(texts[name])!r}", flush=True)
    print("The tokens are", "the same." if texts["eager"] == texts["opgen"] else "DIFFERENT.")
    times: dict[tuple[str, str], list[float]] = {}
    for round in range(options.rounds):
        # Its lengths have not been seen, so opgen plans the regions that depend on them at each step.
        other = long[:, : 64 + 32 * round]
        for name, model in models.items():
            times.setdefault(("a token", name), []).append(decode(model, prompt)[1])
            times.setdefault(("a token at new lengths", name), []).append(decode(model, other)[1])
            times.setdefault(("a prefill of 512", name), []).append(seconds(lambda: prefill(model)))  # noqa: B023
    for (what, name), seen in sorted(times.items()):
        print(f"{what:24}{name:7}{statistics.median(seen) * 1e3:8.1f} ms, at best {min(seen) * 1e3:.1f}")


if __name__ == "__main__":
    main()
