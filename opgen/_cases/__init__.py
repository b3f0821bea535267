"""A program's stored cases: where it is tried, on what data, and what its source gives there."""

from .choosing import cases_for
from .ranges import exact_ranges
from .writing import write_cases

__all__ = ["cases_for", "exact_ranges", "write_cases"]
