"""The faults that only a kernel can find, since they lie in its data, and the status buffer in which it reports them.

A status is an array of 32-bit words. A kernel that finds the fault numbered n first looks at bit n of word 0, and on
CUDA and ROCm traps if that is set. Otherwise it sets word n to 1, and goes on without touching memory for that element.
A status that asks for traps is longer: it has the message of fault n at n times `MESSAGE_BYTES`, between zeros.
"""

from typing import NamedTuple

from ._errors import BadIndex, BadValue

STATUS_BYTES = 64
TRAP_WORD = 0
MESSAGE_BYTES = 128


class Fault(NamedTuple):
    """`traps` says that it stops a kernel on another library's stream, as it stops torch's own on a GPU."""

    number: int
    error: type[BadValue]
    message: str
    traps: bool = True


# By the name of the Graph's operation that checks for it. Stored kernels hold the numbers.
FAULTS = {
    "check_index": Fault(1, BadIndex, "an index is out of bounds for the axis that it indexes"),
    "check_label": Fault(2, BadIndex, "a label is out of bounds: it is neither a class nor ignore_index"),
    "check_divisor": Fault(3, BadValue, "ZeroDivisionError: an integer is divided by zero", traps=False),
    "check_probability": Fault(4, BadValue, "all elements of input and target should be between 0 and 1"),
    "check_assertion": Fault(5, BadValue, "an assertion that the model makes about its data does not hold"),
}

CLEAR_STATUS = bytes(STATUS_BYTES)
TRAPPING_STATUS = sum(it.traps << it.number for it in FAULTS.values()).to_bytes(MESSAGE_BYTES, "little") + b"".join(
    f"opgen: {it.message}".encode().ljust(MESSAGE_BYTES, b"\0") for it in FAULTS.values()
)


def fault_in(status: bytes) -> Fault | None:
    """The first that a status records."""
    return next((it for it in FAULTS.values() if status[4 * it.number]), None)
