"""The GPU schedules that only large calls get by default, forced onto small ones."""

import numpy as np
import pytest
from test_schedules import check, planned

import opgen
from opgen._tune.tuner import Forcing
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Operators
from opgen_runtime._schedule import Schedule, Spread, default_kernel, kernel_for, parameters, why_invalid

COLUMNS = {"axis": 1, "out": "x"}


def check_with(device, entry, schedule, team, splits=1):
    (case, formula, geometry), target = planned(entry), get_device(device).targets[0]
    if schedule.cluster > 1 and not target.has_clusters:
        pytest.skip(f"{target} has no clusters")
    kernel = kernel_for(formula, geometry, schedule, target)
    assert why_invalid(kernel, geometry, target) is None
    check(case, geometry, Choice(kernel, Spread(team, splits), target), device)


@pytest.mark.parametrize(
    ("entry", "mode", "length", "team", "splits"),
    [
        ({"op": "softmax", "dtype": "f16", **COLUMNS}, "resident", 7, 2, 1),
        ({"op": "log_softmax", "offset": 1, **COLUMNS}, "stream", 70, 2, 1),
        ({"op": "max", "dtype": "bf16", "axis": 1}, "split", 150, 1, 5),
    ],
    ids=lambda it: it["op"] if isinstance(it, dict) else "",
)
def test_interleaved_columns_end_anywhere_in_a_block(gpu, entry, mode, length, team, splits):
    schedule = Schedule(mode, True, 64, 4, 4, interleaved=True)
    for columns in (128, 129, 161, 255, 257):
        check_with(gpu, entry | {"shape": [3, length, columns]}, schedule, team, splits)


@pytest.mark.slow_cases(but="fuse")
@pytest.mark.parametrize(
    "entry",
    [
        {"op": "fuse", "function": "(x0 - x0.mean(1, keepdims=True)) / x0.std(1, keepdims=True), x0.var(1)"},
        {"op": "softmax", "dtype": "f16", **COLUMNS},
        {"op": "log_softmax_backward", "axis": 1},
    ],
    ids=lambda it: it["op"],
)
def test_split_columns_merge_in_a_dispatch_of_their_own(gpu, entry):
    schedule = Schedule("split", True, 64, 4, 2, merges=True)
    for length, columns, team, splits in ((5, 4, 1, 2), (700, 12, 2, 175), (90, 260, 1, 7)):
        check_with(gpu, entry | {"shape": [2, length, columns]}, schedule, team, splits)


@pytest.mark.slow_cases(but="argmax")
@pytest.mark.parametrize(
    "entry",
    [
        {"op": "argmax", "dtype": "bf16", "axis": 1, "offset": 3},
        {"op": "min", "axis": 1},
        {"op": "fuse", "function": "(x0 - x0.mean(1, keepdims=True)) / x0.std(1, keepdims=True), x0.var(1)"},
        {"op": "fuse", "function": "x0 * 2, (x0 * x0[:, :, :1] + x0[:, :1]).sum(1)"},
        {"op": "softmax", "dtype": "f16", "offset": 1, **COLUMNS},
        {"op": "log_softmax_backward", "axis": 1},
    ],
    ids=lambda it: it["op"],
)
def test_folded_columns_start_and_end_anywhere_in_a_vector(gpu, entry):
    cases = (512, 2, 1, 1), (513, 3, 2, 2), (4111, 5, 4, 3), (575, 67, 2, 9), (527, 131, 1, 2)
    for length, columns, team, splits in cases:
        shaped = entry | {"shape": [3, length, columns]}
        schedule = Schedule("split", True, 64, 4, 2, merges=planned(shaped)[1].revisits, folded=True)
        check_with(gpu, shaped, schedule, team, splits)


@pytest.mark.slow_cases(but="2")
@pytest.mark.parametrize("unroll", [1, 2])
def test_a_map_in_bands_covers_every_plane(gpu, unroll):
    schedule = Schedule("stream", False, 64, 4, unroll, windows=True)
    for planes, length, bands in ((2, 8, 1), (7, 300, 2), (50, 12, 7), (9, 1028, 9), (5, 256, 40)):
        check_with(gpu, {"op": "prelu", "shape": [planes, length]}, schedule, 64, bands)


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("op", "shape", "is_folded"),
    [
        ("softmax", "100000x85", True),
        ("max", "100000x128", False),
        ("softmax", "1000x85", False),
        ("softmax", "600x100001", False),
        ("max", "4000000x7", True),
        ("max", "4000000x8", False),
    ],
)
def test_only_many_long_and_odd_columns_are_folded(op, shape, is_folded):
    _, formula, geometry = planned({"op": op, "shape": shape, "axis": 0})
    assert default_kernel(formula, geometry, parse_target("cuda:sm_90")).schedule.folded == is_folded


def test_interleaved_channels_keep_their_weights(gpu):
    entry = {"op": "prelu_backward", "shape": "90x135", "out": ["dy", {"shape": "135"}]}
    check_with(gpu, entry, Schedule("split", True, 64, 4, 4, interleaved=True), 2, 3)


