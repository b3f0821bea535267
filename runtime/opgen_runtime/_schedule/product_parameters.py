"""The numbers that a tiled product's module takes."""

from .._arrays import DTYPES
from .._devices import Target
from .._extents import ceil_div, round_up
from .._problems import factors_of
from .geometry import Geometry
from .kernel import Kernel
from .tiling import AXES, PART_AXES, Axis, Matrices, Tiling, part_slots
from .traffic import Spread

# After a split, a workgroup of a CPU adds up the partial results of this many sums.
FINISHED_ON_A_CPU = 1024


def _loops(tiling: Tiling, part: int) -> list[tuple[Axis, int]]:
    return [(axis, loop) for axis in PART_AXES[part] for loop in range(tiling.rank(part, axis))]


def tiled_parameter_names(kernel: Kernel, tiling: Tiling) -> list[str]:
    names = ["zero", *AXES, "tile_rows", "turn", "row_tiles", "column_tiles"] + ["splits", "chunk"] * kernel.chunked
    for part, slots in enumerate(part_slots(kernel.formula, tiling.swapped)):
        loops = _loops(tiling, part)
        names += [f"extent_{part}_{axis}{loop}" for axis, loop in loops if loop < tiling.rank(part, axis) - 1]
        names += [f"stride_{part}_{operand}_{axis}{loop}" for operand in slots for axis, loop in loops]
    return names + [f"offset_{operand}" for operand in range(len(kernel.formula.slots))]


def _turn(depth: int, most: int) -> int:
    """A CPU adds a turn's terms one by one, so a short sum needs short turns to stay within the accuracy rule.

    They share out the `most` terms of a stretch in even numbers.
    """
    return 2 * ceil_div(most, 2 * ceil_div(most, depth // 8 + 12))


def tiled_launch(
    kernel: Kernel, tiling: Tiling, geometry: Geometry, spread: Spread, target: Target
) -> tuple[dict[str, int], tuple[int, ...], int]:
    """The parameters by name, the workgroups of each dispatch, and the bytes of the workspace."""
    matrices, tile, depth = Matrices(kernel.formula, geometry, tiling.swapped), tiling.tile, geometry.length
    chunk = round_up(ceil_div(depth, spread.splits), tile.depth)
    values: dict[str, int] = {axis: matrices.extent(axis) for axis in AXES}
    values |= {
        "zero": 0,
        "tile_rows": spread.team,
        "turn": tile.depth if target.is_gpu else _turn(depth, tile.depth),
        "row_tiles": ceil_div(values["rows"], spread.team),
        "column_tiles": ceil_div(values["columns"], tile.columns),
        "splits": ceil_div(depth, chunk),
        "chunk": chunk,
    }
    for place, part in enumerate(matrices.parts()):
        for axis, number in _loops(tiling, place):
            loop = part.loop(axis, number)
            values[f"extent_{place}_{axis}{number}"] = loop.extent
            values |= {f"stride_{place}_{operand}_{axis}{number}": loop.strides[operand] for operand in part.slots}
    values |= {f"offset_{operand}": offset for operand, offset in enumerate(geometry.offsets)}
    tiles = values["batch"] * values["row_tiles"] * values["column_tiles"]
    if not kernel.chunked:
        return values, (tiles,), 0
    finishing = ceil_div(geometry.rows, kernel.schedule.threads if target.is_gpu else FINISHED_ON_A_CPU)
    partials = values["splits"] * geometry.rows * DTYPES[factors_of(kernel.formula).sum_type].itemsize
    return values, (tiles * values["splits"], finishing), round_up(partials, 16)
