"""How many threads of a GPU share a row, and into how many chunks it is split."""

from .._devices import Target
from .._extents import branchless, ceil_div, isqrt, largest, power_of_two, round_up, smallest
from .._problems import Formula, traits_of
from .geometry import Geometry
from .kernel import INTERLEAVING, Kernel, Schedule, itemsize, max_row_threads, min_row_threads, row_slots
from .traffic import Spread, input_bytes, kept_items, stores_outputs, streams_of

ACCESS_BYTES = 16
# Memory is fetched in pairs of sectors, so a tile of columns is at least this wide.
TILE_BYTES = 64
# The L2 cache keeps this much for each thread from one sweep to the next, when a multiprocessor has 1,024 of them.
CACHED_BYTES = 256
# A large GPU holds about this many threads at once, and an H100 has so many multiprocessors.
GPU_THREADS, MULTIPROCESSORS = 2**18, 132
# Its memory is kept busy by about this many bytes of loads that have not yet arrived.
BYTES_IN_FLIGHT = 8 << 20
# Mesa's software driver silently ends a shader's loops after 65,535 turns in all.
MAX_TURNS = 4096
# How many partial results of a split row a thread may have to combine, by what the formula does beside reducing.
# Along rows: for each thread of a team, and for a team however small. Across columns: in a small team, and in a larger.
_PARTIALS_ALONG_ROWS = {"reduces": (8, 256), "stores": (8, 256), "revisits": (4, 4)}
_PARTIALS_ACROSS_COLUMNS = {"reduces": (8, 16), "stores": (64, 16), "revisits": (4, 4)}
_SMALL_TEAM = 16
# With fewer chunks than this to a row, a wave would leave much of the device idle.
_FEWEST_IN_A_WAVE = 3
# A workgroup that does nothing else combines so many in two turns.
_MERGED_PARTIALS = 1024
# A thread of a map in bands takes up to so many planes.
BAND_PLANES = 8


def widest_element(formula: Formula, geometry: Geometry) -> int:
    """In bytes, among the operands that carry the traffic."""
    return max((itemsize(formula, n) for n in streams_of(formula, geometry)), default=ACCESS_BYTES)


def _searches_wide_columns(formula: Formula, schedule: Schedule) -> bool:
    """Such a team's exchange is costly, and its registers leave room for few threads."""
    return schedule.column and schedule.mode == "stream" and schedule.width == 8 and traits_of(formula).locates


