"""A user's function as data: tracing it, writing it down, and evaluating it with NumPy."""

from .bounds import Expected, Precision
from .evaluator import Bounded, convert, evaluate
from .memo import remembered_trace
from .nodes import Expression, Node, check_element_type, fields, flatten, held_as
from .promotion import APPROXIMATE
from .results import REDUCTIONS, grouped, reduced_type, stored_nodes
from .text import Written, write
from .tracer import input_node
from .tracing import MAX_INPUTS, Counting, Results, counting, discard, is_number, trace

__all__ = [
    "APPROXIMATE",
    "MAX_INPUTS",
    "REDUCTIONS",
    "Bounded",
    "Counting",
    "Expected",
    "Expression",
    "Node",
    "Precision",
    "Results",
    "Written",
    "check_element_type",
    "convert",
    "counting",
    "discard",
    "evaluate",
    "fields",
    "flatten",
    "grouped",
    "held_as",
    "input_node",
    "is_number",
    "reduced_type",
    "remembered_trace",
    "stored_nodes",
    "trace",
    "write",
]
