"""Convolutions of real models and odd ones, in either layout."""

from collections.abc import Iterator
from typing import Any

from ..._ops import Case
from ..runner import Check, case_check

LAYERS: list[dict[str, Any]] = [
    {"shape": "2x3x45x45", "w": "64x3x7x7", "stride": 2, "padding": 3},
    {"shape": "2x64x14x14", "w": "72x64x3x3", "padding": 1, "bias": "72"},
    {"shape": "3x128x7x9", "w": "40x128x1x1", "stride": 2},
    {"shape": "2x3x42x28", "w": "48x3x14x14", "stride": 14, "bias": "48"},
    {"shape": "2x32x9x9", "w": "64x8x3x3", "groups": 4, "dilation": 2, "padding": "2x1"},
    {"shape": "2x24x17x19", "w": "24x1x5x5", "groups": 24, "padding": 2, "bias": "24"},
    {"shape": "2x32x13x24", "w": "32x1x3x3", "groups": 32, "padding": 1, "bias": "32"},
    {"shape": "2x16x18x37", "w": "16x1x3x3", "groups": 16, "padding": 1, "stride": 2},
    {"shape": "2x80x101", "w": "96x80x3", "stride": 2, "padding": 1, "bias": "96"},
]
ODD: list[dict[str, Any]] = [
    {"shape": "5x11x13", "w": "7x5x2x4", "padding": "same"},
    {"shape": "2x5x30", "w": "15x1x4", "groups": 5, "padding": "valid", "dtype": "f64"},
    {"shape": "1x4x1x1", "w": "6x4x3x3", "padding": 3, "dtype": "f16"},
    {"shape": "2x4x9x9", "w": "5x4x9x9"},
    {"shape": "3x5x1x2", "w": "10x1x3x2", "groups": 5, "dilation": "2x3", "padding": "5x1", "stride": "3x1"},
    {"shape": "2x6x9x40", "w": "6x1x2x4", "groups": 6, "padding": "same", "dtype": "f16", "out": "x"},
    {"shape": "2x3x5x250", "w": "3x1x3x3", "groups": 3, "padding": "1x0", "dtype": "bf16"},
    {"shape": "2x6x70", "w": "6x1x9", "groups": 6, "padding": 4, "dtype": "f64"},
    {"shape": "2x70x9x12", "w": "70x1x7x6", "groups": 70, "padding": 3, "stride": "1x2", "layout": "acdb"},
    {"shape": "2x4x9x9", "strides": "-900x200x-20x2", "padding": 1},
    {"shape": "2x16x9x9", "layout": "nChw8c"},
    {"shape": "2x4x9x9", "padding": 1, "out": "x"},
    {"shape": "0x4x9x9"},
    {"shape": "2x0x9x9", "w": "3x0x3x3", "bias": "3"},
]


def checks(kind: str) -> Iterator[Check]:
    entries = list(ODD)
    for dtype in ("f32", "bf16"):
        for layer in LAYERS:
            last = "acdb" if layer["shape"].count("x") == 3 else "acb"
            entries.append({**layer, "dtype": dtype})
            entries.append({**layer, "dtype": dtype, "layout": last, "w": {"shape": layer["w"], "layout": last}})
    return (case_check(Case.from_entry({"op": "conv", **it})) for it in entries)