def filling_threads(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """How many keep enough bytes in flight. More would each add to the combining."""
    each = schedule.unroll * schedule.width * max(1, input_bytes(formula, geometry))
    threads = min(2 * GPU_THREADS, max(GPU_THREADS // 2, power_of_two(BYTES_IN_FLIGHT / each)))
    threads //= 2 if _searches_wide_columns(formula, schedule) else 1
    return threads if target.is_nvidia else 4 * threads


def split_if_few(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """Split rows if they are too few to fill the device, or too long for one workgroup."""
    if not formula.can_split:
        return schedule
    team = looping_team(formula, geometry, schedule, target) * schedule.cluster
    turns = row_slots(geometry, schedule) / (team * schedule.unroll)
    threads = kept_items(geometry, schedule) * team
    # A second dispatch costs two microseconds; and a second read, where outputs need the reduction.
    enough = GPU_THREADS // 4 if formula.revisits else filling_threads(formula, geometry, schedule, target)
    enough //= 2 if schedule.column and stores_outputs(formula) and not formula.revisits else 1
    if (threads < enough and turns > (1 if formula.revisits and not schedule.column else 4)) or turns > MAX_TURNS:
        return schedule._replace(mode="split", threads=min(256, schedule.threads), cluster=1)
    return schedule


def tile_threads(formula: Formula, geometry: Geometry, schedule: Schedule, nbytes: int) -> int:
    """How many threads lie side by side across so many bytes of columns, or across all if they are fewer."""
    columns = smallest(nbytes // widest_element(formula, geometry), geometry.kept[-1].extent)
    return smallest(
        schedule.threads, largest(INTERLEAVING if schedule.interleaved else 1, power_of_two(columns / schedule.width))
    )


def caching_team(formula: Formula, geometry: Geometry, schedule: Schedule) -> int:
    """The smallest whose threads' shares stay in the cache."""
    row_bytes = geometry.length * input_bytes(formula, geometry) * (schedule.width if schedule.column else 1)
    return power_of_two(row_bytes / (CACHED_BYTES * schedule.cluster))


def _balanced_splits(formula: Formula, geometry: Geometry) -> int:
    """With more, reading a column's partial results would take longer than reading a chunk of it."""
    return 1 + isqrt(geometry.length) // (3 if formula.revisits else 2)


@branchless
def _most_splits(formula: Formula, geometry: Geometry, schedule: Schedule, team: int) -> int:
    """Whoever combines the partial results reads all of a row's. For a second sweep, every workgroup does."""
    if schedule.merges:
        return largest(1, smallest(_MERGED_PARTIALS, geometry.length // (3 * team * schedule.unroll)))
    sweeps = "revisits" if formula.revisits else "stores" if stores_outputs(formula) else "reduces"
    if not schedule.column:
        each, at_least = _PARTIALS_ALONG_ROWS[sweeps]
        return largest(at_least, team * each)
    of_few, of_many = _PARTIALS_ACROSS_COLUMNS[sweeps]
    each = of_few if of_few == of_many or team <= _SMALL_TEAM else of_many
    return smallest(team * each // (2 if traits_of(formula).is_crowded else 1), _balanced_splits(formula, geometry))


@branchless
def _tile_without_waste(items: int, narrowest: int, widest: int, is_cheap: bool) -> int:
    """Idle threads repeat a neighbour's arithmetic. If that is cheap, a line of up to two tiles is left whole."""
    while widest > narrowest and 10 * round_up(items, widest) > 11 * items and (not is_cheap or 2 * widest < items):
        widest //= 2
    return widest


@branchless
def _filling_team(formula: Formula, geometry: Geometry, schedule: Schedule, team: int, most: int, enough: int) -> int:
    while team < most:
        splits = _most_splits(formula, geometry, schedule, team) if schedule.mode == "split" else 1
        if kept_items(geometry, schedule) * team * splits >= enough:
            break
        team *= 2
    return team


def _team_across_columns(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """Wide tiles make long runs in memory, so teams start small, and grow while the device is not full."""
    items, turns = kept_items(geometry, schedule), geometry.length / schedule.unroll
    narrowest, wide, widest = (tile_threads(formula, geometry, schedule, it * TILE_BYTES) for it in (2, 4, 8))
    most, is_cheap = smallest(schedule.threads // narrowest, power_of_two(turns)), traits_of(formula).is_cheap
    if formula.revisits and schedule.mode == "stream":
        caching = caching_team(formula, geometry, schedule)
        team = caching if caching <= 4 * most else 1
        filling = power_of_two(GPU_THREADS / (4 * items))
        if not formula.can_split and filling > most:  # Nothing else can fill the device, or shorten the loops.
            most *= 2
        team = largest(schedule.threads // wide, smallest(most, largest(team, filling)))
        return smallest(schedule.threads, team if formula.can_split else largest(team, power_of_two(turns / MAX_TURNS)))
    if schedule.merges:
        narrowest = narrowest if is_cheap else tile_threads(formula, geometry, schedule, TILE_BYTES)
        return schedule.threads // _tile_without_waste(items, narrowest, widest, is_cheap)
    if schedule.mode == "split":
        most = smallest(schedule.threads // tile_threads(formula, geometry, schedule, TILE_BYTES), power_of_two(turns))
    team = power_of_two(turns / (4 if stores_outputs(formula) else 8))
    if _searches_wide_columns(formula, schedule):
        team, widest = power_of_two(turns / 32), tile_threads(formula, geometry, schedule, 16 * TILE_BYTES)
    team = smallest(schedule.threads // _tile_without_waste(items, narrowest, widest, is_cheap), team)
    team = largest(1, team, target.lanes // power_of_two(geometry.kept[-1].extent / schedule.width))
    is_busy = schedule.mode == "split" or stores_outputs(formula)  # Stores keep the memory at work too.
    enough = filling_threads(formula, geometry, schedule, target) // (2 if is_busy else 1)
    team = _filling_team(formula, geometry, schedule, team, most, enough)
    return smallest(team, power_of_two(turns), schedule.threads)


@branchless
def looping_team(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """Few threads to a row keep the combining cheap; more are taken while the device is not full."""
    if not formula.reduces or schedule.solo:
        return max_row_threads(schedule, target)
    if schedule.column:
        return largest(_team_across_columns(formula, geometry, schedule, target), min_row_threads(schedule))
    if schedule.cluster > 1:
        return schedule.threads
    turns = row_slots(geometry, schedule) / schedule.unroll
    useful = smallest(schedule.threads, power_of_two(turns))
    if formula.revisits or formula.tallies:
        return useful
    if len(geometry.swept) > 1:  # The next rows continue short lines, so a workgroup takes several.
        line = geometry.swept[-1].extent * widest_element(formula, geometry)
        rows = smallest(schedule.threads // 8, power_of_two(kept_items(geometry, schedule)))
        wanted = power_of_two(line / (4 if schedule.ragged or schedule.width == 1 else 2))
        useful = smallest(useful, largest(schedule.threads // rows, wanted))
    least = (
        target.lanes
        if stores_outputs(formula) or schedule.width == 1
        else smallest(target.lanes, power_of_two(turns / 8))
    )
    filling = (4 if stores_outputs(formula) else 2) * GPU_THREADS / kept_items(geometry, schedule)
    return smallest(useful, largest(4, least, power_of_two(filling)))


def _turns_of_map(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """Several turns share the cost of fetching many strides, or the constants of a long formula."""
    loops = len(geometry.swept)
    is_long = loops == 1 and target.kind == "cuda" and traits_of(formula).is_costly
    turns = 4 if schedule.flat or is_long else min(4, 2 ** max(0, loops - 2 + schedule.ragged))
    return 2 * turns if target.kind == "vulkan" else turns


def _resident_groups(formula: Formula, geometry: Geometry, schedule: Schedule) -> int | None:
    """Of split columns whose chunks must be long: how many workgroups a multiprocessor has room for.

    A few more than one wave of those would take as long as two waves.
    """
    if schedule.merges or (schedule.width == 4 and not stores_outputs(formula)):
        return 3
    return 5 if formula.revisits and schedule.width * widest_element(formula, geometry) == 4 else None


def gpu_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    formula, schedule = kernel.formula, kernel.schedule
    slots = row_slots(geometry, schedule)
    if schedule.mode in ("resident", "staged"):
        return Spread(largest(power_of_two(slots / (schedule.unroll * schedule.cluster)), min_row_threads(schedule)))
    team = looping_team(formula, geometry, schedule, target)
    turns = ceil_div(slots, team * schedule.unroll)
    if schedule.windows:
        planes = geometry.swept[0].extent
        # Narrow vectors are those of many taps, whose places take long to work out.
        most = BAND_PLANES * (max(1, 4 // schedule.width) if geometry.lookups else 1)
        filling = ceil_div(GPU_THREADS // (2 if geometry.lookups else 1), slots // planes)
        return Spread(team, smallest(planes, largest(filling, ceil_div(planes, most))))
    if not formula.reduces:
        fewest = smallest(turns, 4 * GPU_THREADS // team)
        return Spread(team, largest(fewest, ceil_div(turns, _turns_of_map(formula, geometry, schedule, target))))
    if schedule.mode == "stream":
        is_pair = schedule.column and team == 2 and not formula.revisits and slots <= MAX_TURNS
        # Two threads gain less than their exchange costs.
        return Spread(1 if is_pair and kept_items(geometry, schedule) >= GPU_THREADS // 4 else team)
    # Short chunks keep the stores of neighbouring workgroups together.
    threads = filling_threads(formula, geometry, schedule, target)
    if stores_outputs(formula):
        threads = (4 if schedule.column else 8) * GPU_THREADS
    each, most = kept_items(geometry, schedule) * team, _most_splits(formula, geometry, schedule, team)
    if schedule.column and not schedule.merges:  # An unfilled device costs more than many partial results do.
        filling = filling_threads(formula, geometry, schedule, target) // each
        most = largest(most, smallest(filling, _balanced_splits(formula, geometry)))
    splits = smallest(largest(2, threads // each), most, turns)
    if not schedule.column and not stores_outputs(formula) and not traits_of(formula).locates and target.is_nvidia:
        # Sums of long terms have registers for three or six workgroups, and whole waves of those end together.
        wave = 3 * MULTIPROCESSORS * schedule.threads
        is_between = wave < splits * each < 2 * wave and 2 * each <= wave
        splits = smallest(2 * wave // each, most, turns) if is_between else splits
    if schedule.column and target.is_nvidia and (groups := _resident_groups(formula, geometry, schedule)):
        tiles = ceil_div(kept_items(geometry, schedule), schedule.threads // team)
        splits = smallest(splits, largest(groups * MULTIPROCESSORS // tiles, _FEWEST_IN_A_WAVE))
    return Spread(team, largest(1, splits, ceil_div(turns, MAX_TURNS)))
