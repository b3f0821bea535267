"""Layer norm and its gradients on both sides of each schedule's limits, with every type and kind of view."""

from collections.abc import Iterator
from typing import Any

from ..._ops import Case
from ..runner import Check, case_check

LENGTHS = (1, 2, 7, 64, 255, 768, 1027, 4096, 8200, 16389)
ENTRIES: list[dict[str, Any]] = [
    *({"shape": [70, length]} for length in LENGTHS),
    *({"shape": shape} for shape in ("3x300007", "20011x12", "500", "0x9", "9x0")),
    *({"shape": shape, "dtype": dtype} for dtype in ("f16", "bf16", "f64") for shape in ("70x768", "5x70001")),
    *({"shape": "70x768", "dtype": dtype, "eps": eps} for dtype in ("f32", "bf16") for eps in (0.0, 2e-38, 3e38)),
    {"shape": "70x768", "dtype": "bf16", "weights": {"dtype": "f32"}},
    {"shape": "70x768", "weights": {"dtype": "f64"}},
    {"shape": "70x768", "weights": "none"},
    {"shape": "70x1027", "offset": 3},
    {"shape": "70x1027", "strides": "1030x-1"},
    {"shape": "7x30x100", "layout": "cab"},
    {"shape": "2x35x5x7", "layout": "nChw16c"},
]
FORWARD: list[dict[str, Any]] = [
    {"shape": "70x768", "weights": "none", "bias": "none"},
    *({"shape": shape, "out": "x"} for shape in ("70x1027", "3x300007")),
]
BACKWARD: list[dict[str, Any]] = [
    {"shape": shape, "out": [dx, "weights", {"shape": shape.split("x")[1]}]}
    for shape, dx in (("70x1027", "x"), ("70x1027", "dy"), ("3x300007", "dy"))
]


def checks(kind: str) -> Iterator[Check]:
    for op, own in (("layer_norm", FORWARD), ("layer_norm_backward", BACKWARD)):
        yield from (case_check(Case.from_entry({"op": op, **entry})) for entry in (*ENTRIES, *own))
