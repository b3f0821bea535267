"""top_k against Python's own stable sort, in each of its modes."""

import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._jit import operators_for
from opgen_runtime._devices import parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._schedule import geometry_of, why_invalid
from opgen_runtime._verify import check_case

# One shape and k for registers, for one ranking, and for blocks.
MODES = [((40, 31), 8), ((6, 700), 50), ((6, 9001), 50)]
TARGETS = ["cpu:x86-64-v3", "cuda:sm_90", "rocm:gfx942", "rocm:gfx1100", "vulkan:llvmpipe"]


def check(x, k, device, largest=True):
    values, indices = opgen.top_k(x, k, largest=largest, device=device)
    for row, got_values, got_indices in zip(x, values, indices, strict=True):
        keys = [(math.isnan(it), 0 if math.isnan(it) else it) for it in row.tolist()]
        wanted = sorted(range(len(row)), key=keys.__getitem__, reverse=largest)[:k]
        assert got_indices.tolist() == wanted
        assert got_values.tobytes() == row[wanted].tobytes()


def test_the_lowest_index_wins_a_tie(device):
    values, indices = opgen.top_k(np.float32([1, 3, 1, 1, 0]), 2, device=device)
    assert (values.tolist(), indices.tolist(), indices.dtype) == ([3, 1], [1, 0], np.int64)


@pytest.mark.slow_cases("vulkan", but="True-shape1|False-shape2")
@pytest.mark.parametrize("shape, k", MODES)
@pytest.mark.parametrize("largest", [True, False])
def test_it_equals_a_stable_sort(device, shape, k, largest):
    random, ramp = np.random.default_rng(0), np.arange(shape[1], dtype=np.float32)
    check(random.integers(0, 3, shape).astype(np.float32), k, device, largest)
    specials = np.float32([0, -0.0, 1e-45, -1e-45, np.inf, -np.inf, np.nan, -np.nan])
    for count in (2, 4, 8):
        check(random.choice(specials[:count], shape), k, device, largest)
    rows = [ramp, -ramp, ramp * 0, ramp - np.inf, ramp * np.nan, random.permutation(ramp)]
    check(np.resize(rows, shape), k, device, largest)


def test_the_best_may_stand_at_either_end_of_an_unaligned_row(device):
    x = np.zeros((6, 9001), np.float32)
    x[:, :5], x[:, -5:] = [3, 1, 4, 1, 5], [9, 2, 6, 5, 3]
    check(x, 9, device)


def test_rows_that_fill_the_buffer(device):
    at = np.arange(30001)
    check(np.float32([at / len(at) - at % period for period in (1024, 2048)]), 1024, device)


@pytest.mark.slow_cases("vulkan", but="shape0")
@pytest.mark.parametrize("shape", [(40, 7), (6, 700)])
def test_a_whole_row_is_sorted_in_place(device, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    tensor = opgen.asarray(x.copy(), device=device)
    _, indices = opgen.top_k(tensor, shape[1], largest=False, out=(tensor, None))
    assert np.array_equal(tensor.numpy(), np.sort(x)) and np.array_equal(indices.numpy(), np.argsort(x))


def test_an_index_beyond_32_bits():
    x = np.zeros(2**31 + 9, np.int8)  # Pages that are never written take no memory.
    x[[-1, 2**31 - 1]] = 2, 1
    assert opgen.top_k(x, 3).indices.tolist() == [2**31 + 8, 2**31 - 1, 0]
    with pytest.raises(opgen.InvalidArgument, match="int64"):
        opgen.top_k(x, 3, index_dtype="int32")


def test_nothing_to_do():
    for shape, k in (((3, 5), 0), ((3, 0), 0), ((0, 5), 2)):
        assert [it.shape for it in opgen.top_k(np.zeros(shape), k)] == [(shape[0], k)] * 2


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"k": -1}, opgen.InvalidArgument, "from 0 to"),
        ({"k": 2001}, opgen.InvalidArgument, "2000, not 2001"),
        ({"k": 1025}, opgen.Unimplemented, "at most 1024"),
        ({"k": 2.0}, opgen.InvalidArgument, "whole number"),
        ({"k": 1, "axis": 2}, opgen.InvalidArgument, "out of range"),
        ({"k": 1, "axis": None}, opgen.InvalidArgument, "whole number"),
        ({"k": 1, "largest": "False"}, opgen.InvalidArgument, "true or false"),
        ({"k": 1, "out": (np.zeros((2, 2)), None)}, opgen.InvalidArgument, "shape"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        opgen.top_k(np.zeros((2, 2000)), **arguments)


@pytest.mark.slow_cases(but="^c")
@pytest.mark.parametrize("target", TARGETS)
def test_the_default_fits_and_needs_under_a_tenth_more_memory(target):
    target, lengths = parse_target(target), (1, 8, 33, 513, 4096, 4099, 65535, 65537, 2**20 + 1)
    for dtype, length, k in itertools.product(("s8", "bf16", "f64"), lengths, (1, 8, 9, 65, 257, 1024)):
        for shape, axis in (([3, length], 1), ([length, 40], 0), ([1000, length], 1)) if k <= length else ():
            case = Case.from_entry({"op": "top_k", "shape": shape, "dtype": dtype, "axis": axis, "k": k})
            (problem,) = case.planned()[0].problems
            step = Scheduled(problem, opgen._operators._source, [target])
            assert why_invalid(step.choice.kernel, geometry_of(problem), target) is None, case.flags()
            assert step.launch.workspace_bytes < case.first.nbytes / 10, case.flags()


@pytest.mark.slow_cases(but="linalg")
@pytest.mark.parametrize("form", ["linalg", "stablehlo"])
def test_the_plain_forms_agree(form):
    case = Case.from_entry({"op": "top_k", "shape": "5x70x3", "axis": 1, "k": 9, "dtype": "f16", "largest": False})
    assert check_case(operators_for(form), case, "cpu").status == "passed"


def test_a_bundle_with_open_extents_serves_every_k(tmp_path):
    entry = {"op": "top_k", "shape": "?x?", "k": 2, "variants": {"cpu": 1}}
    ops = opgen_runtime.load(opgen.build({"format": 1, "kernel": [entry]}, tmp_path / "k.opgen", ["cpu"]))
    x = np.random.default_rng(0).standard_normal((9, 1500), np.float32)
    for k in (2, 9, 1024):
        assert np.array_equal(ops.top_k(x, k, largest=False).values, np.sort(x)[:, :k])


def test_the_command_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float32([1, 3, 1, 1, 0]))
    for words in ("x.npy 2", "x.npy --set k=2"):
        assert command(f"run top_k {words} -o best.npz")[0] == 0
        assert np.load("best.npz")["indices"].tolist() == [1, 0]
    status, _, message = command("verify top_k --shape 3x9")
    assert status == 2 and "k is missing" in message


def test_the_sampling_example_draws_from_the_nucleus():
    sample = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sample_tokens.py"))["sample"]
    logits = np.log(np.float32([[0.05, 0.5, 0.01, 0.14, 0.3]] * 5))
    uniform = np.float32([[0], [0.53], [0.54], [0.86], [1]])
    # The nucleus has 0.5, 0.3 and 0.14 of the top four's 0.99, and so is cut at 0.532 and 0.851.
    assert sample(logits, uniform, temperature=1.0, top_k=4, top_p=0.9).tolist() == [1, 1, 4, 3, 3]
