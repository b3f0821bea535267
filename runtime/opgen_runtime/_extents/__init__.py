"""Extents that stay open: numbers that build expressions, and that record each comparison as a guard.

The tracer, the partitioner and the schedule rules run on them as they do on plain numbers.
"""

from .arithmetic import (
    are_equal,
    ceil_div,
    common_factor,
    example,
    folded,
    is_equal,
    is_plural,
    is_symbolic,
    isqrt,
    largest,
    magnitude,
    on_open_extents,
    power_of_two,
    retrace_if_equal,
    round_up,
    settled,
    smallest,
    stored,
    with_numbers,
)
from .branches import all_of, branchless, decided, every_branch, every_one, preferably, selected
from .covering import Undecided, holds_at, uncovered
from .expressions import OPERATIONS, REAL_FUNCTIONS, Expression, Number, evaluator
from .facts import Facts, Guard, at_least_zero
from .numbers import OPERATORS, Extent, Real, Symbolic, is_real, pinned, real_operation, running_trial, whole_operation
from .polynomials import Polynomial, atom, expression
from .spans import Indices, count_of, part_of, span
from .trials import Point, Restart, Trial, current

__all__ = [
    "OPERATIONS",
    "OPERATORS",
    "REAL_FUNCTIONS",
    "Expression",
    "Extent",
    "Facts",
    "Guard",
    "Indices",
    "Number",
    "Point",
    "Polynomial",
    "Real",
    "Restart",
    "Symbolic",
    "Trial",
    "Undecided",
    "all_of",
    "are_equal",
    "at_least_zero",
    "atom",
    "branchless",
    "ceil_div",
    "common_factor",
    "count_of",
    "current",
    "decided",
    "evaluator",
    "every_branch",
    "every_one",
    "example",
    "expression",
    "folded",
    "holds_at",
    "is_equal",
    "is_plural",
    "is_real",
    "is_symbolic",
    "isqrt",
    "largest",
    "magnitude",
    "on_open_extents",
    "part_of",
    "pinned",
    "power_of_two",
    "preferably",
    "real_operation",
    "retrace_if_equal",
    "round_up",
    "running_trial",
    "selected",
    "settled",
    "smallest",
    "span",
    "stored",
    "uncovered",
    "whole_operation",
    "with_numbers",
]
