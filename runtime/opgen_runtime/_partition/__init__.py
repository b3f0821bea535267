"""From a Graph to a Plan: which values are stored, and which share a kernel. It knows no chip."""

from .groups import STRATEGIES
from .launches import SMALL_ELEMENTS
from .partition import Request, partition, restated
from .spares import spare_problems
from .tables import costly_tables
from .tallies import band_for, is_worth_a_tally

__all__ = [
    "SMALL_ELEMENTS",
    "STRATEGIES",
    "Request",
    "band_for",
    "costly_tables",
    "is_worth_a_tally",
    "partition",
    "restated",
    "spare_problems",
]
