"""The examples that each operator declares."""

from collections.abc import Iterator

from ..._ops import OPERATORS, Case, find_operator
from ..runner import Check, case_check


def examples(op: str) -> list[Check]:
    return [case_check(Case.from_entry({"op": op, **entry})) for entry in find_operator(op).definition.examples]


def checks(kind: str) -> Iterator[Check]:
    for op in OPERATORS:
        yield from examples(op)
