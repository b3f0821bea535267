"""Sample one token from each row of logits, with temperature, top-k and top-p.

    python examples/sample_tokens.py [--device cuda]

The caller gives one uniform number for each row, so the draw can be repeated. Nothing leaves the device.
The script samples from random logits and compares the tokens with those of a plain NumPy version in f64.
"""

import argparse
import sys
from typing import Any

import numpy as np

import opgen


@opgen.fuse
def sample(logits: Any, uniform: Any, temperature: float = 0.8, top_k: int = 50, top_p: float = 0.95) -> Any:
    """`logits` is rows x vocabulary and `uniform` rows x 1, from 0 to 1. Gives a token for each row."""
    best, tokens = opgen.top_k(logits, top_k)
    best = best.astype(np.float32)
    running = np.cumsum(np.exp((best - best[:, :1]) / temperature), -1)
    # The nucleus ends with the first token that brings its share of the total to top_p.
    total = running[:, -1:]
    mass = np.where(running >= top_p * total, running, total).min(-1, keepdims=True)
    rank = (running < uniform * mass).sum(-1, keepdims=True)
    return np.take_along_axis(tokens, rank, -1)[:, 0]


def sample_with_numpy(row: np.ndarray, uniform: float, temperature: float, top_k: int, top_p: float) -> int:
    tokens = np.argsort(-row, kind="stable")[:top_k]
    running = np.cumsum(np.exp((row[tokens].astype(np.float64) - row.max()) / temperature))
    mass = running[np.searchsorted(running, top_p * running[-1])]
    return int(tokens[np.searchsorted(running, uniform * mass)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.95)
    options = parser.parse_args()
    if not (options.temperature > 0 and 0 < options.top_p <= 1 and 1 <= options.top_k <= 1024):
        parser.error("the temperature must be above 0, top-p above 0 and at most 1, and top-k from 1 to 1024")
    settings = options.temperature, options.top_k, options.top_p

    random = np.random.default_rng(0)
    logits, uniform = 3 * random.standard_normal((8, 128256), np.float32), random.random((8, 1), np.float32)
    arrays = (opgen.asarray(it, device=options.device) for it in (logits, uniform))
    tokens = sample(*arrays, *settings).numpy().tolist()
    expected = [sample_with_numpy(row, number, *settings) for row, (number,) in zip(logits, uniform)]
    print(f"tokens {tokens} {'match' if tokens == expected else 'DIFFER FROM'} NumPy's")
    return int(tokens != expected)


if __name__ == "__main__":
    sys.exit(main())
