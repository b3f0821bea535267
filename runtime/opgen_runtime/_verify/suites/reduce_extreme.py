"""The 84 cases of MIOpen's test of min, max, argmin and argmax. Values and indices must be exact."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._arrays import View
from ..._ops import Case
from ..runner import Check, all_of, case_check

_WITH_VALUES = dict.fromkeys(["2x242991", "4x2004", "34x3234", "57x3234"], 0)
_INDICES_ONLY = {
    **dict.fromkeys(["16x21x513x513", "24x21x513x513", "64x21x230x333", "64x21x215x288"], 1),
    **dict.fromkeys(["1x21x333x500", "1x21x375x500", "15x21x256x256", "22x21x256x256"], 1),
    **dict.fromkeys(["21x412x500", "21x333x500"], 0),
}
# For each operator, its shapes and their axes.
SHAPES = {"min": _WITH_VALUES, "max": _WITH_VALUES, "argmin": _INDICES_ONLY, "argmax": _INDICES_ONLY}
# Up to this size a case runs again on data with NaNs, infinities and subnormals, which MIOpen's lacks.
SMALL = 5_000_000


def _data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    return (0.01 * random.integers(-99, 100, view.shape)).astype(view.dtype)


def checks(kind: str) -> Iterator[Check]:
    for dtype in ("f32", "f16", "bf16"):
        for op, shapes in SHAPES.items():
            for shape, axis in shapes.items():
                case = Case.from_entry({"op": op, "shape": shape, "dtype": dtype, "axis": axis, "index_dtype": "s32"})
                parts = [case_check(case, data=_data, periodic=True)] + [case_check(case)] * (case.first.size <= SMALL)
                yield all_of(f"{op}-{dtype}-{shape}", parts)
