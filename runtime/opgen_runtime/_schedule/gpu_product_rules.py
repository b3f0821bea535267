"""How a GPU multiplies: which way round, with which fragment, in what tiles, and in how many parts of each sum."""

from collections.abc import Iterator

from .._devices import Target
from .._extents import ceil_div, is_symbolic, largest, round_up, smallest
from .._problems import Formula, factors_of
from .fragments import DEEPER_TILES, FRAGMENTS, UNIT_BYTES, Fragment, Tile, fragments_for
from .geometry import Geometry
from .gpu_spread import MULTIPROCESSORS
from .kernel import itemsize
from .product_vectors import best_vectors, factor_vectors, unpacks, vector_width
from .tiling import LEFT, RIGHT, SUMS, Matrices, Part, Tiling, Vectors

# Tiles of up to this many rows are bound by memory.
_FEW_ROWS = 16
_MOST_SPLITS, _EVENING_SPLITS = 256, 4
# The workgroup memory of each multiprocessor.
_HOPPER_BYTES = 227 << 10
_FEWEST_LARGE_TILES = 96
# With fewer terms, too few subgroups can share a sum.
_FEWEST_DIRECT_TERMS = 512
# The units of the wide factor that a lane of a direct kernel loads before it waits, and half as many if it unpacks.
_LOADS = 8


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


def tile_threads(fragment: Fragment, tile: Tile) -> int:
    return tile.down * tile.across * tile.deep * fragment.lanes


def fitting_tiles(fragment: Fragment, target: Target) -> list[Tile]:
    return [it for it in fragment.tiles if tile_threads(fragment, it) <= target.max_threads]


def _is_unevenly_unpacked(matrices: Matrices, rows: int, columns: int) -> bool:
    """Unpacking is bound by its instructions, so the multiprocessors that have a tile more than others set the time."""
    tiles = tile_count(matrices, rows, columns)
    if is_symbolic(tiles * matrices.extent("depth")) or not unpacks(matrices.part(RIGHT)):
        return False
    is_uneven = 5 * round_up(tiles, MULTIPROCESSORS) > 6 * tiles > 6 * MULTIPROCESSORS
    return is_uneven and matrices.extent("depth") >= 2048 * _EVENING_SPLITS


