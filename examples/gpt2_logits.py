"""Softmax over a language model's real logits, through the command line.

    pip install torch transformers
    python examples/gpt2_logits.py logits.npy [--device cuda]

Saves the logits of distilgpt2 for one sentence (rows of 50257), runs `opgen run softmax` on the file and compares
the result with NumPy's in f64. If the file exists it is used as it is, so a machine without the model needs only that.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL = "distilbert/distilgpt2"
SENTENCE = (
    "The old lighthouse keeper climbed the winding stairs every evening, lit the great lamp, "
    "and watched the fishing boats find their way home through the fog."
)


def model_logits() -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(MODEL)(**tokens).logits[0].numpy()


def opgen_softmax(logits_file: Path, device: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        probs_file = Path(folder) / "probs.npy"
        arguments = ["run", "softmax", str(logits_file), "--axis", "-1", "--device", device, "-o", str(probs_file)]
        subprocess.run([sys.executable, "-m", "opgen", *arguments], check=True)
        return np.load(probs_file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, nargs="?", default=Path("logits.npy"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not options.file.exists():
        logits = model_logits()
        with options.file.open("wb") as file:
            np.save(file, logits)

    logits = np.load(options.file).astype(np.float64)
    shifted = logits - logits.max(-1, keepdims=True)
    expected = np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True)
    error = abs(opgen_softmax(options.file, options.device) - expected)

    f32 = np.finfo(np.float32)
    worst = (error / ((10 - shifted) * f32.eps * expected + f32.tiny)).max()  # The limit of docs/numerics.md.
    print(f"{'matches' if worst <= 1 else 'DIFFERS FROM'} NumPy: the worst error is {worst:.2f} of its limit")
    return 0 if worst <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
