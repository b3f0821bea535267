"""Continue a text with a language model. `export.py generate` writes the model.

python examples/models/generate.py generate.opgen "The capital of France is" [--temperature 0] [--device cuda]
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import opgen_runtime


def sample(logits: np.ndarray, temperature: float, top_k: int, random: np.random.Generator) -> int:
    if temperature <= 0:
        return int(logits.argmax())
    best = np.argpartition(logits, -min(top_k, logits.size))[-top_k:]
    weights = np.exp((logits[best].astype(np.float64) - logits.max()) / temperature)
    return int(random.choice(best, p=weights / weights.sum()))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("bundle", type=Path)
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
parser.add_argument("--top-k", type=int, default=40)
parser.add_argument("--seed", type=int)
parser.add_argument("--device")
options = parser.parse_args()

tokenizer = Tokenizer.from_file(str(options.bundle.with_suffix(".json")))
next_logits = opgen_runtime.load(options.bundle, options.device).programs["generate"]
random, text, end = np.random.default_rng(options.seed), DecodeStream(False), tokenizer.token_to_id("<|endoftext|>")

print(options.prompt, end="")
ids, position = tokenizer.encode(options.prompt).ids, 0
for _ in range(options.tokens):
    # The program keeps the keys and values of earlier tokens, so it needs only the new ones.
    logits = next_logits(np.array(ids), np.arange(position, position + len(ids)))
    position, ids = position + len(ids), [sample(logits, options.temperature, options.top_k, random)]
    if ids == [end]:
        break
    print(text.step(tokenizer, ids[0]) or "", end="", flush=True)
print()
