"""Which products get a tile loop, with what tiles and vectors, and for which geometries such a kernel is right."""

from .._arrays import DTYPES
from .._devices import Target
from .._extents import ceil_div, largest, round_up, smallest
from .._problems import Formula, factors_of
from .fragments import FRAGMENTS, UNIT_BYTES, Fragment, Tile, fragment_for
from .geometry import Geometry
from .gpu_spread import MAX_TURNS
from .kernel import NARROW_REACH, Access, Kernel, Schedule, itemsize, operand_blocks
from .tiling import AXES, LEFT, PART_AXES, RIGHT, SUMS, Axis, Matrices, Tiling, Vectors
from .traffic import Spread

# Smaller matrices would leave most of a tile empty.
_FEWEST_SUMS = 128
# Up to this many rows, a CPU reads the other factor once for each sooner than it packs it.
_FEW_ROWS_ON_A_CPU = 3
# How many workgroups fill a CPU and a GPU, and the least that one of them sums after a split.
_ENOUGH_GROUPS, _SHORTEST_CHUNK = (4, 256), (4096, 256)
_MOST_SPLITS = 256
# The sums that a thread of a GPU has side by side.
_MOST_ADJACENT_SUMS = 4


def _is_plain(formula: Formula, geometry: Geometry) -> bool:
    return not any(geometry.bytewise) and not any(operand_blocks(geometry, n) for n in range(len(formula.slots)))


def is_worth_tiles(formula: Formula, geometry: Geometry, target: Target) -> bool:
    """A matrix and a vector are bound by memory, and the loops of any reduction serve them if they read it in order."""
    if not formula.multiplies or not _is_plain(formula, geometry):
        return False
    matrices, inner = Matrices(formula, geometry, False), geometry.inner(geometry.column)
    rows, columns = matrices.extent("rows"), matrices.extent("columns")
    if rows * columns < _FEWEST_SUMS or not (matrices.loops["rows"] and matrices.loops["columns"]):
        return False
    if smallest(rows, columns) > (1 if target.is_gpu else _FEW_ROWS_ON_A_CPU):
        return True
    return any(inner.strides[n] > 1 for n in _stored(matrices, LEFT) + _stored(matrices, RIGHT))


def _stored(matrices: Matrices, part: int) -> list[int]:
    return [n for n in matrices.slots[part] if matrices.formula.slots[n].role != "position"]


def _is_aligned(matrices: Matrices, part: int, vectors: Vectors, operand: int) -> bool:
    geometry, loops = matrices.geometry, matrices.other_loops(part, vectors.axis)
    lookups = (stride for slot, stride in geometry.lookups if slot == operand)
    steps = (geometry.offsets[operand], *(loop.strides[operand] for loop in loops), *lookups)
    return not any(step % vectors.width for step in steps)


def _stays_in_line(matrices: Matrices, axis: Axis, rank: int, width: int, target: Target) -> bool:
    """A CPU masks the end of a single line."""
    return (rank == 1 and not target.is_gpu) or matrices.loop(axis).extent % width == 0


def _vectors(matrices: Matrices, part: int, axis: Axis, widest: int, target: Target) -> Vectors:
    """A GPU takes the widest that keep a contiguous operand aligned. A CPU's have one width, or none."""
    strides, rank = matrices.loop(axis).strides, max(1, len(matrices.loops[axis]))
    contiguous = [n for n in _stored(matrices, part) if strides[n] == 1]
    for width in (it for it in (16, 8, 4, 2) if it == widest or (it < widest and target.is_gpu)):
        if _stays_in_line(matrices, axis, rank, width, target):
            bare = Vectors(axis, width)
            adjacent = tuple(n for n in contiguous if not target.is_gpu or _is_aligned(matrices, part, bare, n))
            if adjacent or not contiguous:
                return bare._replace(adjacent=adjacent, same=tuple(n for n in matrices.slots[part] if not strides[n]))
    return Vectors(axis)


