"""The numbers that a module's `main` takes. Stored bundles depend on their order: see docs/formats.md."""

from typing import NamedTuple

from .._devices import Target
from .._extents import ceil_div, largest, round_up, smallest
from .._problems import Problem, traits_of
from .._program import scalar_words
from .accumulating import disjoint_parts
from .attention_parameters import attention_launch, attention_parameters
from .crossed_columns import in_stretches
from .crossing import tile_extents, tile_grid
from .folded_columns import in_folds, lines_in_fold, merging_team
from .geometry import Geometry
from .gpu_spread import GPU_THREADS
from .kernel import Crossing, Kernel, Schedule, column_items, line_length, numbered_loops, row_slots, slabs_in_tile
from .product_parameters import tiled_launch, tiled_parameter_names
from .top_k_rules import block_launch
from .traffic import Spread, kept_items
from .tuples import in_tuples, unrolled_loop

# Each field of a partial result has a region of its own: four for a built-in, two for each fused reduction.
STATE_FIELDS = 4
FIELD_BYTES = 8
# However small a size limit is, a call makes no more launches than this.
MAX_LAUNCHES = 2**16


class Launch(NamedTuple):
    """`counts` are the workgroups of each dispatch and the most that one launch may take.

    Of each word only the low 32 bits count.
    """

    counts: tuple[int, ...]
    words: tuple[int, ...]
    workspace_bytes: int


def parameter_names(kernel: Kernel) -> list[str]:
    """The index parameters in order. The formula's scalars follow them."""
    if kernel.tiling:
        return tiled_parameter_names(kernel, kernel.tiling)
    if kernel.head_size:
        return attention_parameters(kernel)
    names = ["zero", "team", "rows", "slots"]
    if kernel.chunked:
        names += ["splits", "chunk"] + ["edge_chunk"] * kernel.schedule.ragged + ["length"] * kernel.schedule.flat
    if kernel.formula.accumulates:
        names += ["stretch"]
    if kernel.crossing and kernel.schedule.mode == "tiled":
        parts = ("length", "tile", "tile_inverse", "last_inverse")[: 4 if kernel.schedule.threads > 1 else 2]
        names += [f"{part}_{loop_name(loop)}" for loop in kernel.crossing.order for part in parts]
    elif kernel.schedule.loads:
        names += ["tile_rows"]
    if kernel.schedule.mode == "split":
        names += ["partials", "groups"]
    if kernel.schedule.folded:
        names += ["fold", "merging_team", "all_rows", "length"]
    if kernel.formula.tallies:
        names += ["band", "all_rows", "length"]
    loops, inner = kernel.loop_numbers(), 1 if kernel.schedule.column else -1
    slowest, across = (kernel.kept_rank, -kernel.swept_rank), 2 if kernel.formula.reduces else -kernel.swept_rank
    needed = (inner, across) if kernel.schedule.crosswise or kernel.is_gpu_band else (inner,)
    names += [f"extent_{loop_name(loop)}" for loop in loops if loop in needed or loop not in slowest]
    names += [f"{part}_{loop_name(loop)}" for loop in inverted_loops(kernel) for part in ("inverse", "shift")]
    for operand, access in enumerate(kernel.accesses):
        names.append(f"offset_{operand}")
        if access.follows is None:
            names += [f"stride_{operand}_{loop_name(loop)}" for loop in strided_loops(kernel, operand)]
        names += [f"jump_{operand}_{loop_name(loop)}_{block}" for loop, block in access.blocks]
    names += [f"stride_{operand}_unrolled" for operand in (kernel.tuples.moving if kernel.tuples else ())]
    return names


def loop_name(loop: int) -> str:
    return f"kept{loop}" if loop > 0 else f"swept{-loop}"


def inverted_loops(kernel: Kernel) -> list[int]:
    """The loops by whose extents the kernel divides with a multiplication and a shift."""
    if not kernel.inverts:
        return []
    return [loop for loop in kernel.loop_numbers() if loop not in (kernel.kept_rank, -kernel.swept_rank)]


