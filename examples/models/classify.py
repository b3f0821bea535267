"""Name what pictures show. `export.py classify` writes the model, which expects ImageNet's preprocessing.

python examples/models/classify.py classify.opgen cat.jpg boat.png [--device cuda]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import opgen_runtime

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels_of(path: Path) -> np.ndarray:
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    middle = np.asarray(ImageOps.fit(upright, (256, 256)), np.float32)[16:-16, 16:-16]
    return ((middle / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("bundle", type=Path)
parser.add_argument("pictures", nargs="+", type=Path)
parser.add_argument("--device")
options = parser.parse_args()

labels = options.bundle.with_suffix(".txt").read_text(encoding="utf-8").splitlines()
classify = opgen_runtime.load(options.bundle, options.device).programs["classify"]
for path, logits in zip(options.pictures, classify(np.stack([*map(pixels_of, options.pictures)]))["logits"]):
    chances = np.exp(logits - logits.max())
    print(
        f"{path}: " + "; ".join(f"{labels[it]} ({chances[it] / chances.sum():.0%})" for it in logits.argsort()[:-4:-1])
    )
