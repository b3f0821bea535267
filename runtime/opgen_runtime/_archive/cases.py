"""A program's stored cases: made-up inputs, and the ranges in which the source puts the results. Only data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape, View, dense, parse_dtype, strided_array
from .._program import Signature, array_numbers
from .file import BundleFile

POSITION = np.dtype("<u8")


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
    """`outputs` has the shape and the type of each. Unless it `is_telling`, a wrong result may well pass."""

    extents: dict[str, int]
    inputs: tuple[Filling, ...]
    outputs: tuple[tuple[Shape, np.dtype], ...]
    samples: tuple[Samples, ...]
    is_telling: bool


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
    return StoredCase(extents, inputs, outputs, tuple(map(samples, record["samples"])), bool(record["telling"]))


def read_cases(file: BundleFile, number: int, signature: Signature) -> StoredCases:
    listing, arrays = cases_members(number)
    with file.reading():
        record, data = file.json(listing), file.part(arrays)
        return StoredCases([_case(it, data, signature) for it in record["cases"]], str(record["obstacle"]))
