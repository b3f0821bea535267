"""The GPU schedules that only large calls get by default, forced onto small ones."""

import pytest
from test_schedules import check, planned

from opgen_runtime._devices import get_device
from opgen_runtime._launch import Choice
from opgen_runtime._plan import Schedule, Spread, kernel_for, misfit

COLUMNS = {"axis": 1, "out": "x"}


def check_with(device, entry, schedule, team, splits=1):
    (case, formula, geometry), target = planned(entry), get_device(device).targets[0]
    if schedule.cluster > 1 and not target.has_clusters:
        pytest.skip(f"{target} has no clusters")
    kernel = kernel_for(formula, geometry, schedule, target)
    assert misfit(kernel, geometry, target) is None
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


def test_interleaved_channels_keep_their_weights(gpu):
    entry = {"op": "prelu_backward", "shape": "90x135", "out": ["dy", {"shape": "135"}]}
    check_with(gpu, entry, Schedule("split", True, 64, 4, 4, interleaved=True), 2, 3)


@pytest.mark.parametrize(
    "entry", [{"op": "softmax", "dtype": "bf16", "out": "x"}, {"op": "min"}], ids=lambda it: it["op"]
)
def test_batches_of_staged_rows_end_anywhere_in_a_tile(gpu, entry):
    schedule = Schedule("staged", False, 64, 8 if "dtype" in entry else 4, 3, batches=4)
    for rows, length, team in ((2, 2, 1), (255, 3, 1), (257, 2, 1), (600, 3, 1), (131, 5, 2), (70, 11, 4)):
        check_with(gpu, entry | {"shape": [rows, length]}, schedule, team)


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
