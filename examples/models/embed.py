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
tokenizer.enable_padding()
tokenizer.enable_truncation(512)
encoded = tokenizer.encode_batch(options.sentences)
ids, mask = np.array([it.ids for it in encoded]), np.array([it.attention_mask for it in encoded])

vectors = opgen_runtime.load(options.bundle, options.device).programs["embed"](ids, mask)
for similarity, sentence in sorted(zip(vectors @ vectors[0], options.sentences), reverse=True):
    print(f"{similarity:6.3f}  {sentence}")