@pytest.mark.slow_cases(but="True")
@pytest.mark.parametrize("ragged", [False, True])
def test_a_crosswise_map_covers_every_row(gpu, ragged):
    schedule = Schedule("stream", False, 64, 4, 1, ragged=ragged, crosswise=True)
    for rows, length, splits in ((2, 24, 1), (3, 1000, 12), (7, 2052, 9), (13, 300, 16)):
        check_with(gpu, {"op": "prelu", "shape": [rows, length + ragged]}, schedule, 64, splits)


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("shape", "is_crosswise"), [("14x15946816", True), ("14x15946", False), ("300x5000000", False)]
)
def test_only_weights_too_large_for_the_cache_make_a_map_crosswise(shape, is_crosswise):
    _, formula, geometry = planned({"op": "prelu", "shape": shape})
    assert default_kernel(formula, geometry, parse_target("cuda:sm_90")).schedule.crosswise == is_crosswise


@pytest.fixture
def full_tiles(monkeypatch):
    """A staged workgroup takes as many rows as fit, as it does in a large call."""
    monkeypatch.setattr(parameters, "GPU_THREADS", 1)


@pytest.mark.slow_cases(but="softmax")
@pytest.mark.parametrize(
    "entry", [{"op": "softmax", "dtype": "bf16", "out": "x"}, {"op": "min"}], ids=lambda it: it["op"]
)
def test_staged_rows_end_anywhere_in_a_tile(gpu, entry, full_tiles):
    schedule = Schedule("staged", False, 64, 8 if "dtype" in entry else 4, 7, loads=4)
    for rows, length, team in (
        (2, 2, 1),
        (1025, 2, 1),
        (1300, 3, 1),
        (700, 4, 1),
        (500, 7, 1),
        (300, 9, 2),
        (99, 23, 4),
    ):
        check_with(gpu, entry | {"shape": [rows, length]}, schedule, team)


@pytest.mark.slow_cases(but="log_softmax")
@pytest.mark.parametrize(
    "entry",
    [{"op": "softmax", "dtype": "f16", **COLUMNS}, {"op": "log_softmax_backward", "axis": 1}],
    ids=lambda it: it["op"],
)
def test_staged_columns_end_anywhere_in_a_tile(gpu, entry, full_tiles):
    schedule = Schedule("staged", False, 64, 8 if "dtype" in entry else 4, 7, interleaved=True, loads=4)
    for shape, team in (([2, 2, 2], 1), ([500, 3, 3], 1), ([90, 7, 5], 1), ([45, 9, 14], 2), ([9, 28, 7], 4)):
        check_with(gpu, entry | {"shape": shape}, schedule, team)


@pytest.mark.slow_cases("24")
@pytest.mark.parametrize(("unroll", "solo"), [(4, True), (24, True), (16, False)])
def test_resident_columns_fill_any_part_of_a_thread(gpu, unroll, solo):
    schedule, team = Schedule("resident", True, 64, 2, unroll, solo=solo), 1 if solo else 2
    for length in sorted({max(2, team * unroll * quarters // 4 + more) for quarters in (2, 3) for more in (0, 1)}):
        check_with(gpu, {"op": "log_softmax", "dtype": "f16", "shape": [3, length, 50], **COLUMNS}, schedule, team)


@pytest.mark.slow_cases(but="64-100")
@pytest.mark.parametrize(("team", "splits"), [(1, 5), (64, 100)])
def test_the_end_of_a_split_ragged_row_does_not_win_a_tie(gpu, team, splits):
    length, target = 4 * team * splits + 3, get_device(gpu).targets[0]
    _, formula, geometry = planned({"op": "argmax", "shape": [splits, length]})
    kernel = kernel_for(formula, geometry, Schedule("split", False, 64, 4, 1, ragged=True), target)
    operators = Operators(Forcing(opgen._operators._source, geometry, Choice(kernel, Spread(team, splits), target)))
    # Each row has its first maximum in another chunk.
    x, first = np.zeros((splits, length), np.float32), np.arange(splits) * 4 * team + 3
    x[np.arange(splits), first] = x[:, -1] = 1
    assert operators.argmax(opgen.asarray(x, gpu), axis=1).numpy().tolist() == first.tolist()


def five_passes(x):
    for _ in range(2):
        x = x - x.max(-1, keepdims=True)
        x = x / x.min(-1, keepdims=True)
    return x / x.sum(-1, keepdims=True)


def test_a_cluster_exchanges_values_many_times(gpu):
    for slots in (700, 1024):
        entry = {"op": "fuse", "function": f"{__name__}:five_passes", "shape": [300, 4 * slots]}
        check_with(gpu, entry, Schedule("resident", False, 128, 4, 2, cluster=4), 128)


@pytest.mark.parametrize("cluster", [2, 8])
@pytest.mark.parametrize("mode", ["resident", "stream"])
@pytest.mark.parametrize(
    "entry", [{"op": "log_softmax", "out": "x"}, {"op": "softmax_backward", "dtype": "f64"}], ids=lambda it: it["op"]
)
def test_a_cluster_shares_a_row_or_a_tile_of_columns(gpu, entry, mode, cluster):
    width = 2 if "dtype" in entry else 4
    longest = 128 * cluster * 4 * (1 if mode == "resident" else 3)
    for slots in (20, longest // 2 + 1, longest - 1):
        rows = Schedule(mode, False, 128, width, 4, ragged=True, cluster=cluster)
        check_with(gpu, entry | {"shape": [37, slots * width + 1]}, rows, 128)
        for team, interleaved in ((4, True), (32, False)):
            columns = Schedule(mode, True, 128, width, 4, interleaved=interleaved, cluster=cluster)
            shape = [2, max(2, slots * team // 128), 164 + interleaved]
            check_with(gpu, entry | {"shape": shape, "axis": 1}, columns, team)
