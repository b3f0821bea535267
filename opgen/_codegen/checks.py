"""Which checks a kernel makes once for each row, or for each line."""

from opgen_runtime._schedule import Access, Kernel

from .._lower import Assertion, Value, postorder


def _accesses(check: Assertion, kernel: Kernel) -> list[Access]:
    seen: set[Value] = set()
    for value in postorder([check.fails], seen.__contains__):
        seen.add(value)
    return [kernel.accesses[it.attr] for it in seen if it.op in ("element", "lookup")]


def is_per_row(check: Assertion, kernel: Kernel) -> bool:
    """Whether it reads nothing that changes within a row, as a label's does. It then stays out of the sweeps."""
    return kernel.formula.reduces and all(it.uniform for it in _accesses(check, kernel))


def is_per_line(check: Assertion, kernel: Kernel) -> bool:
    """Whether it is a map's, and reads nothing that changes along a line, as the check of an embedding's index."""
    is_plain = not kernel.formula.reduces and not kernel.tuples
    return is_plain and all(it.lanes == "same" for it in _accesses(check, kernel))
