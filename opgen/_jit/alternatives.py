"""The schedules that are worth timing for a problem, all of them correct for it."""

import itertools
from collections.abc import Iterator

from opgen_runtime._devices import Target
from opgen_runtime._extents import ceil_div
from opgen_runtime._launch import Choice
from opgen_runtime._problems import Formula, traits_of
from opgen_runtime._schedule import (
    ACCESS_BYTES,
    CLUSTERS,
    MAX_TURNS,
    Geometry,
    Kernel,
    Mode,
    Schedule,
    Spread,
    default_kernel,
    default_schedule,
    default_spread,
    kernel_for,
    max_row_threads,
    min_row_threads,
    rival_kernels,
    row_slots,
    why_invalid,
    widest_element,
)

# A GPU thread that holds more elements than this spills, or leaves the device nearly empty.
MAX_HELD = 64
_THREADS = (128, 256, 512, 1024)
_UNROLLS = (1, 2, 4, 8)


def _may_hold_rows(formula: Formula) -> bool:
    return formula.revisits and traits_of(formula).kind == "nest"


def _modes(formula: Formula, target: Target) -> list[Mode]:
    if not formula.reduces:
        return ["stream"]
    return ["stream", "split", "resident"] if _may_hold_rows(formula) else ["stream", "split"]


def _schedules(formula: Formula, default: Schedule, target: Target) -> Iterator[Schedule]:
    is_staged = default.mode == "staged"
    modes = [default.mode] if is_staged else [it for it in _modes(formula, target) if target.is_gpu or it != "resident"]
    threads = {min(count, target.max_threads) for count in _THREADS}
    if not formula.revisits or is_staged:
        threads = {count for count in threads if count <= 256}
    unrolls = {default.unroll, *(() if is_staged else _UNROLLS)}
    if default.mode == "resident" and default.column and not target.is_gpu:
        unrolls.remove(default.unroll)  # There it is a length, and no loop is unrolled so far.
    yield default
    for mode, count, unroll in itertools.product(modes, sorted(threads), sorted(unrolls)):
        if not target.is_gpu or unroll * default.width <= MAX_HELD or is_staged:
            plain = default._replace(mode=mode, threads=count, unroll=unroll, cluster=1, merges=False, folded=False)
            plain = plain._replace(bounded=default.bounded and mode == "stream")
            yield plain
            if default.folded and mode == "split":
                yield plain._replace(merges=default.merges, folded=True)
            if _may_merge(formula, plain, target) and count == 256:
                yield plain._replace(merges=True)
            if _may_cluster(formula, plain, target) and count >= 256 and unroll >= 4:
                yield plain._replace(cluster=CLUSTERS[-1])
    if default.crosswise:
        yield default._replace(crosswise=False)
    if default.windows and target.is_gpu:
        yield default._replace(windows=False)
    if is_staged:
        yield from (
            default._replace(loads=it) for it in range(2, default.loads, 2) if it * default.width >= default.unroll
        )
    if target.is_gpu and default.column and default.width <= 2 and traits_of(formula).kind == "nest":
        interleaved = default._replace(interleaved=True, lockstep=False, crosswise=False)
        yield interleaved._replace(width=4, unroll=min(8, default.unroll))


def _may_merge(formula: Formula, schedule: Schedule, target: Target) -> bool:
    is_plain = schedule.column and not (schedule.solo or schedule.interleaved or schedule.crosswise)
    return target.is_gpu and _may_hold_rows(formula) and schedule.mode == "split" and is_plain


def _may_cluster(formula: Formula, schedule: Schedule, target: Target) -> bool:
    is_plain = _may_hold_rows(formula) and not formula.tallies
    return target.has_clusters and is_plain and schedule.mode in ("stream", "resident") and not schedule.solo


