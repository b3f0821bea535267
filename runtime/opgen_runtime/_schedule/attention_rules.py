"""The kernels and launches of attention. A row is a query of one head; those that share keys are neighbours.

The kept loops end with the query and the head within its group. The swept ones are the key, the element of q and k,
and that of v and y. A unit, which is a subgroup or else a workgroup, takes a tile of rows through a chunk of the keys,
which on a GPU is every so many blocks of them. In split mode a second dispatch merges the chunks.

On a CPU a tile is `unroll` vectors of `width` rows, or `unroll` rows if the schedule is not by `column`.
On a GPU a team shares `unroll` rows, and each member holds some
vectors of `width` of their elements. On tensor cores each subgroup has `unroll` fragments of rows. A `ragged` kernel
takes heads that are smaller than its `head_size`.
"""

from collections.abc import Iterator

from .._devices import Target
from .._errors import Unimplemented
from .._extents import ceil_div, largest, power_of_two, smallest
from .._problems import ATTENDED, MASK, MIXTURES, QUERIES, Formula
from .fragments import FRAGMENTS, fragments_for
from .geometry import Geometry
from .gpu_spread import ACCESS_BYTES
from .kernel import NARROW_REACH, Access, Kernel, Schedule, itemsize
from .traffic import Spread

# The tensor cores for which there is a kernel.
_INSTRUCTIONS = ("mma.sync", "mfma", "wmma", "cooperative")

HEAD_SIZES = (32, 64, 128, 256)
FRAGMENT_ROWS = 16
# The keys that a GPU's team takes in a turn, and a CPU in a block.
TEAM_KEYS, CPU_KEYS = 4, 32
# How many units keep a device busy.
_CPU_UNITS, _SUBGROUPS, _WORKGROUPS = 16, 1024, 256
_FEW_ROWS, _MANY_ROWS, _MOST_SPLIT_ROWS = 4, 128 * _WORKGROUPS, 2**20


def sets_and_rows(geometry: Geometry) -> tuple[int, int]:
    """How many sets of keys there are, and how many rows share each."""
    *outer, queries, heads = geometry.kept
    return geometry._replace(kept=tuple(outer)).rows, queries.extent * heads.extent


def computing_size(formula: Formula) -> int:
    return max(4, itemsize(formula, QUERIES))


