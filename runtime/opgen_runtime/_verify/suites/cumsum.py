"""cumsum on both sides of each schedule's limits, with every kind of view. Every prefix is judged."""

from collections.abc import Iterator
from typing import Any

from ..._ops import Case
from ..runner import Check, case_check

LENGTHS = (1, 2, 7, 12, 13, 32, 64, 255, 257, 511, 512, 1027, 4095, 4096, 4100, 16384, 16389)
ENTRIES: list[dict[str, Any]] = [
    *({"shape": [150, length]} for length in LENGTHS),
    *({"shape": shape} for shape in ("3x50257", "3x262148", "1x16777219", "520x32000", "0x9", "9x0")),
    *({"shape": shape, "axis": 1} for shape in ("9x2x300", "3x21x1024", "3x700x36", "2x5000x33", "1x300001x4")),
    {"shape": "3x5003", "offset": 3, "out": "x"},
    {"shape": "3x300007", "out": "x"},
    {"shape": "5003x12", "axis": 0, "out": "x"},
    {"shape": "21x5000", "strides": "5000x-1"},
    {"shape": "21x5000", "strides": "5000x-1", "out": {"strides": "5000x-1"}},
    {"shape": "21x5000", "strides": "1x0"},
    {"shape": "21x5000", "offset": 1, "out": {"strides": "5003x1"}},
    {"shape": "21x300", "byte_strides": "1501x5"},
    {"shape": "2x32x5x7", "layout": "nChw16c", "axis": 1},
    {"shape": "2x35x5x7", "layout": "nChw16c", "axis": 1},
    {"shape": "31x70", "axis": "all"},
    {"shape": "31x70", "axis": "all", "layout": "ba"},
    *(
        {"shape": shape, "axis": 1, "dtype": dtype}
        for dtype in ("f16", "bf16", "f64", "s8", "u32", "s64", "bool")
        for shape in ("3x300007", "3x700x40")
    ),
    *(
        {"shape": "21x5000", "dtype": dtype, "out_dtype": out}
        for dtype, out in (("bf16", "f32"), ("f32", "f64"), ("s32", "s32"), ("u8", "u8"), ("s16", "f32"))
    ),
]


def checks(kind: str) -> Iterator[Check]:
    return (case_check(Case.from_entry({"op": "cumsum", **entry})) for entry in ENTRIES)
