"""A program's stored cases: made-up inputs, and the ranges in which the source puts the results. Only data."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape, View, dense, parse_dtype, strided_array
from .._program import Signature, array_numbers
from .file import BundleFile

POSITION, FINGERPRINT = np.dtype("<u8"), np.dtype("<f4")
FINGERPRINT_LENGTH = 7
_SIGNS = FINGERPRINT_LENGTH * 9349
# Masks hold infinities, or the ends of their types.
_LARGEST = 1e15


@functools.cache
def _signs() -> np.ndarray:
    """From a formula, since NumPy's generators may change."""
    places = np.arange(_SIGNS, dtype=np.uint64)
    return (places * places * places * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(63)) * 2.0 - 1


def fingerprint(array: np.ndarray) -> np.ndarray:
    """A few sums of the elements in row-major order, with mixed signs, so that any one wrong element shows."""
    elements, sums = array.reshape(-1), np.zeros(FINGERPRINT_LENGTH)
    for at in range(0, elements.size, _SIGNS):
        part = np.nan_to_num(elements[at : at + _SIGNS].astype(np.float64), nan=_LARGEST / 2).clip(-_LARGEST, _LARGEST)
        sums += np.pad(part * _signs()[: part.size], (0, -part.size % sums.size)).reshape(-1, sums.size).sum(0)
    return sums


def cases_members(number: int) -> tuple[str, str]:
    """The JSON, and the arrays that it names."""
    return f"cases/{number}.json", f"cases/{number}.bin"


class Filling(NamedTuple):
    """An input repeats `tile` in row-major order. Then `values` go to `positions`, taken modulo its size."""

    tile: np.ndarray
    positions: np.ndarray
    values: np.ndarray

    def array(self, shape: Shape) -> np.ndarray:
        """Not to be written. Without `values` its rows overlap, so that a large one takes little memory."""
        dtype, size = self.tile.dtype, math.prod(shape)
        steps = dense(shape, np.dtype(np.uint8)).strides
        steps = steps if self.values.size else tuple(it % self.tile.size for it in steps)
        view = View(shape, dtype, tuple(it * dtype.itemsize for it in steps))
        memory = np.tile(self.tile.view(np.uint8), view.nbytes // self.tile.nbytes + 1)
        for position, value in zip(self.positions.tolist() if size else (), self.values):
            memory.view(dtype)[position % size] = value
        return strided_array(view, memory)


class Samples(NamedTuple):
    """At row-major `positions`, an output lies from `low` to `high`, or is NaN where they are.

    So many as `misses` may not. `field` is the number of a record's field.
    """

    output: int
    field: int | None
    positions: np.ndarray
    low: np.ndarray
    high: np.ndarray
    misses: int = 0


class StoredCase(NamedTuple):
    """`outputs` has the shape and the type of each. Unless it `is_telling`, a wrong result may well pass.

    One that `continues` runs on the state that the case before it left. Row n of `fingerprints` has that of a model's
    landmark n, and then how far from it a right one may lie.
    """

    extents: dict[str, int]
    inputs: tuple[Filling, ...]
    outputs: tuple[tuple[Shape, np.dtype], ...]
    samples: tuple[Samples, ...]
    is_telling: bool
    continues: bool = False
    fingerprints: np.ndarray = np.empty((0, FINGERPRINT_LENGTH + 1), FINGERPRINT)


class StoredCases(NamedTuple):
    """`obstacle` says why some case could not be made."""

    cases: list[StoredCase]
    obstacle: str


def _case(record: Mapping[str, Any], data: bytes, signature: Signature) -> StoredCase:
    def array(place: list[int], dtype: np.dtype) -> np.ndarray:
        start, count = place
        return np.frombuffer(data, np.uint8, count * dtype.itemsize, start).view(dtype)

    def filling(it: Mapping[str, Any], dtype: np.dtype) -> Filling:
        found = Filling(array(it["tile"], dtype), array(it["positions"], POSITION), array(it["values"], dtype))
        if not found.tile.size or found.positions.size != found.values.size:
            raise ValueError("a case cannot fill an input")
        return found

    def samples(it: Mapping[str, Any]) -> Samples:
        shape, dtype = outputs[it["output"]]
        dtype = dtype[it["field"]] if dtype.names else dtype
        positions, low, high = array(it["positions"], POSITION), array(it["low"], dtype), array(it["high"], dtype)
        if not positions.size == low.size == high.size or (positions >= math.prod(shape)).any():
            raise ValueError("a case has samples that its result does not")
        return Samples(it["output"], it["field"], positions, low, high, int(it["misses"]))

    extents = {name: int(record["extents"][name]) for name in signature.extents}
    outputs = tuple((tuple(map(int, it["shape"])), parse_dtype(it["dtype"])) for it in record["outputs"])
    is_outside = any(not low <= extents[it] <= (high or extents[it]) for it, (low, high) in signature.extents.items())
    if is_outside or len(outputs) != len({*array_numbers(signature.results)}):
        raise ValueError("a case does not fit its program")
    inputs = tuple(filling(it, own.dtype) for it, own in zip(record["inputs"], signature.inputs, strict=True))
    flags = bool(record["telling"]), bool(record["continues"])
    fingerprints = array(record["fingerprints"], FINGERPRINT).reshape(-1, FINGERPRINT_LENGTH + 1)
    return StoredCase(extents, inputs, outputs, tuple(map(samples, record["samples"])), *flags, fingerprints)


def read_cases(file: BundleFile, number: int, signature: Signature) -> StoredCases:
    listing, arrays = cases_members(number)
    with file.reading():
        record, data = file.json(listing), file.part(arrays)
        return StoredCases([_case(it, data, signature) for it in record["cases"]], str(record["obstacle"]))
