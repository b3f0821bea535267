"""top_k on both sides of each schedule's limits, with every kind of view. Values and indices must be exact."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._arrays import View
from ..._ops import Case
from ..runner import Check, case_check

# For each shape, the values of k.
SIZES = {
    "700x1": (1,),
    "700x7": (1, 7),
    "1100x64": (2, 8, 9, 64),
    "45x33": (8, 33),
    "600x255": (8, 128, 255),
    "45x1024": (1, 257, 1023, 1024),
    "45x2049": (50, 1024),
    "45x4095": (3, 512),
    "45x4096": (1, 50, 128),
    "45x4099": (1, 127),
    "45x32767": (1024,),
    "45x32768": (1024,),
    "31x50257": (50, 1024),
    "31x128256": (50, 1000),
    "1x4194301": (1, 50),
}
VIEWS: list[dict[str, Any]] = [
    {"shape": "6x21x700", "axis": 1, "k": 3},
    {"shape": "3x500x13", "axis": 1, "k": 40},
    {"shape": "9000x37", "axis": 0, "k": 50},
    {"shape": "21x9000", "strides": "-18001x-2", "k": 50},
    {"shape": "21x9000", "strides": "1x0", "k": 50},
    {"shape": "21x9000", "offset": 3, "k": 50, "index_dtype": "s32"},
    {"shape": "21x300", "byte_strides": "1501x5", "k": 50},
    {"shape": "2x35x5x7", "layout": "nChw16c", "axis": 1, "k": 19},
    {"shape": "21x300", "k": 50, "out": [{"shape": "21x50", "strides": "-1x42"}, {"shape": "21x50", "dtype": "s32"}]},
    {"shape": "700x8", "k": 8, "out": ["x", {"dtype": "s64"}]},
    {"shape": "21x1000", "k": 1000, "out": ["x", {"dtype": "s64"}]},
    {"shape": "21x0", "k": 0},
    {"shape": "0x21", "k": 5},
]
TYPES = ("f16", "bf16", "f64", "f8_e4m3", "s8", "u32", "s64", "bool")
# Periodic rows put their best elements into few of the groups that set the floor, and so fill the buffer.
PERIODIC = {"13x30000": 1024, "13x500003": 1024, "1300x2500": 128}


def _teeth(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    """Each tooth falls, and starts a little higher than the one before."""
    rows, length = view.shape
    periods, at = 2 ** (5 + np.arange(rows)[:, None] % 13), np.arange(length)
    return (at / length - at % periods).astype(view.dtype)


def _check(entry: Mapping[str, Any], name: str = "", **options: Any) -> Check:
    return case_check(Case.from_entry({"op": "top_k", **entry}), name, **options)


def checks(kind: str) -> Iterator[Check]:
    for number, (shape, counts) in enumerate(SIZES.items()):
        yield from (_check({"shape": shape, "k": k, "largest": bool((number + k) % 3)}) for k in counts)
    yield from map(_check, VIEWS)
    for dtype in TYPES:
        yield _check({"shape": "1100x64", "k": 8, "dtype": dtype, "largest": False})
        yield _check({"shape": "45x20011", "k": 50, "dtype": dtype})
    for shape, k in PERIODIC.items():
        yield _check({"shape": shape, "k": k}, f"teeth-{shape}", data=_teeth)