def _is_well_formed(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> bool:
    """Whether its fields have values that kernels are made for, and that go together."""
    mode, column, threads, width, unroll, ragged, solo, flat, lockstep, interleaved, cluster, loads, *_ = schedule
    is_staged = mode == "staged" and target.is_gpu and formula.reduces and not column and not ragged
    if not (mode in _modes(formula, target) or is_staged) or unroll not in range(1, MAX_HELD + 1):
        return False
    if not target.is_gpu:
        plain = Schedule(mode, column, 1, width, unroll, flat=flat and not formula.reduces)
        is_plain = schedule in (plain, plain._replace(windows=not flat)) and width in (8, 16, 32, 64)
        return is_plain and (column == geometry.column or (column and formula.reduces))
    may_double = not (formula.reduces or ragged) and traits_of(formula).is_costly and len(geometry.swept) > 1
    folded = Schedule("split", True, threads, width, unroll, merges=formula.revisits, folded=True)
    banded = Schedule("stream", False, threads, width, unroll, windows=True)
    bounded = Schedule("stream", True, threads, width, unroll, solo=solo, bounded=True)
    most_bytes = ACCESS_BYTES * (2 if may_double or schedule.bounded else 1)
    return (
        (column or (is_staged and interleaved)) == geometry.column
        and threads in {min(count, target.max_threads) for count in _THREADS}
        and width in (1, 2, 4, 8, 16)
        and ((interleaved and not is_staged) or width * widest_element(formula, geometry) <= most_bytes)
        and (not ragged or (width > 1 and not column and not interleaved))
        and (not flat or (ragged and not formula.reduces))
        and (column or not (solo or lockstep or (interleaved and not loads and formula.reduces)))
        and (not schedule.crosswise or ((column or not formula.reduces) and not interleaved and not flat))
        and (not schedule.merges or _may_merge(formula, schedule, target))
        and (not schedule.folded or (schedule == folded and width > 1))
        and (not schedule.windows or (schedule == banded and not formula.reduces and len(geometry.swept) > 1))
        and (not schedule.bounded or schedule == bounded)
        and cluster in (CLUSTERS if _may_cluster(formula, schedule, target) else [1])
        and (not loads or (is_staged and loads in range(ceil_div(unroll, width), 9)))
    )


def _is_safe(kernel: Kernel, geometry: Geometry, spread: Spread, target: Target) -> bool:
    schedule, (team, splits) = kernel.schedule, spread
    if min(spread) < 1 or (splits > 1 and not kernel.chunked):
        return False
    if not target.is_gpu:
        return True
    if schedule.mode in ("resident", "staged"):
        return spread == default_spread(kernel, geometry, target)
    turns = row_slots(geometry, schedule) / (team * schedule.cluster * splits * schedule.unroll)
    least = min_row_threads(schedule) if kernel.formula.reduces else schedule.threads
    return team.bit_count() == 1 and least <= team <= max_row_threads(schedule, target) and turns <= MAX_TURNS


def _choices(kernel: Kernel, geometry: Geometry, target: Target) -> Iterator[Choice]:
    default = default_spread(kernel, geometry, target)
    spreads = [default]
    for factor in (0.25, 0.5, 2, 4):
        if kernel.formula.reduces:
            spreads.append(default._replace(team=int(default.team * factor)))
        spreads.append(default._replace(splits=int(default.splits * factor)))
    return (Choice(kernel, it, target) for it in spreads if _is_safe(kernel, geometry, it, target))


def _rearranges(kernel: Kernel) -> bool:
    """Such a kernel does not follow from its schedule, so only the rules' own is tried."""
    return bool(kernel.crossing or kernel.tuples)


def _with_other_splits(kernel: Kernel, geometry: Geometry, target: Target) -> list[Choice]:
    """Only NVIDIA's chips are known to run loops of any length."""
    default = default_spread(kernel, geometry, target)
    is_free = kernel.chunked and target.is_nvidia and (kernel.tiling or kernel.head_size)
    others = (it for it in (default.splits // 2, default.splits * 2) if is_free and it > 1)
    return [Choice(kernel, default._replace(splits=it), target) for it in (default.splits, *others)]


def tile_name(kernel: Kernel) -> str:
    """What tells apart the kernels of a product that have one schedule."""
    return f"{kernel.tiling.fragment} {'x'.join(map(str, kernel.tiling.tile))}" if kernel.tiling else kernel.fragment


def checked_choice(
    formula: Formula, geometry: Geometry, schedule: Schedule, spread: Spread, target: Target, tile: object = ""
) -> Choice | None:
    """None unless it is right for the problem. It need not be among the candidates, which follow the rules."""
    is_special = traits_of(formula).kind != "nest" or formula.tallies or formula.multiplies
    if is_special or (_rearranges(usual := default_kernel(formula, geometry, target)) and schedule == usual.schedule):
        picked = (it for it in candidates(formula, geometry, target) if it.kernel.schedule == schedule)
        return next((it for it in picked if it.spread == spread and tile_name(it.kernel) == tile), None)
    if not _is_well_formed(formula, geometry, schedule, target):
        return None
    kernel = kernel_for(formula, geometry, schedule, target)
    is_right = not why_invalid(kernel, geometry, target) and _is_safe(kernel, geometry, spread, target)
    return Choice(kernel, spread, target) if is_right else None


def candidates(formula: Formula, geometry: Geometry, target: Target) -> list[Choice]:
    """The default comes first."""
    if traits_of(formula).kind in ("top_k", "attention") or formula.multiplies:
        rivals = rival_kernels(formula, geometry, target)
        return [choice for it in rivals for choice in _with_other_splits(it, geometry, target)]
    usual = default_kernel(formula, geometry, target)
    default = Choice(usual, default_spread(usual, geometry, target), target)
    schedules = _schedules(formula, default_schedule(formula, geometry, target), target)
    kernels = (kernel_for(formula, geometry, schedule, target) for schedule in schedules)
    fitting = (kernel for kernel in kernels if why_invalid(kernel, geometry, target) is None)
    choices = list(dict.fromkeys(choice for kernel in fitting for choice in _choices(kernel, geometry, target)))
    return [default, *(it for it in choices if it.kernel.schedule != usual.schedule)] if _rearranges(usual) else choices
