"""Rank sentences by how near their meaning is to the first one's. `export.py embed` writes the model.

python examples/models/embed.py embed.opgen "A cat sleeps." "Shares fell." "The kitten is dozing." [--device vulkan]
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import opgen_runtime

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("bundle", type=Path)
parser.add_argument("sentences", nargs="+")
parser.add_argument("--device")
options = parser.parse_args()

tokenizer = Tokenizer.from_file(str(options.bundle.with_suffix(".json")))
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
encoded = [it.ids[: sum(it.attention_mask)] for it in tokenizer.encode_batch(options.sentences)]
lengths = np.array([*map(len, encoded)])
mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
ids = np.zeros_like(mask)
ids[mask == 1] = np.concatenate(encoded)

vectors = opgen_runtime.load(options.bundle, options.device).programs["embed"](ids, mask)
for similarity, sentence in sorted(zip(vectors @ vectors[0], options.sentences), reverse=True):
    print(f"{similarity:6.3f}  {sentence}")
