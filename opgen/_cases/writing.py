"""Cases as JSON and plain arrays, which `opgen_runtime._archive.cases` reads."""

from typing import Any

import numpy as np

from opgen_runtime._archive import StoredCase, StoredCases
from opgen_runtime._arrays import dtype_name

_ALIGNMENT = 8


def write_cases(cases: StoredCases) -> tuple[dict[str, Any], bytes]:
    """An array is named by its first byte and its count of elements. Equal ones are stored once."""
    data, starts = bytearray(), dict[bytes, int]()

    def written(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if (own := _without_stray_bytes(value)) not in starts:
            starts[own] = len(data)
            data.extend(own + bytes(-len(own) % _ALIGNMENT))
        return [starts[own], value.size]

    def table(it: Any) -> dict[str, Any]:
        return {name: written(value) for name, value in it._asdict().items()}

    def case(it: StoredCase) -> dict[str, Any]:
        return {
            "extents": it.extents,
            "inputs": [*map(table, it.inputs)],
            "outputs": [{"shape": shape, "dtype": dtype_name(dtype)} for shape, dtype in it.outputs],
            "samples": [*map(table, it.samples)],
            "telling": it.is_telling,
            "continues": it.continues,
            "fingerprints": written(it.fingerprints),
        }

    return {"cases": [*map(case, cases.cases)], "obstacle": cases.obstacle}, bytes(data)


def _without_stray_bytes(array: np.ndarray) -> bytes:
    """The gaps of a record hold whatever the memory did."""
    clean = np.zeros(array.shape, array.dtype)
    for name in array.dtype.names or [...]:
        clean[name] = array[name]
    return clean.tobytes()
