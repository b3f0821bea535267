"""The Program record and its one player. Nothing here traces, partitions or schedules."""

from .commands import (
    POOL_ELEMENTS,
    Commands,
    fixed_commands,
    is_worth_the_pool,
    low_words,
    scalar_encoder,
    scalar_words,
)
from .foreign_call import answer
from .library_call import BoundCall, LibraryCall
from .player import Player
from .record import (
    STATUS,
    Alternative,
    Axis,
    Input,
    Program,
    Refusal,
    Relayout,
    ScalarOperand,
    Signature,
    Step,
    Transfer,
    Variant,
)

__all__ = [
    "POOL_ELEMENTS",
    "STATUS",
    "Alternative",
    "Axis",
    "BoundCall",
    "Commands",
    "Input",
    "LibraryCall",
    "Player",
    "Program",
    "Refusal",
    "Relayout",
    "ScalarOperand",
    "Signature",
    "Step",
    "Transfer",
    "Variant",
    "answer",
    "fixed_commands",
    "is_worth_the_pool",
    "low_words",
    "scalar_encoder",
    "scalar_words",
]