def gpu_splits(matrices: Matrices, tile: Tile) -> int:
    # The workgroups that fill the device, and the fewest terms that are worth a tile of partial sums.
    if not tile.stages:
        enough, shortest = MULTIPROCESSORS, 2 * tile.depth
        if _is_unevenly_unpacked(matrices, tile.rows, tile.columns):
            return _EVENING_SPLITS
    elif tile.rows <= _FEW_ROWS and tile.stages == 1:
        # On Vulkan a second dispatch costs as much as reading 20 MB.
        enough, shortest = _FEWEST_LARGE_TILES if tile.depth > 128 else 7 * MULTIPROCESSORS // 2, 4 * tile.depth
    else:
        enough, shortest = (1024, 256) if tile.rows <= _FEW_ROWS else (MULTIPROCESSORS, 8 * tile.rows)
    tiles = tile_count(matrices, tile.rows, tile.columns)
    return largest(1, smallest(enough // tiles, matrices.extent("depth") // shortest, _MOST_SPLITS))


def _hopper_cycles(matrices: Matrices, tile: Tile) -> int:
    """An estimate for the busiest multiprocessor, which is either never idle or waits for each round of workgroups.

    A turn takes the tensor cores' time in part, and that of the L2 cache. With three stages it waits for its own
    instructions, and with more only for memory. Nothing hides a workgroup's start and its stores but another one.
    """
    splits, area, edge = gpu_splits(matrices, tile), tile.rows * tile.columns, tile.rows + tile.columns
    each = ceil_div(tile_count(matrices, tile.rows, tile.columns) * splits, MULTIPROCESSORS)
    rounds = ceil_div(each, _HOPPER_BYTES // (2 * edge * tile.depth * tile.stages + 2048))
    turns, turn = ceil_div(matrices.extent("depth"), tile.depth * splits), area // 53 + 2 * edge
    alone = turn + 400 if tile.stages <= 3 else max(turn, 1000 // (tile.stages - 2))
    busy, waiting = each * (turns * turn + area // 16) + 2000, rounds * (turns * alone + area // 8 + 2000)
    return largest(busy, waiting) + smallest(splits - 1, 1) * (5000 + area // 2)


def _staged_tile(matrices: Matrices, fragment: Fragment, target: Target) -> Tile:
    """The largest that the rows fill, and of which there are enough for the device."""
    *larger, least = tiles = fitting_tiles(fragment, target)
    # Export asks only to tell its samples apart, and estimates in several open extents would take it seconds.
    if fragment.instruction == "wgmma" and not any(is_symbolic(matrices.extent(it)) for it in ("columns", "depth")):
        return min(tiles, key=lambda it: _hopper_cycles(matrices, it))
    # A lone workgroup on cooperative matrices spends most of a turn waiting for its loads.
    enough = MULTIPROCESSORS + 1 if fragment.instruction == "cooperative" else _FEWEST_LARGE_TILES
    for tile, smaller in zip(larger, [*larger[1:], least]):
        is_filled = matrices.extent("rows") > min(smaller.rows, tile.rows // 2)
        is_filled = is_filled and (tile.columns == smaller.columns or matrices.extent("columns") > smaller.columns)
        is_for_few_rows = 2 * smaller.rows < tile.rows
        if is_filled and (is_for_few_rows or tile_count(matrices, tile.rows, tile.columns) >= enough):
            return tile
    return least


def _fragment(matrices: Matrices, target: Target) -> tuple[str, str]:
    """The best of which the rows fill more than a quarter, or else the last that takes the factors as they are."""
    *better, last = (found := fragments_for(target, factors_of(matrices.formula).dtype))[:-1] or found
    return next((it for it in better if 4 * matrices.extent("rows") > FRAGMENTS[it[0]].rows), last)


def _tiling(matrices: Matrices, name: str, dtype: str, tile: Tile, vectors: tuple[Vectors, ...]) -> Tiling:
    return Tiling(name, dtype, tile, matrices.swapped, tuple(it.ranks() for it in matrices.parts()), vectors)


def _sum_vectors(sums: Part, fragment: Fragment, right: Vectors, dtype: str, target: Target) -> Vectors:
    """NVIDIA's lanes can have twice as many neighbours, which fills a unit with results of 16 bits."""
    width = vector_width(fragment, dtype, SUMS, "columns", target)
    usual = best_vectors(sums, "columns", [width, width // 2], target)
    is_narrow = all(itemsize(sums.formula, n) <= 2 for n in usual.adjacent)
    if fragment.instruction not in ("mma.sync", "wgmma") or right.axis != "depth" or not is_narrow:
        return usual
    wide = best_vectors(sums, "columns", [2 * width], target)
    return wide if wide._replace(width=width) == usual else usual


def _deepened(matrices: Matrices, name: str, tile: Tile) -> Tile:
    """Where a few rows make few tiles, but too many to split, each must have still more loads in flight."""
    if (deeper := DEEPER_TILES.get((name, tile))) is None:
        return tile
    tiles = tile_count(matrices, tile.rows, tile.columns)
    is_scarce = tile.rows <= _FEW_ROWS and _FEWEST_LARGE_TILES <= tiles < 4 * MULTIPROCESSORS
    return deeper._replace(depth=2 * deeper.depth) if is_scarce else deeper


def _staged_tilings(matrices: Matrices, name: str, dtype: str, target: Target) -> Iterator[Tiling]:
    fragment, parts = FRAGMENTS[name], matrices.parts()
    left, right = (factor_vectors(parts[side], side, fragment, dtype, target) for side in (LEFT, RIGHT))
    vectors = left, right, _sum_vectors(parts[SUMS], fragment, right, dtype, target)
    best = _staged_tile(matrices, fragment, target)
    # More workgroups hide the unpacking best.
    is_unpacking = any(it.packed for it in vectors) and best.rows <= _FEW_ROWS
    if all(len(part.slots) == 1 and it.adjacent and it.width == 8 for part, it in zip(parts, (left, right))):
        best = _deepened(matrices, name, best)
    yield _tiling(matrices, name, dtype, best._replace(stages=2) if is_unpacking else best, vectors)
    for tile in fitting_tiles(fragment, target):
        if tile != best and (tile.rows > _FEW_ROWS) == (matrices.extent("rows") > _FEW_ROWS):
            yield _tiling(matrices, name, dtype, tile, vectors)


def lane_terms(vectors: Vectors) -> int:
    """The neighbouring terms that a lane of a direct kernel takes at once, given the vectors of its wide factor."""
    return max(8, vectors.width if vectors.axis == "depth" else 1)


def _terms_in_a_unit(part: Part, vectors: Vectors) -> int:
    """Of the operand that carries the traffic."""
    sizes = [itemsize(part.formula, n) for n in vectors.packed or vectors.adjacent]
    return min(32, max(8, UNIT_BYTES * vectors.inner // min(sizes, default=2)))


def _direct_vectors(part: Part, fragment: Fragment, dtype: str, target: Target) -> Vectors:
    usual = factor_vectors(part, RIGHT, fragment._replace(turns=True), dtype, target)
    wide = best_vectors(part, "depth", [_terms_in_a_unit(part, usual)], target)
    return wide if wide._replace(width=usual.width) == usual else usual


def _direct_tilings(matrices: Matrices, name: str, dtype: str, target: Target) -> Iterator[Tiling]:
    """The narrow factor is read again for each tile, so more rows get more columns."""
    fragment, (left, right, _) = FRAGMENTS[name], matrices.parts()
    lines, wide = fragment.columns, _direct_vectors(right, fragment, dtype, target)
    vectors = factor_vectors(left, LEFT, fragment._replace(turns=False), dtype, target), wide, Vectors("columns")
    rows, terms = lines if matrices.extent("rows") <= lines else _FEW_ROWS, lane_terms(wide)

    def tiling(columns: int, across: int = 1, doublings: int = 0) -> Tiling:
        steps = min(4, _LOADS * lines // columns // (2 if terms > 8 else 1))
        turn, tiles = steps * terms * fragment.lanes // lines, tile_count(matrices, rows, columns)
        # As many subgroups as can all be resident.
        resident = MULTIPROCESSORS * (24 if (rows, columns, terms) == (8, 16, 8) else 16)
        deep = 16 if tiles <= MULTIPROCESSORS else 8 if 8 * tiles <= resident else 4
        if terms > 8 and tiles >= 8 * MULTIPROCESSORS:
            deep = 2
        elif _is_unevenly_unpacked(matrices, rows, columns * across):
            deep = 4
        while deep > 2 and deep * turn >= 2 * matrices.extent("depth"):
            deep //= 2
        # The sums of all subgroups must fit the workgroup's memory.
        room = (96 << 10 if target.is_nvidia else 64 << 10) // (4 * rows * (columns * across + 4))
        deep = min(int(deep * 2**doublings), 512 // fragment.lanes // across, 1 << room.bit_length() - 1)
        return _tiling(matrices, name, dtype, Tile(rows, columns * across, deep * turn, 1, across, 0, deep), vectors)

    if wide.axis == "depth":
        is_wider = rows > 8 or (terms > 8 and tile_count(matrices, rows, 32) >= 8 * MULTIPROCESSORS)
        shapes = [(32, 1), (16, 1)] if is_wider else [(16, 1), (32, 1)]
    else:  # Memory gives long lines the soonest.
        shapes = [(8 * lines, 4), (8 * lines, 1), (4 * lines, 1)]
        enough = 8 * MULTIPROCESSORS, _FEWEST_LARGE_TILES
        first = next((n for n, it in enumerate(enough) if tile_count(matrices, rows, 8 * lines) >= it), 2)
        shapes = shapes[first:] + shapes[:first]
    yield from (tiling(*it) for it in shapes)
    yield from (tiling(*shapes[0], it) for it in (1, -1))


def gpu_tilings(formula: Formula, geometry: Geometry, target: Target) -> Iterator[Tiling]:
    """Those that are worth timing, the default first."""
    matrices = _oriented(formula, geometry)
    name, dtype = _fragment(matrices, target)
    fragment = FRAGMENTS[name]
    takes_registers = fragment.instruction in ("mma.sync", "mfma", "wmma") and fragment.repeats == 1
    if takes_registers and matrices.extent("rows") <= _FEW_ROWS and matrices.extent("depth") >= _FEWEST_DIRECT_TERMS:
        yield from _direct_tilings(matrices, name, dtype, target)
    yield from _staged_tilings(matrices, name, dtype, target)
    if fragment.instruction == "wgmma":
        yield next(_staged_tilings(matrices, "mma.sync", dtype, target))
