"""How a CPU multiplies: by panels or by dot products, which way round, and in tiles of how many rows."""

from .._devices import Target
from .._extents import ceil_div, largest, round_up, smallest
from .._problems import Formula, array_factor, factors_of
from .fragments import FRAGMENTS, Fragment, Tile, fragments_for
from .geometry import Geometry
from .product_vectors import best_vectors, factor_vectors, vector_width
from .tiling import LEFT, RIGHT, SUMS, Matrices, Part, Tiling, Vectors

# The rows of the blocks at a tile's lower edge.
LOW_BLOCK = 2
# With more rows it pays to pack the other factor, and with fewer terms adding up the lanes takes too long.
_MOST_DOTTED_ROWS, _FEWEST_DOTTED_TERMS = 24, 128
# The columns from which a few rows get a low, wide tile.
_LONG_LINE = 512
# Packing a vector takes as long as multiplying it by so many rows, if it is copied, turned or gathered.
_COPYING, _TURNING, _GATHERING = 3, 8, 80
# Lower tiles serve more threads, but pack more often. To get so many tiles, one may have so few rows.
_LOWERINGS = ((8, 48), (32, 96), (128, 160))


def narrow_block(fragment: Fragment) -> int:
    """The columns of the blocks at a tile's right edge."""
    return fragment.columns // 2 if fragment.columns > 16 else fragment.columns


def _tiling(matrices: Matrices, name: str, dtype: str, factors: tuple[Vectors, Vectors], target: Target) -> Tiling:
    """The sums are stored along the axis in which the result is contiguous."""
    parts, width = matrices.parts(), vector_width(FRAGMENTS[name], dtype, SUMS, "columns", target)
    rows, columns = (parts[SUMS].loop(it) for it in ("rows", "columns"))
    result = parts[SUMS].slots[-1]
    is_turned = rows.strides[result] == 1 != columns.strides[result] and rows.extent >= width // 4
    sums = best_vectors(parts[SUMS], "rows" if is_turned else "columns", [width], target)
    ranks = tuple(it.ranks() for it in parts)
    return Tiling(name, dtype, FRAGMENTS[name].tiles[0], matrices.swapped, ranks, (*factors, sums))


def _lies_along_depth(part: Part) -> bool:
    strides = [part.loop("depth").strides[n] for n in part.stored]
    return len(part.loops["depth"]) == 1 and 1 in strides and all(it == 0 or it == 1 for it in strides)


def _suits_dots(matrices: Matrices) -> bool:
    """Whether both factors lie along the depth, and either is thin."""
    return (
        all(map(_lies_along_depth, matrices.parts()[:SUMS]))
        and smallest(matrices.extent("rows"), matrices.extent("columns")) <= _MOST_DOTTED_ROWS
        and matrices.extent("depth") >= _FEWEST_DOTTED_TERMS
    )


def is_thin(matrices: Matrices) -> bool:
    """Whether tiles serve it even with a single row: its large factor lies along the depth, or in long lines."""
    left, right = matrices.parts()[:SUMS]
    lines = ((left, left.loop("rows")), (right, right.loop("columns")))
    is_long = any(line.extent >= _LONG_LINE and 1 in (line.strides[n] for n in part.stored) for part, line in lines)
    return _suits_dots(matrices) or (is_long and matrices.extent("depth") >= _FEWEST_DOTTED_TERMS)


def _by_dots(matrices: Matrices, name: str, dtype: str, target: Target) -> Tiling:
    left, right = (best_vectors(it, "depth", [FRAGMENTS[name].depth], target) for it in matrices.parts()[:SUMS])
    return _tiling(matrices, name, dtype, (left, right), target)


def _by_panels(matrices: Matrices, name: str, dtype: str, target: Target) -> Tiling:
    left, right = (factor_vectors(matrices.part(it), it, FRAGMENTS[name], dtype, target) for it in (LEFT, RIGHT))
    if array_factor(matrices.formula, matrices.swapped) is not None and max(matrices.part(LEFT).ranks()[1:]) > 1:
        left = Vectors("depth")  # Tables lead to its elements, whatever the strides.
    tiling, low = _tiling(matrices, name, dtype, (left, right), target), FRAGMENTS[name].tiles[1]
    # Few rows are bound by memory, which gives long lines the soonest.
    is_low = right.axis == "columns" and right.adjacent and matrices.extent("rows") <= low.rows
    return tiling._replace(tile=low) if is_low and matrices.extent("columns") >= _LONG_LINE else tiling


def _moving(vectors: Vectors, plain: str) -> int:
    return _GATHERING if not vectors.adjacent else _COPYING if vectors.axis == plain else _TURNING


def _cost(matrices: Matrices, tiling: Tiling) -> int:
    """In multiplications."""
    fragment, (left, right, sums) = FRAGMENTS[tiling.fragment], tiling.vectors
    rows, columns = matrices.extent("rows"), round_up(matrices.extent("columns"), narrow_block(fragment))
    work = (rows + ceil_div(rows, tiling.tile.rows) * _moving(right, "columns")) * columns
    if array_factor(matrices.formula, matrices.swapped) is None:
        work += rows * ceil_div(columns, tiling.tile.columns) * _moving(left, "depth")
    return work * matrices.extent("depth") + rows * columns * _moving(sums, "columns")


def cpu_tiling(formula: Formula, geometry: Geometry, target: Target) -> Tiling:
    ((name, dtype),) = fragments_for(target, factors_of(formula).dtype)
    plain, swapped = (Matrices(formula, geometry, it) for it in (False, True))
    if _suits_dots(plain):
        thin = swapped if plain.extent("columns") < plain.extent("rows") else plain
        return _by_dots(thin, f"{name} dots", dtype, target)
    first, second = (_by_panels(it, name, dtype, target) for it in (plain, swapped))
    usual, other = sorted([(plain, first), (swapped, second)], key=lambda it: it[1].vectors[SUMS].axis == "rows")
    # The other way round must be clearly better, so that open extents seldom need both kernels.
    return other[1] if 5 * _cost(*other) < 4 * _cost(*usual) else usual[1]


def cpu_tile_rows(matrices: Matrices, tiling: Tiling) -> int:
    """The rows are shared out evenly."""
    rows, across = matrices.extent("rows"), ceil_div(matrices.extent("columns"), tiling.tile.columns)
    wanted = (smallest(ceil_div(tiles, across * matrices.extent("batch")), rows // low) for tiles, low in _LOWERINGS)
    return round_up(ceil_div(rows, largest(ceil_div(rows, tiling.tile.rows), *wanted)), FRAGMENTS[tiling.fragment].rows)


def cpu_splits(matrices: Matrices, tile: Tile, tiles: int) -> int:
    """Adding up a partial sum takes as long as thousands of terms, or as hundreds that are bound by memory."""
    if tile.columns > tile.rows:  # A low tile.
        return largest(1, smallest(16 // tiles, matrices.extent("depth") // (256 * matrices.extent("rows"))))
    return largest(1, smallest(4 // tiles, matrices.extent("depth") // 4096))
