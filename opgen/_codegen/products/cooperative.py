"""Vulkan's cooperative matrices: squares that a subgroup holds, in a way that it is not told."""

from ..._lower import Value, constant
from ..gpu_memory import as_index
from ..statements import Builder
from .staging import Staged, Units


def zeros(side: int) -> Value:
    return Value("zero_matrix", (constant(0, "f32"),), f'!gpu.mma_matrix<{side}x{side}xf32, "COp">')


def load(side: int, staged: Staged, first: Value, own: int, term: int, operand: str) -> Value:
    """The operand is "A", which has the rows, or "B"."""
    layout, zero = staged.layout, constant(0, "u32")
    unit = (
        staged.unit(first, 0, own, term // 8) if layout.along_depth else staged.unit(zero, first // 8, term, own // 8)
    )
    type, is_turned = f'!gpu.mma_matrix<{side}x{side}xf16, "{operand}Op">', layout.along_depth == (operand == "B")
    return Value("load_matrix", (staged.memory.memref, as_index(unit), staged.ready), type, (layout.pitch, is_turned))


def multiplied(rows: Value, columns: Value, sums: Value) -> Value:
    return Value("multiply_matrices", (rows, columns, sums), sums.type)


def store(builder: Builder, sums: Value, memory: Units, unit: Value, pitch: int) -> None:
    builder.effect("store_matrix", sums, memory.memref, as_index(unit), attr=pitch)
