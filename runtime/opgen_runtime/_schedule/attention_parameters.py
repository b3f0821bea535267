"""The numbers that an attention kernel takes, and its workgroups."""

from .._devices import Target
from .._extents import ceil_div, power_of_two, round_up, smallest
from .._problems import ATTENDED, KEYS, MASK, MIXTURES, QUERIES
from .attention_rules import computing_size, sets_and_rows, unit_tile
from .geometry import Geometry
from .kernel import Kernel
from .traffic import Spread

# The elements of a row that one thread merges from the chunks.
MERGED_ELEMENTS = 4


def _strides(kernel: Kernel, operand: int) -> list[int]:
    """The loops, numbered as a Kernel's, along which the operand's stride is a run-time value."""
    access = kernel.accesses[operand]
    is_shared = operand in (KEYS, ATTENDED) or access.uniform
    loops = [*range(kernel.kept_rank, 2 if is_shared else 0, -1), *[-3] * (operand not in (QUERIES, MIXTURES))]
    is_gathered = access.lanes == "strided" and operand != MASK
    return loops + [-2 if operand in (QUERIES, KEYS) else -1] * is_gathered


def stride_name(operand: int, loop: int) -> str:
    return f"stride_{operand}_{'kept' if loop > 0 else 'swept'}{abs(loop)}"


def attention_parameters(kernel: Kernel) -> list[str]:
    names = ["zero", "team", "rows", "tiles", "units", "keys", "depth", "value_depth"]
    names += ["splits", "chunk", "all_rows", "merging_team"] * (kernel.schedule.mode == "split")
    names += [f"extent_kept{loop}" for loop in (*range(kernel.kept_rank - 1, 2, -1), 1)]
    for operand in range(len(kernel.accesses)):
        names += [f"offset_{operand}", *(stride_name(operand, loop) for loop in _strides(kernel, operand))]
    return names


def attention_launch(
    kernel: Kernel, geometry: Geometry, spread: Spread, target: Target
) -> tuple[dict[str, int], tuple[int, ...], int]:
    """The parameters by name, the workgroups of each dispatch, and the bytes of the workspace."""
    (sets, rows), schedule = sets_and_rows(geometry), kernel.schedule
    (keys, depth, value_depth), (tile_rows, turn) = (
        (it.extent for it in geometry.swept),
        unit_tile(kernel, spread.team, target),
    )
    chunk, tiles = round_up(ceil_div(keys, spread.splits), turn), ceil_div(rows, tile_rows)
    splits = ceil_div(keys, chunk) if schedule.mode == "split" else 1
    units, merging = sets * tiles * splits, smallest(target.lanes, power_of_two(splits))
    values = {"zero": 0, "team": spread.team.bit_length() - 1, "rows": rows, "tiles": tiles, "units": units}
    values |= {"keys": keys, "depth": depth, "value_depth": value_depth, "splits": splits}
    values["chunk"] = turn if target.is_gpu else chunk  # From the first key of one split to that of the next.
    values |= {"all_rows": geometry.rows, "merging_team": merging.bit_length() - 1}
    values |= {f"offset_{operand}": it for operand, it in enumerate(geometry.offsets)}
    kept = [geometry.unit_loop()] * (kernel.kept_rank - len(geometry.kept)) + [*geometry.kept]
    for number, loop in zip(kernel.loop_numbers(), [*kept, *geometry.swept]):
        values |= {stride_name(operand, number): it for operand, it in enumerate(loop.strides)}
        values[f"extent_kept{number}"] = loop.extent
    is_by_subgroups = target.is_gpu and not kernel.fragment
    groups = ceil_div(units, schedule.threads // target.lanes) if is_by_subgroups else units
    if schedule.mode != "split":
        return values, (groups,), 0
    pieces = geometry.rows * (kernel.head_size // MERGED_ELEMENTS)
    mergers = ceil_div(pieces * merging, schedule.threads) if target.is_gpu else geometry.rows
    state_bytes = (kernel.head_size + 2) * computing_size(kernel.formula)
    return values, (groups, mergers), geometry.rows * splits * state_bytes
