"""Continue a text with a language model. `export.py generate` writes the model.

python examples/models/generate.py generate.opgen "The capital of France is" [--temperature 0] [--device cuda]
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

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
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
next_logits = opgen_runtime.load(options.bundle, options.device).programs["generate"]
random = np.random.default_rng(options.seed)

tokens, position, shown = [*tokenizer.encode(options.prompt).ids], 0, ""
for _ in range(options.tokens):
    # The program keeps the keys and values of earlier tokens, so it needs only the new ones.
    logits = next_logits(np.array(tokens[position:]), np.arange(position, position := len(tokens)))
    tokens.append(sample(logits, options.temperature, options.top_k, random))
    if not tokenizer.decode(tokens[-1:], skip_special_tokens=True):  # The end of the text.
        break
    text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # A token may be part of a character.
    print(text[len(shown) :], end="", flush=True)
    shown = text
print()