def vector_width(fragment: Fragment, dtype: str, part: int, axis: Axis, target: Target) -> int:
    """The most elements that a part's vectors have along the axis."""
    if target.is_gpu:
        return _MOST_ADJACENT_SUMS if part == SUMS else UNIT_BYTES // DTYPES[dtype].itemsize
    return fragment.rows if axis == "rows" else target.lanes * 4 // DTYPES[dtype].itemsize


def _factor_vectors(matrices: Matrices, part: int, fragment: Fragment, dtype: str, target: Target) -> Vectors:
    """Along the axis in which the factor's widest array is contiguous."""

    def worth(vectors: Vectors) -> tuple[int, bool, int]:
        strides = matrices.loop(vectors.axis).strides
        sizes = {n: itemsize(matrices.formula, n) for n in _stored(matrices, part) if strides[n] == 1}
        return sum(sizes[n] for n in vectors.adjacent), bool(sizes) and target.is_gpu, vectors.width > 1

    axes = PART_AXES[part][1 if fragment.turns else 2 :]
    choices = (_vectors(matrices, part, it, vector_width(fragment, dtype, part, it, target), target) for it in axes)
    return max(choices, key=worth)


def _oriented(formula: Formula, geometry: Geometry) -> Matrices:
    """The columns are what the result is contiguous in, unless they are much the fewer."""
    matrices = Matrices(formula, geometry, False)
    rows, columns, result = matrices.extent("rows"), matrices.extent("columns"), matrices.slots[SUMS][-1]
    if smallest(rows, columns) <= 16:
        swaps = largest(columns, 16) < rows
    else:
        swaps = matrices.loop("rows").strides[result] == 1 and matrices.loop("columns").strides[result] != 1
    return Matrices(formula, geometry, True) if swaps else matrices


def tile_count(matrices: Matrices, rows: int, columns: int) -> int:
    down, across = ceil_div(matrices.extent("rows"), rows), ceil_div(matrices.extent("columns"), columns)
    return matrices.extent("batch") * down * across


def _threads(fragment: Fragment, tile: Tile) -> int:
    return tile.down * tile.across * fragment.lanes


def _tiles(fragment: Fragment, target: Target) -> list[Tile]:
    return [it for it in fragment.tiles if _threads(fragment, it) <= target.max_threads]


def _tile(matrices: Matrices, fragment: Fragment, target: Target) -> Tile:
    """The largest that the rows fill, and of which there are enough for the device."""
    *larger, least = _tiles(fragment, target)
    for tile, smaller in zip(larger, [*larger[1:], least]):
        is_filled = matrices.extent("rows") > smaller.rows
        if is_filled and (smaller is least or 2 * tile_count(matrices, tile.rows, tile.columns) >= _ENOUGH_GROUPS[1]):
            return tile
    return least


def _limits_loops(target: Target) -> bool:
    """Mesa's software driver ends a long loop early."""
    return target.kind == "vulkan" and not target.is_nvidia


