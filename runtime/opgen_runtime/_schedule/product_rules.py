"""Which products get a tile loop, with what tiles and vectors, and for which geometries such a kernel is right."""

from collections.abc import Iterator

from .._devices import Target
from .._extents import ceil_div, largest, smallest
from .._problems import Formula, factors_of
from .cpu_product_rules import cpu_splits, cpu_tile_rows, cpu_tiling, is_thin
from .fragments import FRAGMENTS, Tile, fragments_for
from .geometry import Geometry
from .gpu_product_rules import fitting_tiles, gpu_splits, gpu_tilings, tile_count, tile_threads
from .gpu_spread import MAX_TURNS
from .kernel import NARROW_REACH, Access, Kernel, Schedule, operand_blocks
from .product_vectors import unpacks, why_no_vectors
from .tiling import LEFT, PART_AXES, SUMS, Matrices, Tiling, Vectors
from .traffic import Spread

# Smaller matrices would leave most of a tile empty.
_FEWEST_SUMS = 128
# Up to this many rows, a CPU reads the other factor once for each sooner than it packs it.
_FEW_ROWS_ON_A_CPU = 3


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


def _limits_loops(target: Target) -> bool:
    """Mesa's software driver ends a long loop early."""
    return target.kind == "vulkan" and not target.is_nvidia


def _splits(matrices: Matrices, tile: Tile, target: Target) -> int:
    depth, tiles = matrices.extent("depth"), tile_count(matrices, tile.rows, tile.columns)
    if not target.is_gpu:
        return cpu_splits(matrices, tile, tiles)
    return largest(gpu_splits(matrices, tile), ceil_div(depth, MAX_TURNS * tile.depth) if _limits_loops(target) else 1)


def _kernel(matrices: Matrices, tiling: Tiling, splits: bool, wide: bool) -> Kernel:
    formula, threads = matrices.formula, tile_threads(FRAGMENTS[tiling.fragment], tiling.tile)
    schedule = Schedule("split" if splits else "stream", False, threads, 1, 1)
    accesses = (Access("strided"),) * len(formula.slots)
    return Kernel(formula, schedule, sum(tiling.ranks[SUMS]), tiling.rank(LEFT, "depth"), accesses, wide, tiling=tiling)


def tiled_kernels(formula: Formula, geometry: Geometry, target: Target) -> Iterator[Kernel]:
    """Those that are worth timing, the default first."""
    if not _is_plain(formula, geometry):
        return
    for tiling in gpu_tilings(formula, geometry, target) if target.is_gpu else [cpu_tiling(formula, geometry, target)]:
        matrices = Matrices(formula, geometry, tiling.swapped)
        yield _kernel(matrices, tiling, _splits(matrices, tiling.tile, target) > 1, geometry.reach > NARROW_REACH)


def general_tiled_kernel(formula: Formula, geometry: Geometry, target: Target, rank: int) -> Kernel | None:
    """One that assumes nothing of extents, strides and offsets, if the formula has rows and columns."""
    if not formula.multiplies or not _is_plain(formula, geometry):
        return None
    matrices = Matrices(formula, geometry, False)
    if not (matrices.loops["rows"] and matrices.loops["columns"]):
        return None
    name, dtype = fragments_for(target.plainest(), factors_of(formula).dtype)[0]
    tile = fitting_tiles(FRAGMENTS[name], target)[-2:][0]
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
