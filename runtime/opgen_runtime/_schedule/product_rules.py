"""Which products get a tile loop, with what tiles and vectors, and for which geometries such a kernel is right."""

from .._devices import Target
from .._extents import ceil_div, largest, smallest
from .._problems import Formula, factors_of
from .cpu_product_rules import cpu_splits, cpu_tile_rows, cpu_tiling, is_thin
from .fragments import FRAGMENTS, Fragment, Tile, fragments_for
from .geometry import Geometry
from .gpu_spread import MAX_TURNS
from .kernel import NARROW_REACH, Access, Kernel, Schedule, operand_blocks
from .product_vectors import best_vectors, factor_vectors, unpacks, vector_width, why_no_vectors
from .tiling import LEFT, PART_AXES, RIGHT, SUMS, Matrices, Tiling, Vectors
from .traffic import Spread

# Smaller matrices would leave most of a tile empty.
_FEWEST_SUMS = 128
# Up to this many rows, a CPU reads the other factor once for each sooner than it packs it.
_FEW_ROWS_ON_A_CPU = 3
# Tiles of up to this many rows are bound by memory.
_FEW_ROWS = 16
_MOST_SPLITS = 256
_FEWEST_LARGE_TILES = 96


def _is_plain(formula: Formula, geometry: Geometry) -> bool:
    return not any(geometry.bytewise) and not any(operand_blocks(geometry, n) for n in range(len(formula.slots)))


def is_worth_tiles(formula: Formula, geometry: Geometry, target: Target) -> bool:
    """A matrix and a vector are bound by memory, and the loops of any reduction serve them if they read it in order."""
    if not formula.multiplies or not _is_plain(formula, geometry):
        return False
    matrices, inner = Matrices(formula, geometry, False), geometry.inner(geometry.column)
    rows, columns, factors = matrices.extent("rows"), matrices.extent("columns"), matrices.parts()[:SUMS]
    # Along packed terms they would have lines of a few elements.
    if any(map(unpacks, factors)) and largest(rows, columns) >= _FEWEST_SUMS:
        return True
    if not target.is_gpu and rows * columns >= _FEWEST_SUMS and is_thin(matrices):
        return True
    if rows * columns < _FEWEST_SUMS or not (matrices.loops["rows"] and matrices.loops["columns"]):
        return False
    if smallest(rows, columns) > (1 if target.is_gpu else _FEW_ROWS_ON_A_CPU):
        return True
    return any(inner.strides[n] > 1 for it in factors for n in it.stored)


