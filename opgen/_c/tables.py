"""The constant tables of `runtime/tables.h`, in which equal rows, and equal runs of rows, are stored once."""

import collections
from collections.abc import Iterable
from typing import Any

Span = tuple[int, int]
# A row is a number, C's text for one, or a tuple of rows.
Row = Any

NONE = 2**32 - 1
TYPES = {
    "lists": "uint32_t",
    "integers": "int64_t",
    "expressions": "Expression",
    "alternatives": "Alternative",
    "operations": "Operation",
    "passages": "Passage",
    "variants": "Variant",
    "extents": "Extent",
    "arguments": "Argument",
    "programs": "Program",
    "kernels": "Kernel",
    "targets": "Target",
    "blocks": "Block",
    "weights": "Weight",
    "residents": "Resident",
    "faults": "Fault",
    "digits": "Digit",
    "case_arrays": "CaseArray",
    "samples": "Samples",
    "cases": "Case",
}
_LINE = 110


class Table:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._firsts: dict[tuple, int] = {(): 0}

    def span(self, rows: Iterable[Row]) -> Span:
        if (run := tuple(rows)) not in self._firsts:
            self._firsts[run] = len(self.rows)
            self.rows += run
        return self._firsts[run], len(run)

    def place(self, row: Row) -> int:
        return self.span([row])[0]

    def lines(self) -> list[str]:
        lines = [""]
        for text in map(_text, self.rows):
            if len(lines[-1]) + len(text) > _LINE and lines[-1]:
                lines.append("")
            lines[-1] += f"{text},"
        return lines


class Tables(collections.defaultdict[str, Table]):
    def __init__(self) -> None:
        super().__init__(Table)


def _text(row: Row) -> str:
    if isinstance(row, tuple):
        return f"{{{','.join(map(_text, row))}}}"
    return row if isinstance(row, str) else "NONE" if row == NONE else str(int(row))
