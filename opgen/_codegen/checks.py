"""Which checks a kernel makes once for each row."""

from opgen_runtime._schedule import Kernel

from .._lower import Assertion, Value, postorder


def is_per_row(check: Assertion, kernel: Kernel) -> bool:
    """Whether it reads nothing that changes within a row, as a label's does. It then stays out of the sweeps."""
    seen: set[Value] = set()
    for value in postorder([check.fails], seen.__contains__):
        seen.add(value)
    operands = (it.attr for it in seen if it.op in ("element", "lookup"))
    return kernel.formula.reduces and all(kernel.accesses[operand].uniform for operand in operands)
