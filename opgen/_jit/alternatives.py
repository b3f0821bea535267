"""The schedules that are worth timing for a problem, all of them correct for it."""

import itertools
from collections.abc import Iterator

from opgen_runtime._devices import Target
from opgen_runtime._launch import Choice
from opgen_runtime._plan import (
    MAX_TURNS,
    STAGED_UNROLLS,
    Formula,
    Geometry,
    Kernel,
    Mode,
    Schedule,
    default_kernel,
    default_schedule,
    default_spread,
    kernel_for,
    max_row_threads,
    misfit,
    row_slots,
)

# A GPU thread that holds more elements than this spills, or leaves the device nearly empty.
MAX_HELD = 64


def _schedules(formula: Formula, default: Schedule, target: Target) -> Iterator[Schedule]:
    modes: list[Mode] = ["stream", "split"] if formula.reduces else ["stream"]
    if default.mode == "staged":
        modes = ["staged"]
    elif formula.revisits and target.is_gpu and formula.family != "scan":
        modes.append("resident")
    threads = {min(count, target.max_threads) for count in (128, 256, 512, 1024)}
    if not formula.revisits or default.mode == "staged":
        threads = {count for count in threads if count <= 256}
    unrolls = {default.unroll, *(STAGED_UNROLLS if default.mode == "staged" else (1, 2, 4, 8))}
    if default.mode == "resident" and default.column and not target.is_gpu:
        unrolls.remove(default.unroll)  # There it is a length, and no loop is unrolled so far.
    yield default
    for mode, count, unroll in itertools.product(modes, sorted(threads), sorted(unrolls)):
        if not target.is_gpu or unroll * default.width <= MAX_HELD or mode == "staged":
            yield default._replace(mode=mode, threads=count, unroll=unroll)


def _choices(kernel: Kernel, geometry: Geometry, target: Target) -> Iterator[Choice]:
    schedule, default = kernel.schedule, default_spread(kernel, geometry, target)
    if schedule.mode in ("resident", "staged") and target.is_gpu:
        yield Choice(kernel, default, target)
        return
    spreads = [default]
    for factor in (0.25, 0.5, 2, 4):
        if kernel.formula.reduces:
            spreads.append(default._replace(team=int(default.team * factor)))
        if kernel.chunked:
            spreads.append(default._replace(splits=int(default.splits * factor)))
    for spread in spreads:
        turns = row_slots(geometry, schedule) / max(1, spread.team * spread.splits * schedule.unroll)
        if min(spread) >= 1 and (
            not target.is_gpu or (spread.team <= max_row_threads(schedule, target) and turns <= MAX_TURNS)
        ):
            yield Choice(kernel, spread, target)


def candidates(formula: Formula, geometry: Geometry, target: Target) -> list[Choice]:
    """The default comes first."""
    if formula.family == "top_k":
        kernel = default_kernel(formula, geometry, target)
        return [Choice(kernel, default_spread(kernel, geometry, target), target)]
    schedules = _schedules(formula, default_schedule(formula, geometry, target), target)
    kernels = (kernel_for(formula, geometry, schedule, target) for schedule in schedules)
    fitting = (kernel for kernel in kernels if misfit(kernel, geometry, target) is None)
    return list(dict.fromkeys(choice for kernel in fitting for choice in _choices(kernel, geometry, target)))
