"""From Hopper on, a kernel in a graph starts while the one before it still runs, and then waits for that by itself.

Until then it may neither read nor write global memory. It may fill the L2 cache, which always has the latest data.
"""

from opgen_runtime._arrays import DTYPES
from opgen_runtime._schedule import loop_name, strided_loops

from .._lower import minimum
from .gpu_memory import byte_address
from .gpu_nest import GpuNest
from .nest import Item
from .statements import Builder, Statement

# Of each row. The rows of all resident workgroups must fit the cache together.
_FEWEST_BYTES, _MOST_BYTES = 1 << 10, 16 << 10
# Later workgroups start too late to gain anything.
_RESIDENT_GROUPS = 1056


def _matrices(nest: GpuNest) -> list[int]:
    """Of a kernel that sums rows of several inputs, as a product with a vector does, those read in whole vectors."""
    kernel, schedule = nest.kernel, nest.schedule
    is_plain = schedule.mode == "stream" and not (schedule.column or schedule.ragged or kernel.formula.revisits)
    inputs = [n for n in nest.vector_inputs() if not kernel.accesses[n].blocks]
    if not (is_plain and kernel.formula.reduces and kernel.swept_rank == 1 and len(inputs) > 1):
        return []
    is_whole = [n for n in inputs if DTYPES[kernel.formula.slots[n].dtype].itemsize * schedule.width % 16 == 0]
    return [n for n in is_whole if 1 in strided_loops(kernel, n)]


def _prefetch_row(builder: Builder, nest: GpuNest, operand: int) -> None:
    """A vector that all rows share is left out."""
    (place,) = nest.places(operand, Item({**nest.row_item.at, -1: nest.index(0)}, nest.schedule.width))
    size = DTYPES[place.dtype].itemsize
    nbytes = (minimum(nest.line_length, _MOST_BYTES // size) * size).to("u32")
    follows = nest.kernel.accesses[operand].follows
    stride = nest.parameter(f"stride_{operand if follows is None else follows}_{loop_name(1)}")
    is_needed = nest.member.eq(0) & stride.ne(0) & (nbytes >= _FEWEST_BYTES) & (nest.group() < _RESIDENT_GROUPS)
    builder.when(is_needed, lambda: builder.effect("prefetch_bytes", byte_address(place), nbytes))


def early_start(nest: object, has_table: bool) -> list[Statement]:
    """What comes before the statements of a dispatch that has been built. A table's numbers are in global memory."""
    builder = Builder()
    builder.effect("instructions", attr="griddepcontrol.launch_dependents;")
    if type(nest) is GpuNest and not has_table:
        for operand in _matrices(nest):
            _prefetch_row(builder, nest, operand)
    builder.effect("await_earlier_kernels")
    return builder.statements