def team_size(formula: Formula, head_size: int, target: Target) -> int:
    """Each member holds 64 bytes of a row, if the subgroup is large enough."""
    return min(target.lanes, head_size * computing_size(formula) // 64)


def block_keys(kernel: Kernel) -> int:
    """The keys that tensor cores take in a turn. Eight lone warps must fit a multiprocessor."""
    if kernel.fragment == "mma.sync" and not _is_alone(kernel):
        return 64 if kernel.head_size <= 128 else 32
    return max(FRAGMENTS[kernel.fragment].lanes // 2, min(64, 4096 // kernel.head_size))


def _is_alone(kernel: Kernel) -> bool:
    """Whether a workgroup on tensor cores is a single subgroup."""
    return kernel.schedule.threads == FRAGMENTS[kernel.fragment].lanes


def _has_vectors(geometry: Geometry, operand: int, alignment: int) -> bool:
    keys, *depths = geometry.swept
    if operand == MASK:
        return keys.strides[MASK] == 1
    inner = depths[operand in (ATTENDED, MIXTURES)]
    steps = (inner.extent, geometry.offsets[operand], *(it.strides[operand] for it in (*geometry.kept, keys)))
    return inner.strides[operand] == 1 and not any(step % alignment for step in steps)


def _is_mask_uniform(geometry: Geometry) -> bool:
    return not any(it.strides[MASK] for it in geometry.kept[-2:])


def _mask_access(formula: Formula, geometry: Geometry, target: Target) -> Access:
    """A CPU reads it in vectors along the keys."""
    if len(formula.slots) == MASK:
        return Access("strided")
    has_vectors = not target.is_gpu and _has_vectors(geometry, MASK, 1)
    return Access("vector" if has_vectors else "strided", _is_mask_uniform(geometry))


def _cpu_schedule(formula: Formula, rows: int, head_size: int, target: Target) -> Schedule:
    """The queries and the sums of a tile fill at most 32 KiB of the stack."""
    width = target.lanes * 4 // computing_size(formula)
    most = min(4 if target.arch in ("x86-64-v4", "aarch64") else 3, 4096 // (head_size * target.lanes))
    return Schedule("stream", True, 1, width, most if rows > 2 * width else 1, ragged=True)


def _best_cpu_schedule(formula: Formula, geometry: Geometry, head_size: int, target: Target) -> Schedule:
    """A few rows would leave most lanes idle, and so their vectors lie along the heads."""
    rows, (keys, *depths) = sets_and_rows(geometry)[1], geometry.swept
    across_rows = _cpu_schedule(formula, rows, head_size, target)
    is_few = rows <= max(_FEW_ROWS, across_rows.width // 2) and keys.extent > rows
    if not is_few or not all(_has_vectors(geometry, it, 1) for it in range(MASK)):
        return across_rows
    unroll = next(it for it in range(1, _FEW_ROWS + 1) if rows <= it * (1 if rows <= _FEW_ROWS else 2))
    return across_rows._replace(column=False, unroll=unroll, ragged=any(it.extent != head_size for it in depths))


def _team_schedule(formula: Formula, rows: int, head_size: int, width: int, target: Target) -> Schedule:
    most = 256 * team_size(formula, head_size, target) // (head_size * computing_size(formula))
    most = min(most, 2 if target.kind == "rocm" else 4)  # There four would need over 256 registers.
    unroll = min(most, target.lanes // 4, 4 if rows > 2 else 2 if rows > 1 else 1)
    return Schedule("stream", False, 64, width, unroll, ragged=True)


def _tensor_schedules(formula: Formula, geometry: Geometry, head_size: int, target: Target) -> list[tuple[int, int]]:
    """The subgroups of a workgroup and the fragments of each, best first."""
    sets, rows = sets_and_rows(geometry)
    if target.kind != "cuda":  # Cooperative matrices hold the queries, and larger ones would leave the sums no room.
        return [(4, 1)] * (target.kind == "rocm" or head_size <= 128)
    if rows <= FRAGMENT_ROWS:
        return [(1, 1), (4, 1)]
    # The values of a mask that differs from row to row take the registers of a second fragment.
    if head_size > 128 or (len(formula.slots) > MASK and not _is_mask_uniform(geometry)):
        return [(4, 1)]
    return [(4, 2), (4, 1), (8, 1)] if rows > 64 and sets * rows >= _MANY_ROWS else [(4, 1), (4, 2), (8, 1)]


def _gpu_schedules(formula: Formula, geometry: Geometry, head_size: int, target: Target) -> list[tuple[Schedule, str]]:
    """Best first, each with the fragment of the tensor cores if it uses them."""
    rows, width = sets_and_rows(geometry)[1], ACCESS_BYTES // itemsize(formula, QUERIES)
    if not all(_has_vectors(geometry, it, width) for it in range(MASK)):
        return [(_team_schedule(formula, rows, head_size, 1, target), "")]
    ragged = any(it.extent != head_size for it in geometry.swept[1:])
    teams = [(_team_schedule(formula, rows, head_size, width, target)._replace(ragged=ragged), "")]
    tensors = [
        (Schedule("stream", False, subgroups * target.lanes, width, unroll, ragged), name)
        for name, _ in fragments_for(target, formula.slots[QUERIES].dtype)
        if FRAGMENTS[name].instruction in _INSTRUCTIONS
        for subgroups, unroll in _tensor_schedules(formula, geometry, head_size, target)
    ]
    if rows > FRAGMENT_ROWS:
        return tensors or teams
    return tensors + teams if target.kind == "cuda" or rows > _FEW_ROWS else teams + tensors


def _kernel(formula: Formula, geometry: Geometry, schedule: Schedule, accesses: list[Access], wide: bool) -> Kernel:
    """One more loop is nearly free, and spares a second set of kernels."""
    return Kernel(formula, schedule, max(4, len(geometry.kept)), 3, tuple(accesses[: len(formula.slots)]), wide)


def attention_kernels(formula: Formula, geometry: Geometry, target: Target) -> Iterator[Kernel]:
    """Those that are worth timing, the default first."""
    head_size = next(it for it in HEAD_SIZES if all(loop.extent <= it for loop in geometry.swept[1:]))
    if target.is_gpu:
        schedules = _gpu_schedules(formula, geometry, head_size, target)
        has_vectors = schedules[0][0].width > 1
    else:
        schedules = [(_best_cpu_schedule(formula, geometry, head_size, target), "")]
        has_vectors = all(_has_vectors(geometry, it, 1) for it in range(MASK))
    accesses = [Access("vector" if has_vectors else "strided")] * MASK
    accesses.append(_mask_access(formula, geometry, target))
    for schedule, fragment in schedules:
        kernel = _kernel(formula, geometry, schedule, accesses, geometry.reach > NARROW_REACH)
        kernel = kernel._replace(head_size=head_size, fragment=fragment)
        split = kernel._replace(schedule=schedule._replace(mode="split"))
        yield split if attention_spread(split, geometry, target).splits > 2 else kernel


def attention_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    return next(attention_kernels(formula, geometry, target))


def general_attention_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    if target.is_gpu:
        schedule = _team_schedule(formula, 1, HEAD_SIZES[-1], 1, target)
    else:
        schedule = _cpu_schedule(formula, 1, HEAD_SIZES[-1], target)
    kernel = _kernel(formula, geometry, schedule, [Access("strided")] * (MASK + 1), target.kind != "vulkan")
    return kernel._replace(head_size=HEAD_SIZES[-1])


def why_not_attended(kernel: Kernel, geometry: Geometry, target: Target) -> str | None:
    schedule, accesses = kernel.schedule, kernel.accesses
    if not kernel.runs_on(target):
        return "the device lacks its matrix instructions"
    if len(geometry.kept) > kernel.kept_rank:
        return "the call has more axes that cannot be merged"
    if not kernel.wide and geometry.reach > NARROW_REACH:
        return "the call needs 64-bit indices"
    sizes = [it.extent for it in geometry.swept[1:]]
    if any(it > kernel.head_size if schedule.ragged else it != kernel.head_size for it in sizes):
        return "the heads have another size"
    if schedule.mode == "split" and geometry.rows > _MOST_SPLIT_ROWS:
        return "the rows are too many to split"
    for operand, (slot, access) in enumerate(zip(kernel.formula.slots, accesses)):
        if access.lanes == "vector" and not _has_vectors(geometry, operand, schedule.width if target.is_gpu else 1):
            return f"the {'keys' if operand == MASK else 'heads'} of {slot.name} are not contiguous and aligned"
    return "the mask differs from row to row" if accesses[-1].uniform and not _is_mask_uniform(geometry) else None


def check_keys(geometry: Geometry, target: Target) -> None:
    """Mesa's software driver silently ends long loops."""
    if target.arch == "llvmpipe" and geometry.swept[0].extent > 2**16:
        raise Unimplemented("on Mesa's software driver, attention takes at most 65,536 keys")


def unit_tile(kernel: Kernel, key_teams: int, target: Target) -> tuple[int, int]:
    """The rows of a unit, and the keys of its turn."""
    schedule = kernel.schedule
    if not target.is_gpu:
        return schedule.unroll * (schedule.width if schedule.column else 1), CPU_KEYS
    if kernel.fragment:
        return schedule.threads // target.lanes * schedule.unroll * FRAGMENTS[kernel.fragment].rows, block_keys(kernel)
    teams = target.lanes // team_size(kernel.formula, kernel.head_size, target)
    return teams // key_teams * schedule.unroll, key_teams * TEAM_KEYS


def attention_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    """`team` says how many of a subgroup's teams share rows and take different keys."""
    (sets, rows), schedule, key_teams = sets_and_rows(geometry), kernel.schedule, 1
    if not target.is_gpu:
        wanted, fewest_keys = _CPU_UNITS, 1024
    elif kernel.fragment:
        wanted, fewest_keys = (_SUBGROUPS, block_keys(kernel)) if _is_alone(kernel) else (_WORKGROUPS, 128)
    else:
        wanted, fewest_keys = _SUBGROUPS, 32
        teams, needed = (
            target.lanes // team_size(kernel.formula, kernel.head_size, target),
            ceil_div(rows, schedule.unroll),
        )
        key_teams = smallest(teams, power_of_two(largest(teams // needed, wanted * teams // (sets * needed))))
    if schedule.mode != "split":
        return Spread(key_teams)
    units = sets * ceil_div(rows, unit_tile(kernel, key_teams, target)[0])
    return Spread(key_teams, largest(1, smallest(wanted // units, geometry.swept[0].extent // fewest_keys)))
