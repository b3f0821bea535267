"""Attention on both sides of each tile, with every kind of mask, head and view."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._arrays import View
from ..._ops import Case
from ..runner import Check, case_check

# The shapes of q and of k.
SIZES = [
    ("2x3x1x64", "2x3x1x64"),
    ("2x3x63x64", "2x3x65x64"),
    ("1x8x129x128", "1x2x127x128"),
    ("1x2x200x80", "1x2x333x80"),
    ("1x2x70x256", "1x1x97x256"),
    ("3x5x17x7", "3x5x33x7"),
    ("1x8x1x128", "1x2x4099x128"),
    ("1x2x1x64", "1x2x9001x64"),
    ("1x16x3x64", "1x1x5000x64"),
]
# Enough rows for the largest tiles of a GPU.
LARGE = [("8x16x260x64", "8x4x200x64"), ("8x16x260x128", "8x4x131x128")]
MASKS: list[dict[str, Any]] = [
    {"mask": "70x150"},
    {"mask": "2x1x1x150"},
    {"mask": "2x4x70x150", "is_causal": True},
    {"mask": {"shape": "1x4x70x150", "dtype": "f32"}, "scale": -0.3},
    {"mask": {"shape": "70x1", "dtype": "f32"}},
]
# A few rows to each set of keys.
DECODING: list[dict[str, Any]] = [
    {"shape": "2x9x1x64", "k": "2x3x301x64", "mask": "2x1x1x301"},
    {"shape": "2x2x3x40", "k": "2x1x45x40", "v": "2x1x45x7", "is_causal": True},
    {"shape": "1x7x1x32", "k": "1x1x77x32", "mask": {"shape": "1x7x1x77", "strides": "0x1x0x7", "dtype": "f32"}},
]
VIEWS: list[dict[str, Any]] = [
    {"shape": "2x4x37x64", "layout": "acbd"},
    {"shape": "2x4x37x64", "layout": "abdc"},
    {"shape": "2x4x37x64", "offset": 3},
    {"shape": "4x37x16", "strides": "-2000x-40x2"},
    {"shape": "37x16", "byte_strides": "83x5"},
    {"shape": "2x4x37x64", "k": "1x4x50x64", "v": "1x4x50x24"},
    {"shape": "2x3x2x4x9x16", "k": "2x1x2x2x11x16"},
    {"shape": "2x4x37x64", "out": "q"},
    {"shape": "2x4x37x64", "out": {"layout": "dcba"}},
    {"shape": "2x0x8", "k": "2x5x8"},
    {"shape": "2x5x8", "k": "2x0x8"},
    {"shape": "2x5x0", "v": "2x5x8"},
]


def _constant(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    """Equal terms, whose roundings all go one way."""
    return np.full(view.shape, 0.7, view.dtype)


def _check(entry: Mapping[str, Any], name: str = "", **options: Any) -> Check:
    return case_check(Case.from_entry({"op": "attention", **entry}), name, **options)


def checks(kind: str) -> Iterator[Check]:
    for dtype in ("f32", "bf16"):
        for number, (q, k) in enumerate(SIZES + LARGE * (kind in ("cuda", "rocm"))):
            is_causal = (number + (dtype == "f32")) % 2 == 0 and "x1x" not in q
            yield _check({"shape": q, "k": k, "dtype": dtype, "is_causal": is_causal})
        yield from (_check({"shape": "2x4x70x64", "k": "2x2x150x64", "dtype": dtype, **it}) for it in MASKS)
        yield _check({"shape": "2x8x1x128", "k": "2x1x4099x128", "dtype": dtype, "mask": "2x1x1x4099"})
    yield _check({"shape": "2x4x70x96", "dtype": "f16", "mask": {"dtype": "f16"}})
    yield _check({"shape": "2x4x70x48", "dtype": "f64", "is_causal": True})
    yield _check({"shape": "1x2x1x64", "k": "1x2x9001x64", "dtype": "f64"})
    yield from map(_check, DECODING + VIEWS)
    yield _check({"shape": "1x40x64", "k": "1x30000x64"}, "equal-terms", data=_constant)
