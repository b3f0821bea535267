"""Cross-entropy and its gradient: every option, type and kind of view."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..._ops import REDUCTIONS, Case
from ..runner import Check, case_check

CLASSES = (1, 2, 10, 64, 255, 1000, 4099, 16389, 50257)
UNREDUCED: list[dict[str, Any]] = [
    *({"shape": [70, classes]} for classes in CLASSES),
    *({"shape": shape} for shape in ("3x300007", "20011x12", "500", "0x9")),
    *({"shape": "70x1027", "dtype": dtype} for dtype in ("f16", "bf16", "f64")),
    *({"shape": "70x300", "labels": {"dtype": dtype}} for dtype in ("s8", "s32", "u8", "u64")),
    {"shape": "70x1027", "ignore_index": 0},
    {"shape": "70x1027", "offset": 3},
    {"shape": "70x1027", "strides": "1030x-1"},
    {"shape": "5x300x21", "layout": "acb"},
    {"shape": "2x35x5x7", "layout": "nChw16c"},
    {"shape": "3x300007", "weights": {}, "label_smoothing": 0.2},
    {"shape": "70x1027", "dtype": "bf16", "weights": {"dtype": "f32"}},
]
_WEIGHTS: list[dict[str, Any]] = [{}, {"weights": {}}]
OPTIONS: list[dict[str, Any]] = [
    *(
        {"shape": "70x1027", "reduction": reduction, "label_smoothing": smoothing, **weights}
        for reduction, smoothing, weights in itertools.product(REDUCTIONS, (0, 0.3), _WEIGHTS)
    ),
    *({"shape": shape} for shape in ("20011x12", "500", "0x9")),
]
OWN: dict[str, list[dict[str, Any]]] = {
    "cross_entropy": [{"shape": "70x1027", "dtype": "bf16", "out_dtype": "f32"}],
    "cross_entropy_backward": [
        *({"shape": shape, "out": "logits"} for shape in ("70x1027", "70x50257", "3x300007")),
        {"shape": "70x1027", "dtype": "bf16", "dy": 1.5},
    ],
}


def checks(kind: str) -> Iterator[Check]:
    unreduced = [entry | {"reduction": "none"} for entry in UNREDUCED]
    for op, own in OWN.items():
        entries = (Case.from_entry({"op": op, **entry}) for entry in (*unreduced, *OPTIONS, *own))
        yield from map(case_check, {case.flags(): case for case in entries}.values())
