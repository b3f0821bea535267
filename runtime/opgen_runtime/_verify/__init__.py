"""Checking kernels against their NumPy references."""

from .bundled import Forced, bundle_checks, witnesses_of
from .check import Data, Outcome, check_case, reporting_outcome
from .compare import field, part, reshaped, rounded
from .fused_problem import staged
from .periodic import period_of
from .pieces import boxes, for_each
from .program_timing import STEP_HEADINGS, StepTiming, time_program, time_steps
from .programs import program_checks
from .replay import entry_checks
from .report import Report, Result
from .runner import Check, case_check, named, parse_shard, run_checks, select
from .suites import SUITES, suite_checks
from .suites.quick import examples
from .timing import Timing, floor_bytes, seconds_per_call, time_case, timing_arguments

__all__ = [
    "STEP_HEADINGS",
    "SUITES",
    "Check",
    "Data",
    "Forced",
    "Outcome",
    "Report",
    "Result",
    "StepTiming",
    "Timing",
    "boxes",
    "bundle_checks",
    "case_check",
    "check_case",
    "entry_checks",
    "examples",
    "field",
    "floor_bytes",
    "for_each",
    "named",
    "parse_shard",
    "part",
    "period_of",
    "program_checks",
    "reporting_outcome",
    "reshaped",
    "rounded",
    "run_checks",
    "seconds_per_call",
    "select",
    "staged",
    "suite_checks",
    "time_case",
    "time_program",
    "time_steps",
    "timing_arguments",
    "witnesses_of",
]
