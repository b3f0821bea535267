"""From a validated call to a launch: problem, geometry, kernel, parameters. Nothing here touches data."""

from .cpu_rules import is_worth_the_pool
from .geometry import Geometry, geometry_of
from .gpu_rules import ACCESS_BYTES, MAX_TURNS, STAGED_UNROLLS
from .kernel import (
    NARROW_REACH,
    Access,
    Kernel,
    Mode,
    Schedule,
    general_kernel,
    kernel_for,
    max_row_threads,
    misfit,
    row_slots,
)
from .ordered import INDICES, MAX_K, ROW, VALUES, K, check_k, cumsum_problems, top_k_problems
from .parameters import (
    FIELD_BYTES,
    launch_for,
    loop_name,
    parameter_names,
    scalar_encoder,
    scalar_words,
    strided_loops,
    uses_table,
    word_count,
)
from .problems import ALIGNMENT, POSITION, Formula, Operand, Plan, Problem, Scalar, Slot, fill, position, problem
from .rules import check_reach, default_kernel, default_schedule, default_spread
from .top_k_rules import BLOCK_LOADS
from .traffic import Spread

__all__ = [
    "ACCESS_BYTES",
    "ALIGNMENT",
    "BLOCK_LOADS",
    "FIELD_BYTES",
    "INDICES",
    "MAX_K",
    "MAX_TURNS",
    "NARROW_REACH",
    "POSITION",
    "ROW",
    "STAGED_UNROLLS",
    "VALUES",
    "Access",
    "Formula",
    "Geometry",
    "K",
    "Kernel",
    "Mode",
    "Operand",
    "Plan",
    "Problem",
    "Scalar",
    "Schedule",
    "Slot",
    "Spread",
    "check_k",
    "check_reach",
    "cumsum_problems",
    "default_kernel",
    "default_schedule",
    "default_spread",
    "fill",
    "general_kernel",
    "geometry_of",
    "is_worth_the_pool",
    "kernel_for",
    "launch_for",
    "loop_name",
    "max_row_threads",
    "misfit",
    "parameter_names",
    "position",
    "problem",
    "row_slots",
    "scalar_encoder",
    "scalar_words",
    "strided_loops",
    "top_k_problems",
    "uses_table",
    "word_count",
]
