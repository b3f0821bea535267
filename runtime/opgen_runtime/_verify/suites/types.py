"""One small case for each operator and each type that it takes."""

from collections.abc import Iterator

from ..._cases import Case
from ..._dtypes import DTYPES
from ..._errors import InvalidArgument, Unimplemented
from ..._operators import OPERATORS
from ..runner import Check, case_check


def checks(kind: str) -> Iterator[Check]:
    for op, function in OPERATORS.items():
        for dtype in DTYPES:
            try:
                case = Case.from_entry({"op": op, **function.definition.examples[0], "dtype": dtype})  # type: ignore[attr-defined]
                case.planned()
            except (InvalidArgument, Unimplemented):
                continue
            yield case_check(case)