def _inverse(kernel: Kernel, loop: int, extent: int) -> tuple[int, int]:
    """The factor and the shift that divide any number below 2^31 by the loop's count of items."""
    schedule = kernel.schedule
    if loop == (1 if schedule.column else -1) and not schedule.flat and schedule.mode != "tiled":
        rounds_up = schedule.column or (schedule.interleaved and schedule.mode != "staged")
        extent = column_items(extent, schedule) if rounds_up else largest(1, extent // schedule.width)
    shift = 31 + (extent - 1).bit_length()
    return ceil_div(1 << shift, extent), shift


def strided_loops(kernel: Kernel, operand: int) -> list[int]:
    """The loops along which the operand's stride is a run-time value."""
    access, inner = kernel.accesses[operand], 1 if kernel.schedule.column else -1
    return [
        loop
        for loop in kernel.loop_numbers()
        if (loop != inner or access.lanes in ("strided", "periodic", "crossed"))
        and (kernel.formula.reduces if loop > 0 else not access.uniform)
        and not (access.repeats and loop == -kernel.swept_rank)
    ]


def word_count(kernel: Kernel) -> int:
    indices = len(parameter_names(kernel)) * (2 if kernel.wide else 1)
    return indices + sum(scalar_words(dtype) for _, dtype in kernel.formula.scalars)


def uses_table(kernel: Kernel, target: Target) -> bool:
    """Whether the words are too many for push constants and come in a buffer. One is the first group's."""
    return word_count(kernel) >= (32 if target.kind == "vulkan" else 64)


def _geometry_parameters(kernel: Kernel, geometry: Geometry) -> dict[str, int]:
    loops, values = numbered_loops(geometry), {}
    for number in kernel.loop_numbers():
        loop, name = loops.get(number) or geometry.unit_loop(), loop_name(number)
        values[f"extent_{name}"] = loop.extent
        values[f"inverse_{name}"], values[f"shift_{name}"] = _inverse(kernel, number, loop.extent)
        for operand, (stride, jumps) in enumerate(zip(loop.strides, loop.jumps)):
            values[f"stride_{operand}_{name}"] = stride
            values |= {f"jump_{operand}_{name}_{block}": jump for block, jump in jumps}
    return values | {f"offset_{operand}": offset for operand, offset in enumerate(geometry.offsets)}


def _rows_in_tile(geometry: Geometry, schedule: Schedule, team: int) -> int:
    """Of a GPU's workgroup. A staged one takes as many as fit, unless that leaves the device unfilled."""
    batch = schedule.threads // team
    if not schedule.loads:
        return batch
    wanted, columns = largest(1, 4 * geometry.rows * team // GPU_THREADS) * batch, geometry.kept[-1].extent
    if schedule.interleaved:
        return slabs_in_tile(geometry, schedule, ceil_div(wanted, columns)) * columns
    # The last team may read beyond its row, but not beyond the tile.
    room = schedule.threads * schedule.loads * schedule.width - (team * schedule.unroll - geometry.length)
    return smallest(wanted, largest(1, room // (batch * geometry.length)) * batch)


def _words(kernel: Kernel, values: dict[str, int]) -> tuple[int, ...]:
    indices = [values[name] for name in parameter_names(kernel)]
    return tuple([word for it in indices for word in (it, it >> 32)] if kernel.wide else indices)


def _within_size_limit(problem: Problem, geometry: Geometry, groups: int, limit: int, cluster: int = 1) -> int:
    """The most workgroups of one launch."""
    if problem.size_limit is None:
        return limit
    asked = problem.size_limit * groups // (geometry.rows * geometry.length)
    return smallest(limit, round_up(largest(asked, ceil_div(groups, MAX_LAUNCHES)), cluster))


def _crossed_launch(kernel: Kernel, crossing: Crossing, geometry: Geometry, tiles: int) -> tuple[dict[str, int], int]:
    """The parameters, and the workgroups if each takes so many tiles."""
    tile, loops = tile_extents(geometry, kernel.schedule, crossing), numbered_loops(geometry)
    grid = tile_grid(geometry, tile)
    groups = ceil_div(grid.length, tiles)
    values = {"zero": 0, "team": 0, "rows": 1, "slots": grid.length, "splits": groups, "chunk": tiles}
    for loop, size in tile.items():
        name, length = loop_name(loop), (loops.get(loop) or geometry.unit_loop()).extent
        values |= {f"length_{name}": length, f"tile_{name}": size, f"tile_inverse_{name}": (2**32 - 1) // size}
        values[f"last_inverse_{name}"] = (2**32 - 1) // ((length - 1) % size + 1)
    return _geometry_parameters(kernel, grid) | values, groups


def launch_for(problem: Problem, geometry: Geometry, kernel: Kernel, spread: Spread, target: Target) -> Launch:
    limit = 65535 if target.kind == "vulkan" else 2**22
    if kernel.tiling:
        values, counts, workspace_bytes = tiled_launch(kernel, kernel.tiling, geometry, spread, target)
        return Launch((*counts, limit), _words(kernel, values), workspace_bytes)
    if kernel.head_size:
        values, counts, workspace_bytes = attention_launch(kernel, geometry, spread, target)
        return Launch((*counts, limit), _words(kernel, values), workspace_bytes)
    if kernel.crossing and kernel.schedule.mode == "tiled":
        values, groups = _crossed_launch(kernel, kernel.crossing, geometry, spread.team)
        return Launch((groups, _within_size_limit(problem, geometry, groups, limit)), _words(kernel, values), 0)
    steps = unrolled_loop(geometry, kernel.tuples.loop).strides if kernel.tuples else ()
    geometry = in_stretches(geometry, kernel.crossing) if kernel.crossing else in_tuples(geometry, kernel.tuples)
    schedule, walked = kernel.schedule, in_folds(geometry, kernel.schedule)
    rows = kept_items(walked, schedule)
    tile_rows = _rows_in_tile(geometry, schedule, spread.team) if target.is_gpu else spread.team
    tiles = ceil_div(rows, tile_rows)
    if target.is_gpu:
        slots, turn = row_slots(walked, schedule), spread.team * schedule.unroll
        team = spread.team.bit_length() - 1
    else:
        slots, turn = geometry.length, schedule.unroll * (1 if schedule.column else schedule.width)
        team = spread.team
    chunk = round_up(ceil_div(slots, spread.splits), turn)
    splits = ceil_div(slots, chunk)
    if kernel.is_crosswise_map and len(geometry.swept) == kernel.swept_rank:
        splits = round_up(splits, geometry.swept[0].extent)
    groups = tiles * splits * schedule.cluster
    if kernel.is_gpu_band:
        planes = geometry.swept[0].extent if len(geometry.swept) == kernel.swept_rank else 1
        splits = smallest(spread.splits, planes)
        groups = ceil_div(slots // planes * splits, schedule.threads)
    state_bytes = max(STATE_FIELDS, 2 * sum(map(len, kernel.formula.passes))) * FIELD_BYTES
    if traits_of(kernel.formula).kind == "top_k" and schedule.mode == "split":
        chunk, splits, groups, tiles, state_bytes = block_launch(kernel, rows, slots, spread, target)
    stretch = 0
    if kernel.formula.accumulates and not target.is_gpu:
        chunk, stretch = disjoint_parts(kernel.formula, geometry, spread.splits)
        splits = ceil_div(geometry.swept[-1].extent, stretch)
        groups = ceil_div(slots, chunk) * splits
    lines = geometry.length // line_length(geometry, schedule)
    partials = round_up(rows * splits * (schedule.width if schedule.column else 1), 16)
    values = _geometry_parameters(kernel, geometry) | {
        "zero": 0,
        "team": team,
        "rows": rows,
        "slots": slots,
        "tile_rows": tile_rows,
        "splits": splits,
        "chunk": chunk,
        "stretch": stretch,
        "edge_chunk": ceil_div(lines, splits) * 2 * schedule.width,
        "length": geometry.length,
        "partials": partials,
        "groups": groups,
        "band": geometry.band,
        "all_rows": geometry.rows,
        **{f"stride_{operand}_unrolled": step for operand, step in enumerate(steps)},
    }
    merging_groups = rows
    if schedule.folded:
        merging = merging_team(splits * lines_in_fold(geometry), schedule.threads)
        values |= {"fold": lines_in_fold(geometry), "merging_team": merging.bit_length() - 1}
        tiles = merging_groups = ceil_div(geometry.rows, schedule.threads // merging)
    words, limit = _words(kernel, values), _within_size_limit(problem, geometry, groups, limit, schedule.cluster)
    if schedule.mode != "split":
        return Launch((groups, limit), words, 0)
    counts = (groups, *[merging_groups] * schedule.merges, groups if kernel.formula.revisits else tiles, limit)
    return Launch(counts, words, partials * state_bytes)
