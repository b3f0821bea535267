"""Operands whose elements take turns in memory, as the halves of rotated pairs or an image's channels do.

Their tuples are moved as whole vectors, and taken apart in registers. All other rules and the launch see a geometry in
which a tuple is one element, and which lacks the short loop that the kernel unrolls.
"""

import collections
import math

from .._devices import Target
from .._extents import example
from .._problems import Formula, traits_of
from .cpu_rules import cpu_schedule, has_taps
from .fitting import kernel_for
from .geometry import Geometry, Loop
from .gpu_revisit_rules import revisiting_schedule
from .gpu_spread import ACCESS_BYTES, split_if_few, widest_element
from .kernel import Kernel, Member, Schedule, Tuples, is_plain, itemsize
from .validity import why_loops_invalid

_SIZES = (2, 3, 4)
_SHORTEST_LINE = 8


def unrolled_loop(geometry: Geometry, number: int) -> Loop:
    return geometry.swept[number] if number else geometry.unit_loop()


def _without(geometry: Geometry, number: int) -> Geometry:
    loops = enumerate(geometry.swept, -len(geometry.swept))
    return geometry._replace(swept=tuple(it for own, it in loops if own != number))


def in_tuples(geometry: Geometry, tuples: Tuples | None) -> Geometry:
    """A member starts where its first tuple does, and its stride along the line counts tuples."""
    if tuples is None:
        return geometry
    *outer, line = _without(geometry, tuples.loop).swept
    firsts = {it.operand: it.first for it in tuples.members}
    line = line._replace(strides=tuple(1 if n in firsts else it for n, it in enumerate(line.strides)))
    offsets = tuple(it - firsts.get(n, 0) for n, it in enumerate(geometry.offsets))
    return geometry._replace(swept=(*outer, line), offsets=offsets, column=False)


def _strides(geometry: Geometry, operand: int) -> list[int]:
    return [it.strides[operand] for it in geometry.kept + geometry.swept]


