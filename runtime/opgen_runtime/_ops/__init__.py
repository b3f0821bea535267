"""What each operator means: its arguments and rules, its NumPy reference, and data that tests it hard."""

from . import softmax_reference
from .arguments import check_axis, parse_shape, real_number
from .axes import LAST, Axis, check_axes, read_axis, without_synonyms
from .cases import Case, Planner, map_leaves
from .catalogue import OPERATORS, find_operator
from .conv import traced_conv
from .definition import observers
from .dropout import KEY_STEPS, MULTIPLIERS, ROUNDS
from .explanation import explanation_of
from .extreme import Extremes
from .function_entries import SameAs, is_expression, read_function, stand_in, undecorated, write_expression
from .fuse import Fused, announce, run_graph, split_arguments
from .fuse_operator import input_data, moderate_values
from .inlined import INLINED
from .memory import reorder
from .operators import Operators
from .post_ops import BINARY, CONDITION_TYPES, ELTWISE, MAX_POST_OPS, OPERAND_TYPES, constant_count, post_op_node
from .prelu import MAX_RANK
from .prepared import ARGUMENT_IDS
from .root_mean_square import Root, RootMeanSquare
from .samples import stored_as
from .soft_margin import REDUCTIONS
from .softmax import FORWARD_TYPES
from .transform_reference import expected_values

__all__ = [
    "ARGUMENT_IDS",
    "BINARY",
    "CONDITION_TYPES",
    "ELTWISE",
    "FORWARD_TYPES",
    "INLINED",
    "KEY_STEPS",
    "LAST",
    "MAX_POST_OPS",
    "MAX_RANK",
    "MULTIPLIERS",
    "OPERAND_TYPES",
    "OPERATORS",
    "REDUCTIONS",
    "ROUNDS",
    "Axis",
    "Case",
    "Extremes",
    "Fused",
    "Operators",
    "Planner",
    "Root",
    "RootMeanSquare",
    "SameAs",
    "announce",
    "check_axes",
    "check_axis",
    "constant_count",
    "expected_values",
    "explanation_of",
    "find_operator",
    "input_data",
    "is_expression",
    "map_leaves",
    "moderate_values",
    "observers",
    "parse_shape",
    "post_op_node",
    "read_axis",
    "read_function",
    "real_number",
    "reorder",
    "run_graph",
    "softmax_reference",
    "split_arguments",
    "stand_in",
    "stored_as",
    "traced_conv",
    "undecorated",
    "without_synonyms",
    "write_expression",
]
