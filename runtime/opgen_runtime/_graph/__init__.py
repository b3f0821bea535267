"""A user's function as a Graph: tracing it, differentiating it, writing it down, and evaluating it with NumPy."""

from . import shapes
from .arguments import axes_of
from .attention import MAX_HEAD_SIZE, attention, spelt_out
from .attention_bounds import as_bias, attended, for_query_heads
from .bounds import Expected, Precision, keeping_subnormals
from .checks import checked, guarded, is_index
from .derivatives import Derivative, gradient_graph
from .evaluator import evaluate, first_fault, scattered
from .intervals import Bounded, convert, exactly, numpy_function, span
from .memo import number_key, remembered
from .nodes import (
    LEAVES,
    PRODUCTS,
    REDUCERS,
    SCATTERS,
    VIEWS,
    ElementSteps,
    Node,
    check_element_type,
    common_shape,
    constant,
    constant_value,
    fields,
    flatten,
    held_as,
    in_pairs,
    is_narrow_float,
    node,
    postorder,
    rebuilt,
)
from .operations import APPROXIMATE, OPERATIONS
from .product_bounds import summed_products
from .purity import is_constant, is_pure_package
from .recorder import Trace, check_plain, input_node, unrounded
from .results import REDUCTIONS, grouped, reduced_type, stored_nodes
from .text import Written
from .tracer import Traced
from .tracing import (
    LOCATION,
    MAX_ARRAYS,
    MAX_COUNT,
    MAX_INPUTS,
    Counting,
    Graph,
    Results,
    counting,
    discard,
    graph_of,
    inlined,
    is_number,
    is_traced,
    remembered_trace,
    running,
    trace,
    trace_arrays,
)
from .trees import flattened, leaves_of, nested, positional, types_in
from .writes import check_apart
from .writing import write

__all__ = [
    "APPROXIMATE",
    "LEAVES",
    "LOCATION",
    "MAX_ARRAYS",
    "MAX_COUNT",
    "MAX_HEAD_SIZE",
    "MAX_INPUTS",
    "OPERATIONS",
    "PRODUCTS",
    "REDUCERS",
    "REDUCTIONS",
    "SCATTERS",
    "VIEWS",
    "Bounded",
    "Counting",
    "Derivative",
    "ElementSteps",
    "Expected",
    "Graph",
    "Node",
    "Precision",
    "Results",
    "Trace",
    "Traced",
    "Written",
    "as_bias",
    "attended",
    "attention",
    "axes_of",
    "check_apart",
    "check_element_type",
    "check_plain",
    "checked",
    "common_shape",
    "constant",
    "constant_value",
    "convert",
    "counting",
    "discard",
    "evaluate",
    "exactly",
    "fields",
    "first_fault",
    "flatten",
    "flattened",
    "for_query_heads",
    "gradient_graph",
    "graph_of",
    "grouped",
    "guarded",
    "held_as",
    "in_pairs",
    "inlined",
    "input_node",
    "is_constant",
    "is_index",
    "is_narrow_float",
    "is_number",
    "is_pure_package",
    "is_traced",
    "keeping_subnormals",
    "leaves_of",
    "nested",
    "node",
    "number_key",
    "numpy_function",
    "positional",
    "postorder",
    "rebuilt",
    "reduced_type",
    "remembered",
    "remembered_trace",
    "running",
    "scattered",
    "shapes",
    "span",
    "spelt_out",
    "stored_nodes",
    "summed_products",
    "trace",
    "trace_arrays",
    "types_in",
    "unrounded",
    "write",
]
