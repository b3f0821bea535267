"""The 520 cases of MIOpen's soft margin loss test, under its metric and under our own limits."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ..._arrays import View
from ..._graph import Expected
from ..._ops import Case, parse_shape
from ..compare import rounded
from ..runner import Check, all_of, case_check

# Extents, and strides unless they are row-major.
LAYOUTS = """
    256x4x8732  32x80x870:69600x1x80  32x80x870  4x182403x91  1534680  16x1x512x512
    2x3x160x160:6528000x2176000x13600x85  2x3x80x80:1632000x544000x6800x85  32756x80:85x1
    64x3x80x80:1632000x544000x6800x85  64x3x40x40:408000x136000x3400x85  22311x80:85x1
    64x3x20x20:102000x34000x1700x85  8x4  56x4  131x4  10000  200x50  20x50x10  4x25x4x25  12x3x4x5x6
    10000:3  200x50:1x200  200x50:505x1  20x50x10:1x20x1000  20x50x10:7575x15x1  4x25x4x25:1x16x4x400
    4x25x4x25:5859x217x31x1  12x3x4x5x6:360x120x6x24x1  12x3x4x5x6:5760x960x120x12x1
""".split()  # noqa: SIM905
# From these sizes on the true result leaves the range of f16, and MIOpen leaves the case out.
F16_LIMITS = {("forward", "sum"): 80_000, ("backward", "mean"): 320_000}
# Up to this size a case runs again on hard data, with a target whose strides are not the input's.
SMALL = 10_000


def _data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    """MIOpen's, except that its `dy` is all ones, which a kernel that ignores it would pass."""
    if name == "x":
        return random.uniform(-1, 1, view.shape).astype(view.dtype)
    signs = random.choice([-1.0, 1.0], view.shape)
    return (signs if name == "target" else signs * random.uniform(0.5, 2, view.shape)).astype(view.dtype)


def _judge(number: int, got: np.ndarray, expected: Expected) -> str | None:
    """MIOpen's root mean square over the largest magnitude, without the gaps that dilute it there."""
    seen, wanted = got.astype(np.float64), rounded(expected.value, got.dtype).astype(np.float64)
    scale = max(abs(seen).max(), abs(wanted).max(), np.finfo(np.float64).tiny)
    error, limit = np.sqrt(np.mean((seen - wanted) ** 2)) / scale, 10 * float(ml_dtypes.finfo(got.dtype).eps)
    return None if error < limit else f"MIOpen's error is {error:.3g}, and its limit {limit:.3g}"


def checks(kind: str) -> Iterator[Check]:
    for (number, layout), dtype, direction, reduction in itertools.product(
        enumerate(LAYOUTS), ("f32", "f16", "bf16"), ("forward", "backward"), ("none", "mean", "sum")
    ):
        shape, _, strides = layout.partition(":")
        size = math.prod(parse_shape(shape))
        if dtype == "f16" and size >= F16_LIMITS.get((direction, reduction), math.inf):
            continue
        tensor = {"shape": shape, "dtype": dtype} | ({"strides": strides} if strides else {})
        entry = {
            "op": "soft_margin_loss" if direction == "forward" else "soft_margin_loss_backward",
            **tensor,
            "reduction": reduction,
            "out": {"shape": "1"} if direction == "forward" and reduction != "none" else tensor,
        }
        parts = [case_check(Case.from_entry(entry), data=_data, judge=_judge, periodic=True)]
        if size <= SMALL:
            parts.append(case_check(Case.from_entry(entry | {"target": {"shape": shape}})))
        yield all_of(f"{direction}-{dtype}-{reduction}-{number:02}", parts)