def _oriented(formula: Formula, geometry: Geometry) -> Matrices:
    """The columns are what the result is contiguous in, unless they are much the fewer."""
    matrices = Matrices(formula, geometry, False)
    rows, columns, sums = matrices.extent("rows"), matrices.extent("columns"), matrices.part(SUMS)
    if smallest(rows, columns) <= _FEW_ROWS:
        swaps = largest(columns, _FEW_ROWS) < rows
    else:
        swaps = sums.loop("rows").strides[sums.slots[-1]] == 1 != sums.loop("columns").strides[sums.slots[-1]]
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
        is_filled = matrices.extent("rows") > min(smaller.rows, tile.rows // 2)
        is_filled = is_filled and (tile.columns == smaller.columns or matrices.extent("columns") > smaller.columns)
        is_for_few_rows = 2 * smaller.rows < tile.rows
        if is_filled and (is_for_few_rows or tile_count(matrices, tile.rows, tile.columns) >= _FEWEST_LARGE_TILES):
            return tile
    return least


def _fragment(matrices: Matrices, target: Target) -> tuple[str, str]:
    """The best of which the rows fill more than a quarter, or else the last that takes the factors as they are."""
    *better, last = (found := fragments_for(target, factors_of(matrices.formula).dtype))[:-1] or found
    return next((it for it in better if 4 * matrices.extent("rows") > FRAGMENTS[it[0]].rows), last)


def _limits_loops(target: Target) -> bool:
    """Mesa's software driver ends a long loop early."""
    return target.kind == "vulkan" and not target.is_nvidia


def _splits(matrices: Matrices, tile: Tile, target: Target) -> int:
    depth, tiles = matrices.extent("depth"), tile_count(matrices, tile.rows, tile.columns)
    if not target.is_gpu:
        return cpu_splits(matrices, tile, tiles)
    # The workgroups that fill the device, and the fewest terms that are worth a tile of partial sums.
    enough, shortest = (1024, 256) if tile.rows <= _FEW_ROWS else (132, 8 * tile.rows)
    wanted = smallest(enough // tiles, depth // shortest, _MOST_SPLITS)
    return largest(1, wanted, ceil_div(depth, MAX_TURNS * tile.depth) if _limits_loops(target) else 1)


def _kernel(matrices: Matrices, tiling: Tiling, splits: bool, wide: bool) -> Kernel:
    formula, threads = matrices.formula, _threads(FRAGMENTS[tiling.fragment], tiling.tile)
    schedule = Schedule("split" if splits else "stream", False, threads, 1, 1)
    accesses = (Access("strided"),) * len(formula.slots)
    return Kernel(formula, schedule, sum(tiling.ranks[SUMS]), tiling.rank(LEFT, "depth"), accesses, wide, tiling=tiling)


def tiled_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    if not target.is_gpu:
        tiling = cpu_tiling(formula, geometry, target)
        matrices = Matrices(formula, geometry, tiling.swapped)
        return _kernel(matrices, tiling, _splits(matrices, tiling.tile, target) > 1, geometry.reach > NARROW_REACH)
    matrices = _oriented(formula, geometry)
    name, dtype = _fragment(matrices, target)
    fragment = FRAGMENTS[name]
    tile, width = _tile(matrices, fragment, target), vector_width(fragment, dtype, SUMS, "columns", target)
    parts = matrices.parts()
    factors = (factor_vectors(parts[side], side, fragment, dtype, target) for side in (LEFT, RIGHT))
    vectors = (*factors, best_vectors(parts[SUMS], "columns", [width], target))
    if any(it.packed for it in vectors) and tile.rows <= _FEW_ROWS:  # More workgroups hide the unpacking best.
        tile = tile._replace(stages=2)
    tiling = Tiling(name, dtype, tile, matrices.swapped, tuple(it.ranks() for it in parts), vectors)
    return _kernel(matrices, tiling, _splits(matrices, tile, target) > 1, geometry.reach > NARROW_REACH)


def general_tiled_kernel(formula: Formula, geometry: Geometry, target: Target, rank: int) -> Kernel | None:
    """One that assumes nothing of extents, strides and offsets, if the formula has rows and columns."""
    if not formula.multiplies or not _is_plain(formula, geometry):
        return None
    matrices = Matrices(formula, geometry, False)
    if not (matrices.loops["rows"] and matrices.loops["columns"]):
        return None
    name, dtype = fragments_for(target.plainest(), factors_of(formula).dtype)[0]
    tile = _tiles(FRAGMENTS[name], target)[-2:][0]
    ranks = tuple(tuple(max(rank, len(matrices.loops[axis])) for axis in axes) for axes in PART_AXES)
    factors = (Vectors("depth" if target.is_gpu else axes[1]) for axes in PART_AXES[:SUMS])
    tiling = Tiling(name, dtype, tile, False, ranks, (*factors, Vectors("columns")))
    return _kernel(matrices, tiling, _limits_loops(target), target.kind != "vulkan")


def why_tiles_invalid(kernel: Kernel, tiling: Tiling, geometry: Geometry, target: Target) -> str | None:
    if not kernel.runs_on(target):
        return "the device lacks its matrix instructions"
    if not _is_plain(kernel.formula, geometry):
        return "an operand has blocks, or strides that are no multiple of its element size"
    parts = Matrices(kernel.formula, geometry, tiling.swapped).parts()
    if any(needed > rank for part, ranks in zip(parts, tiling.ranks) for needed, rank in zip(part.ranks(), ranks)):
        return "the call has more axes that cannot be merged"
    if not kernel.wide and geometry.reach > NARROW_REACH:
        return "the call needs 64-bit indices"
    if _limits_loops(target) and not kernel.chunked and geometry.length > MAX_TURNS * tiling.tile.depth:
        return "the sums are too long for one workgroup"
    for number, (part, vectors) in enumerate(zip(parts, tiling.vectors)):
        if reason := why_no_vectors(part, vectors, tiling.rank(number, vectors.axis), target):
            return reason
    return None


def tiled_spread(kernel: Kernel, tiling: Tiling, geometry: Geometry, target: Target) -> Spread:
    """The team is the rows of a tile."""
    matrices, tile = Matrices(kernel.formula, geometry, tiling.swapped), tiling.tile
    rows = tile.rows if target.is_gpu else cpu_tile_rows(matrices, tiling)
    return Spread(rows, _splits(matrices, tile, target) if kernel.chunked else 1)