def why_not_in_tuples(kernel: Kernel, tuples: Tuples, geometry: Geometry, target: Target) -> str | None:
    size, names = tuples.size, [it.name for it in kernel.formula.slots]
    if tuples.loop and (len(geometry.swept) < max(2, -tuples.loop) or geometry.swept[tuples.loop].extent != size):
        return f"it has no axis of {size} elements in that place"
    if not is_plain(geometry):
        return "the call has blocks, or strides that are no whole elements"
    steps, rest = unrolled_loop(geometry, tuples.loop).strides, _without(geometry, tuples.loop)
    walks = {n: [geometry.offsets[n] - first, *_strides(rest, n)] for n, _, first, _ in tuples.members}
    for operand, base, _, step in tuples.members:
        if steps[operand] != step or walks[operand] != walks[base] or walks[operand][-1] != size:
            return f"{names[operand]} does not lie in tuples of {size}"
        piece = math.gcd(ACCESS_BYTES // itemsize(kernel.formula, operand), kernel.schedule.width * size)
        if target.is_gpu and any(it % piece for it in walks[operand][:-1]):
            return f"{names[operand]} is not aligned to {piece} elements"
    for operand, (step, access) in enumerate(zip(steps, kernel.accesses)):
        if operand in tuples.moving:
            if target.is_gpu and access.lanes == "vector" and step % kernel.schedule.width:
                return f"{names[operand]} is not aligned to {kernel.schedule.width} elements"
        elif operand not in walks and step:
            return f"{names[operand]} changes within a tuple"
    return why_loops_invalid(kernel, in_tuples(geometry, tuples), target)


def _members(formula: Formula, geometry: Geometry, size: int, loop: int) -> list[Member]:
    """Together, inputs must reach both ends of a tuple, so that all of it is in the array; and outputs must fill it."""
    rest, strides = _without(geometry, loop), unrolled_loop(geometry, loop).strides
    steps = {
        n: step
        for n, slot in enumerate(formula.slots)
        if slot.role in ("input", "output") and n not in dict(geometry.lookups) and rest.swept[-1].strides[n] == size
        for step in (0, 1, -1)
        if strides[n] == step
    }
    lowest = {n: geometry.offsets[n] + min(0, step) * (size - 1) for n, step in steps.items()}
    families: dict[int, list[Member]] = {}

    def as_member(n: int, base: int) -> Member | None:
        if formula.slots[n][1:] != formula.slots[base][1:] or _strides(rest, n) != _strides(rest, base):
            return None
        firsts = (it for it in range(size) if it + steps[n] * (size - 1) in range(size))
        return next((Member(n, base, it, steps[n]) for it in firsts if geometry.offsets[n] - lowest[base] == it), None)

    for n in sorted(steps, key=lambda n: example(lowest[n])):
        member = next(filter(None, (as_member(n, base) for base in (*families, n))))
        families.setdefault(member.base, []).append(member)
    found: list[Member] = []
    for base, family in families.items():
        parts = collections.Counter(it.first + it.step * n for it in family for n in range(size if loop else 1))
        is_whole = size - 1 in parts if formula.slots[base].role == "input" else [*parts.values()] == [1] * size
        found += family if is_whole else ()
    return found


def _size_and_loop(formula: Formula, geometry: Geometry) -> tuple[int, int] | None:
    *outer, line = geometry.swept
    stored = [n for n, it in enumerate(formula.slots) if it.role in ("input", "output")]
    for size in _SIZES:
        if outer and line.extent == size:
            # If all operands are packed or the same in every line, a flat kernel serves.
            strides = ((outer[-1].strides[n], line.strides[n]) for n in stored)
            return (size, -1) if any(it[0] and it != (size, 1) for it in strides) else None
        for n in (n for n in stored if line.strides[n] == size):
            within = (
                place for place, it in enumerate(outer, -len(outer) - 1) if it.strides[n] == 1 and it.extent == size
            )
            return size, next(within, 0)
    return None


def _gpu_schedule(formula: Formula, geometry: Geometry, size: int, target: Target) -> Schedule | None:
    """A vector of tuples has the bytes of a usual one if it can, so the rules see its line counted in elements."""
    full = ACCESS_BYTES // widest_element(formula, geometry)
    schedule = Schedule("stream", False, min(256, target.max_threads), full if size == 3 else max(2, full // size), 1)
    if not formula.reduces:
        return schedule
    if schedule.width * size != full:
        return None
    *outer, line = geometry.swept
    elements = geometry._replace(swept=(*outer, line._replace(extent=line.extent * size)))
    rule = revisiting_schedule if formula.revisits else split_if_few
    usual = rule(formula, elements, schedule._replace(width=full, unroll=4), target)
    return usual._replace(width=schedule.width, ragged=False)


def _cpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    is_split = cpu_schedule(formula, geometry, target).mode == "split"
    width = target.lanes if geometry.swept[-1].extent >= target.lanes else 8
    windows = has_taps(formula, geometry, target)
    return Schedule("split" if is_split else "stream", False, 1, max(8, width), 1, windows=windows)


def _takes_any_order(formula: Formula) -> bool:
    """The parts of a vector of tuples come one after the other, so no reduction may report a position."""
    if traits_of(formula).kind != "nest" or formula.multiplies or formula.tallies or formula.scatters:
        return False
    ops = (formula.options.steps[number][0] for numbers in formula.passes for number in numbers)
    return (formula.is_fused or not formula.reduces) and not any(it.startswith("arg") for it in ops)


def tuples_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel | None:
    """None unless some operands lie in tuples, and vectors of those fit."""
    if geometry.column or not is_plain(geometry) or not (found := _size_and_loop(formula, geometry)):
        return None
    size, loop = found
    if not _takes_any_order(formula) or not (members := _members(formula, geometry, size, loop)):
        return None
    steps, own = unrolled_loop(geometry, loop).strides, {it.operand for it in members}
    tuples = Tuples(size, loop, tuple(members), tuple(n for n, it in enumerate(steps) if n not in own and it))
    seen = in_tuples(geometry, tuples)
    if seen.swept[-1].extent < _SHORTEST_LINE:
        return None
    schedule = _gpu_schedule(formula, seen, size, target) if target.is_gpu else _cpu_schedule(formula, seen, target)
    if schedule is None:
        return None
    kernel = kernel_for(formula, seen, schedule, target)
    accesses = tuple(it._replace(uniform=False) if n in tuples.moving else it for n, it in enumerate(kernel.accesses))
    kernel = kernel._replace(accesses=accesses, tuples=tuples)
    is_whole = all(accesses[n].lanes == "vector" for n in own)
    return kernel if is_whole and not why_not_in_tuples(kernel, tuples, geometry, target) else None
