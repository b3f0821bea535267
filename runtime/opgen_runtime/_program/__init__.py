"""The Program record and its one player. Nothing here traces, partitions or schedules."""

from .arguments import extents_of, extents_text, input_shape, input_text, input_view, inputs_of, range_text
from .commands import (
    ERRORS,
    POOL_ELEMENTS,
    Commands,
    best_among,
    fixed_commands,
    is_worth_the_pool,
    low_words,
    scalar_encoder,
    scalar_words,
)
from .foreign_call import answer
from .library_call import BoundCall, LibraryCall, launcher_for
from .memories import State, StateArray, Weights
from .nesting import Nesting, array_numbers, builder, nesting_of
from .player import Player
from .record import (
    STATUS,
    Alternative,
    Axis,
    Input,
    Landmark,
    Program,
    Refusal,
    Relayout,
    ScalarOperand,
    Signature,
    Step,
    Transfer,
    Variant,
    kernel_numbers,
)
from .relayout import add_copy, relayout_extents, unit_of
from .runnable import Runnable
from .typical import typical_extents
from .unrolled_call import unrolled_call

__all__ = [
    "ERRORS",
    "POOL_ELEMENTS",
    "STATUS",
    "Alternative",
    "Axis",
    "BoundCall",
    "Commands",
    "Input",
    "Landmark",
    "LibraryCall",
    "Nesting",
    "Player",
    "Program",
    "Refusal",
    "Relayout",
    "Runnable",
    "ScalarOperand",
    "Signature",
    "State",
    "StateArray",
    "Step",
    "Transfer",
    "Variant",
    "Weights",
    "add_copy",
    "answer",
    "array_numbers",
    "best_among",
    "builder",
    "extents_of",
    "extents_text",
    "fixed_commands",
    "input_shape",
    "input_text",
    "input_view",
    "inputs_of",
    "is_worth_the_pool",
    "kernel_numbers",
    "launcher_for",
    "low_words",
    "nesting_of",
    "range_text",
    "relayout_extents",
    "scalar_encoder",
    "scalar_words",
    "typical_extents",
    "unit_of",
    "unrolled_call",
]
