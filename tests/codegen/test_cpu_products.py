"""How a CPU multiplies: the rules' choices, the turns that keep the accuracy rule, and each level of vectors."""

import pytest

import opgen
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import default_kernel, default_spread, geometry_of, launch_for, parameter_names
from opgen_runtime._verify.check import check_case

AVX512 = parse_target("cpu:x86-64-v4")


def product(function, first, second):
    return {"op": "fuse", "function": function, "shape": first, "inputs": [{}, second]}


def linear(rows, columns, depth):
    return product("x0 @ x1.T", f"{rows}x{depth}", f"{columns}x{depth}")


def planned(entry):
    """The last kernel, its workgroups and its parameters."""
    problem = Case.from_entry(entry).planned()[0].problems[-1]
    kernel = default_kernel(problem.formula, geometry := geometry_of(problem), AVX512)
    launch = launch_for(problem, geometry, kernel, default_spread(kernel, geometry, AVX512), AVX512)
    return kernel, launch.counts[0], dict(zip(parameter_names(kernel), launch.words))


@pytest.mark.no_compile
@pytest.mark.parametrize(("rows", "fewest_groups"), [(1, 32), (24, 32), (25, 8), (257, 16), (4096, 128)])
def test_only_many_rows_are_worth_packing_the_weights(rows, fewest_groups):
    kernel, groups, words = planned(linear(rows, 576, 1536))
    assert kernel.tiling.fragment.endswith("dots") == (rows <= 24)
    assert words["rows"] == rows and groups >= fewest_groups


@pytest.mark.no_compile
@pytest.mark.parametrize(("layout", "stored_along"), [("abcd", "rows"), ("acdb", "columns")])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_gathers_nothing(layout, stored_along, stride):
    entry = {"op": "conv", "shape": "3x64x14x14", "layout": layout, "w": {"layout": layout}, "stride": stride}
    kernel, _, words = planned(entry | {"padding": 1})
    _, weights, sums = kernel.tiling.vectors
    assert words["columns"] == 64 and weights.adjacent and sums.adjacent and sums.axis == stored_along


@pytest.mark.no_compile
@pytest.mark.parametrize("layout", ["abcd", "acdb"])
def test_a_large_depthwise_window_is_one_sum_in_whole_vectors(layout):
    entry = {"op": "conv", "shape": "2x96x56x56", "layout": layout, "w": "96x1x7x7", "groups": 96, "padding": 3}
    assert len(Case.from_entry(entry).planned()[0].problems) == 3
    kernel = planned(entry)[0]
    assert kernel.schedule.windows and all(it.lanes != "strided" for it in kernel.accesses)


@pytest.mark.no_compile
def test_no_term_is_rounded_more_often_than_the_accuracy_rule_allows():
    for depth in (*range(2, 1100, 9), 4096):
        kernel, _, words = planned(linear(100, 64, depth))
        (stretches, rest), turn = divmod(depth, kernel.tiling.tile.depth), words["turn"]
        turns = stretches * -(-kernel.tiling.tile.depth // turn) + -(-rest // turn)
        assert turn % 2 == 0 and (min(turn, depth) + turns) / 2 <= 10 + depth / 16


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("threads", "counts", "limit"),
    [(2, (24, 999), 16), (2, (15, 999), 999), (2, (24, 5), 5), (4, (3, 70, 999), 64), (1, (20, 999), 999)],
)
def test_the_last_workgroups_are_launched_apart(threads, counts, limit, monkeypatch):
    monkeypatch.setattr(cpu := get_device("cpu"), "threads", threads)
    assert cpu.in_pieces(counts) == (*counts[:-1], limit)


EDGES = [
    linear(253, 99, 261),
    linear(13, 37, 1203),
    product("x0 @ x1", "15x131", "131x531"),
    {"op": "conv", "shape": "3x17x9x14", "w": "70x17x3x3", "stride": 2},
    {"op": "attention", "shape": "2x8x1x40", "k": "2x2x77x40", "mask": "2x8x1x77"},
]


@pytest.mark.slow
@pytest.mark.parametrize("entry", EDGES)
@pytest.mark.parametrize("name", ["cpu:x86-64-v2", "cpu:x86-64-v3"])
def test_narrower_vectors_are_right_too(name, entry, monkeypatch):
    if (target := parse_target(name)) not in get_device("cpu").targets:
        pytest.skip("this processor does not run it")
    monkeypatch.setattr(get_device("cpu"), "targets", (target,))
    operators = Operators(opgen._operators._source)
    assert (outcome := check_case(operators, Case.from_entry(entry), "cpu")).status == "passed", outcome
