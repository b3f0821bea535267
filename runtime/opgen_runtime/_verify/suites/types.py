"""One small case for each operator and each type that it takes."""

import itertools
from collections.abc import Iterator

from ..._arrays import DTYPES
from ..._errors import InvalidArgument, Unimplemented
from ..._ops import OPERATORS, Case, find_operator
from ..runner import Check, case_check


def _examples(op: str, dtype: str) -> Iterator[Case]:
    """The operator's examples that are still valid with this type."""
    for entry in find_operator(op).definition.examples:
        try:
            case = Case.from_entry({"op": op, **entry, "dtype": dtype})
            case.planned()
        except (InvalidArgument, Unimplemented):
            continue
        yield case


def checks(kind: str) -> Iterator[Check]:
    for op, dtype in itertools.product(OPERATORS, DTYPES):
        yield from map(case_check, itertools.islice(_examples(op, dtype), 1))
    for dtype in ("f32", "f16", "bf16", "f64"):
        entry = {"op": "fuse", "function": "x0 @ x1", "dtype": dtype, "shape": "40x72", "inputs": [{}, "72x56"]}
        yield case_check(Case.from_entry(entry), f"matmul {dtype}")
