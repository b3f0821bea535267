"""From a Problem to a launch on one target: geometry, kernel, spread and parameters."""

from .accumulating import atomic_width
from .attention_parameters import MERGED_ELEMENTS, stride_name
from .attention_rules import CPU_KEYS, FRAGMENT_ROWS, TEAM_KEYS, block_keys, team_size
from .bands import balanced_band
from .cpu_product_rules import LOW_BLOCK, narrow_block
from .crossing import direct_order, tile_capacity
from .fitting import kernel_for
from .fragments import FRAGMENTS, UNIT_BYTES, Fragment, Tile, fragments_for
from .geometry import Geometry, geometry_of
from .gpu_product_rules import lane_terms
from .gpu_spread import ACCESS_BYTES, MAX_TURNS, widest_element
from .kernel import (
    CLUSTERS,
    INTERLEAVING,
    NARROW_REACH,
    PERIODIC_SPAN,
    STAGED_UNROLLS,
    Access,
    Crossing,
    Kernel,
    Member,
    Mode,
    Schedule,
    Tuples,
    itemsize,
    max_row_threads,
    min_row_threads,
    row_slots,
)
from .parameters import (
    FIELD_BYTES,
    Launch,
    inverted_loops,
    launch_for,
    loop_name,
    parameter_names,
    strided_loops,
    uses_table,
    word_count,
)
from .product_parameters import FINISHED_ON_A_CPU
from .product_vectors import vector_width
from .rules import (
    check_reach,
    default_kernel,
    default_schedule,
    default_spread,
    general_kernel,
    rival_kernels,
    why_invalid,
)
from .tiling import LEFT, RIGHT, SUMS, Axis, Tiling, Vectors
from .top_k_rules import BLOCK_LOADS
from .traffic import Spread

__all__ = [
    "ACCESS_BYTES",
    "BLOCK_LOADS",
    "CLUSTERS",
    "CPU_KEYS",
    "FIELD_BYTES",
    "FINISHED_ON_A_CPU",
    "FRAGMENTS",
    "FRAGMENT_ROWS",
    "INTERLEAVING",
    "LEFT",
    "LOW_BLOCK",
    "MAX_TURNS",
    "MERGED_ELEMENTS",
    "NARROW_REACH",
    "PERIODIC_SPAN",
    "RIGHT",
    "STAGED_UNROLLS",
    "SUMS",
    "TEAM_KEYS",
    "UNIT_BYTES",
    "Access",
    "Axis",
    "Crossing",
    "Fragment",
    "Geometry",
    "Kernel",
    "Launch",
    "Member",
    "Mode",
    "Schedule",
    "Spread",
    "Tile",
    "Tiling",
    "Tuples",
    "Vectors",
    "atomic_width",
    "balanced_band",
    "block_keys",
    "check_reach",
    "default_kernel",
    "default_schedule",
    "default_spread",
    "direct_order",
    "fragments_for",
    "general_kernel",
    "geometry_of",
    "inverted_loops",
    "itemsize",
    "kernel_for",
    "lane_terms",
    "launch_for",
    "loop_name",
    "max_row_threads",
    "min_row_threads",
    "narrow_block",
    "parameter_names",
    "rival_kernels",
    "row_slots",
    "stride_name",
    "strided_loops",
    "team_size",
    "tile_capacity",
    "uses_table",
    "vector_width",
    "why_invalid",
    "widest_element",
    "word_count",
]
