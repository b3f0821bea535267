"""A program's stored cases, as rows of the tables and one string of data."""

import math

import numpy as np

from opgen_runtime._archive import Filling, Samples, StoredCase
from opgen_runtime._arrays import Shape, dtype_name, is_float
from opgen_runtime._program import input_shape

from .interface import Array, Function
from .tables import Row, Span, Tables


class CaseWriter:
    def __init__(self, tables: Tables) -> None:
        self._tables, self.data = tables, bytearray()
        self._starts: dict[bytes, int] = {}

    def _start(self, array: np.ndarray) -> int:
        if (data := array.tobytes()) not in self._starts:
            self._starts[data] = len(self.data)
            self.data += data
        return self._starts[data]

    def _array(self, array: Array, shape: Shape, filling: Filling | None = None) -> Row:
        view, digits = array.view(shape), []
        for axis in range(len(shape)) if view.size and not array.is_row_major else ():
            inner = 1
            for count, stride in reversed(view.digits(axis)):
                digits.append((math.prod(shape[axis + 1 :]), shape[axis], inner, count, stride))
                inner *= count
        filled = (0,) * 5
        if filling:
            tile, positions, values = map(self._start, filling)
            filled = (tile, filling.tile.size, positions, values, filling.values.size)
        spans = self._tables["integers"].span(shape), self._tables["digits"].span(digits)
        return *spans, view.size, view.nbytes, view.dtype.itemsize, *filled

    def _samples(self, it: Samples, function: Function) -> Row:
        dtype, record = it.low.dtype, function.outputs[it.output].dtype
        form = dtype_name(dtype).upper() if is_float(dtype) else "SIGNED" if dtype.kind == "i" else "UNSIGNED"
        field = (
            record.fields[record.names[it.field]][1] if record.fields and record.names and it.field is not None else 0
        )
        starts = map(self._start, (it.positions, it.low, it.high))
        return len(function.inputs) + it.output, form, dtype.itemsize, field, *starts, it.positions.size, it.misses

    def _case(self, case: StoredCase, function: Function) -> Row:
        stored, tables = function.stored, self._tables
        if [dtype for _, dtype in case.outputs] != [it.dtype for it in function.outputs]:
            raise stored.file.damaged(f"a case of {stored.name} has other types than its results")
        shapes = (input_shape(it, case.extents) for it in stored.signature.inputs)
        arrays = [*map(self._array, function.inputs, shapes, case.inputs)]
        arrays += [self._array(it, shape) for it, (shape, _) in zip(function.outputs, case.outputs)]
        return (
            tables["integers"].span(case.extents[it] for it in function.extents),
            tables["case_arrays"].span(arrays),
            tables["samples"].span(self._samples(it, function) for it in case.samples),
            case.continues,
            case.is_telling,
        )

    def cases(self, function: Function) -> Span:
        return self._tables["cases"].span([self._case(it, function) for it in function.stored.cases.cases])