def _splits(matrices: Matrices, tile: Tile, target: Target) -> int:
    depth, tiles = matrices.extent("depth"), tile_count(matrices, tile.rows, tile.columns)
    wanted = smallest(_ENOUGH_GROUPS[target.is_gpu] // tiles, depth // _SHORTEST_CHUNK[target.is_gpu], _MOST_SPLITS)
    return largest(1, wanted, ceil_div(depth, MAX_TURNS * tile.depth) if _limits_loops(target) else 1)


def _kernel(matrices: Matrices, tiling: Tiling, splits: bool, wide: bool) -> Kernel:
    formula, threads = matrices.formula, _threads(FRAGMENTS[tiling.fragment], tiling.tile)
    schedule = Schedule("split" if splits else "stream", False, threads, 1, 1)
    accesses = (Access("strided"),) * len(formula.slots)
    return Kernel(formula, schedule, sum(tiling.ranks[:-1]), tiling.rank("depth"), accesses, wide, tiling=tiling)


def _ranks(matrices: Matrices, least: int) -> tuple[int, ...]:
    return tuple(max(least, len(matrices.loops[axis])) for axis in AXES)


def tiled_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    matrices, (name, dtype) = _oriented(formula, geometry), fragment_for(target, factors_of(formula).dtype)
    fragment = FRAGMENTS[name]
    tile, width = _tile(matrices, fragment, target), vector_width(fragment, dtype, SUMS, "columns", target)
    factors = (_factor_vectors(matrices, part, fragment, dtype, target) for part in (LEFT, RIGHT))
    vectors = (*factors, _vectors(matrices, SUMS, "columns", width, target))
    tiling = Tiling(name, dtype, tile, matrices.swapped, _ranks(matrices, 1), vectors)
    return _kernel(matrices, tiling, _splits(matrices, tile, target) > 1, geometry.reach > NARROW_REACH)


def general_tiled_kernel(formula: Formula, geometry: Geometry, target: Target, rank: int) -> Kernel | None:
    """One that assumes nothing of extents, strides and offsets, if the formula has rows and columns."""
    if not formula.multiplies or not _is_plain(formula, geometry):
        return None
    matrices, (name, dtype) = Matrices(formula, geometry, False), fragment_for(target, factors_of(formula).dtype)
    if not (matrices.loops["rows"] and matrices.loops["columns"]):
        return None
    factors = (Vectors("depth" if target.is_gpu else axis) for axis in AXES[1:3])
    tile = _tiles(FRAGMENTS[name], target)[-2:][0]
    tiling = Tiling(name, dtype, tile, False, _ranks(matrices, rank), (*factors, Vectors("columns")))
    return _kernel(matrices, tiling, _limits_loops(target), target.kind != "vulkan")


def _why_no_vectors(matrices: Matrices, tiling: Tiling, part: int, target: Target) -> str | None:
    vectors = tiling.vectors[part]
    strides, slots = matrices.loop(vectors.axis).strides, matrices.formula.slots
    if not _stays_in_line(matrices, vectors.axis, tiling.rank(vectors.axis), vectors.width, target):
        return f"the {vectors.axis} are no multiple of {vectors.width}"
    for n in vectors.adjacent:
        if strides[n] != 1 or (target.is_gpu and not _is_aligned(matrices, part, vectors, n)):
            return f"{slots[n].name} is not contiguous and aligned along the {vectors.axis}"
    return next((f"{slots[n].name} changes along the {vectors.axis}" for n in vectors.same if strides[n]), None)


def why_tiles_invalid(kernel: Kernel, tiling: Tiling, geometry: Geometry, target: Target) -> str | None:
    if not _is_plain(kernel.formula, geometry):
        return "an operand has blocks, or strides that are no multiple of its element size"
    matrices = Matrices(kernel.formula, geometry, tiling.swapped)
    if _ranks(matrices, 1) != tuple(map(min, _ranks(matrices, 1), tiling.ranks)):
        return "the call has more axes that cannot be merged"
    if not kernel.wide and geometry.reach > NARROW_REACH:
        return "the call needs 64-bit indices"
    if _limits_loops(target) and not kernel.chunked and geometry.length > MAX_TURNS * tiling.tile.depth:
        return "the sums are too long for one workgroup"
    return next(filter(None, (_why_no_vectors(matrices, tiling, part, target) for part in (LEFT, RIGHT, SUMS))), None)


def tiled_spread(kernel: Kernel, tiling: Tiling, geometry: Geometry, target: Target) -> Spread:
    """The team is the rows of a tile, which a CPU shares out evenly."""
    matrices, tile = Matrices(kernel.formula, geometry, tiling.swapped), tiling.tile
    rows = matrices.extent("rows")
    even = round_up(ceil_div(rows, ceil_div(rows, tile.rows)), FRAGMENTS[tiling.fragment].rows)
    return Spread(tile.rows if target.is_gpu else even, _splits(matrices, tile, target) if kernel.chunked else 1)
