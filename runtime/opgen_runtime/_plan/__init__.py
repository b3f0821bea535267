"""From a validated call to a launch: problem, geometry, kernel, parameters. Nothing here touches data."""

from .cpu_rules import is_worth_the_pool
from .expansion import graph_operation
from .geometry import Geometry, geometry_of
from .gpu_rules import ACCESS_BYTES, MAX_TURNS, STAGED_UNROLLS
from .groups import STRATEGIES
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
    inverted_loops,
    launch_for,
    loop_name,
    parameter_names,
    scalar_encoder,
    scalar_words,
    strided_loops,
    uses_table,
    word_count,
)
from .partition import Request, partition
from .problems import (
    ALIGNMENT,
    POSITION,
    WRITTEN,
    Binding,
    Formula,
    Lookup,
    Operand,
    Plan,
    Problem,
    Scalar,
    Slot,
    fill,
    position,
    problem,
)
from .rules import check_reach, default_kernel, default_schedule, default_spread
from .spares import spare_problems
from .tallies import band_for, is_worth_a_tally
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
    "STRATEGIES",
    "VALUES",
    "WRITTEN",
    "Access",
    "Binding",
    "Formula",
    "Geometry",
    "K",
    "Kernel",
    "Lookup",
    "Mode",
    "Operand",
    "Plan",
    "Problem",
    "Request",
    "Scalar",
    "Schedule",
    "Slot",
    "Spread",
    "band_for",
    "check_k",
    "check_reach",
    "cumsum_problems",
    "default_kernel",
    "default_schedule",
    "default_spread",
    "fill",
    "general_kernel",
    "geometry_of",
    "graph_operation",
    "inverted_loops",
    "is_worth_a_tally",
    "is_worth_the_pool",
    "kernel_for",
    "launch_for",
    "loop_name",
    "max_row_threads",
    "misfit",
    "parameter_names",
    "partition",
    "position",
    "problem",
    "row_slots",
    "scalar_encoder",
    "scalar_words",
    "spare_problems",
    "strided_loops",
    "top_k_problems",
    "uses_table",
    "word_count",
]
