"""An embedding's gradient: added in order on the CPU, and summed by sorted runs on a GPU."""

import functools

import ml_dtypes
import numpy as np
import pytest
from compiling import CUDA, compiled, device_of, torch

import opgen
from opgen_runtime import _arrays, _graph, _partition, _schedule
from opgen_runtime._devices import parse_target
from opgen_runtime.torch._backend import embeddings
from opgen_runtime.torch._backend.aten import TRANSLATIONS, Site

embedding = torch.nn.functional.embedding
WAYS = [
    ("evaluator", "in order"),
    ("evaluator", "by runs"),
    pytest.param("cpu", "in order", marks=pytest.mark.slow),
    pytest.param("cpu", "by runs", marks=pytest.mark.slow),
    pytest.param("cuda", "by runs", marks=CUDA.marks),
]


@pytest.fixture
def way(request, monkeypatch):
    monkeypatch.setattr(embeddings, "_adds_in_order", lambda node: request.param == "in order")
    return request.param


def skewed(shape, count):
    """As the words of a text, a few of which come very often."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) ** 4 * count).long()


def gradient(function, indices, count, dtype=torch.float32):
    """The cotangent is transposed, and holds whole numbers whose sums are exact."""
    table = torch.zeros(count, 32, dtype=dtype, device=indices.device, requires_grad=True)
    dy = torch.randint(-1, 2, (32, *indices.shape), generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(function(indices, table), table, dy.to(table).movedim(0, -1))[0]


def left(reports):
    return {name for it in reports for name, _ in it.left}


@pytest.mark.slow_cases("plain|narrow|one")
@pytest.mark.parametrize(
    ("shape", "count", "dtype", "settings"),
    [
        pytest.param((3, 101), 50, torch.float32, {}, id="plain"),
        pytest.param((90,), 40_000, torch.float64, {"padding_idx": 1, "scale_grad_by_freq": True}, id="settings"),
        pytest.param((3, 101), 7, torch.bfloat16, {"padding_idx": -1}, id="narrow"),
        pytest.param((), 1, torch.float16, {}, id="one"),
    ],
)
@pytest.mark.parametrize(("home", "way"), WAYS, indirect=["way"])
def test_it_is_eagers(home, way, shape, count, dtype, settings):
    function, indices = functools.partial(embedding, **settings), skewed(shape, count).int().to(device_of(home))
    ours, reports = compiled(lambda *arguments: function(*arguments), home, check=True)
    torch.testing.assert_close(*(gradient(it, indices, count, dtype) for it in (ours, function)), rtol=0, atol=1e-13)
    assert left(reports) == ({"sort"} if way == "by runs" else set())


@pytest.mark.slow
@pytest.mark.parametrize(("home", "way"), WAYS[2:], indirect=["way"])
def test_every_call_gives_the_same_bits_and_a_nan_stays_in_its_row(home, way):
    indices, table = skewed(5000, 50).to(home), torch.zeros(50, 32, device=home, requires_grad=True)
    dy, ours = torch.randn(5000, 32, device=home), compiled(lambda at, x: embedding(at, x, 1), home)[0]
    dy[0], dy[indices == 1], indices[0] = torch.nan, torch.inf, 9
    first, second = (torch.autograd.grad(ours(indices, table), table, dy)[0] for _ in range(2))
    assert torch.equal(first.view(torch.int32), second.view(torch.int32))
    assert (~first.isfinite()).any(1).nonzero().tolist() == [[9]]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["in order", "by runs"], indirect=True)
def test_only_the_cpu_takes_changing_lengths(way):
    ours, reports = compiled(lambda at, x: embedding(at, torch.nn.functional.relu(x + 1)), "evaluator")
    for length in (40, 9, 77):
        indices = skewed(length, 7)
        assert torch.equal(gradient(ours, indices, 7), gradient(embedding, indices, 7))
    assert len(reports) == 4 and left(reports[2:]) == ({"embedding_dense_backward"} if way == "by runs" else set())


@pytest.mark.slow
def test_a_recording_leaves_it_to_torch_though_the_graph_was_compiled_before(tmp_path, monkeypatch):
    def function(indices, table):
        return embedding(indices, table).sin()

    (ours, reports), indices = compiled(function, "cpu"), skewed(40, 7)
    wanted = gradient(ours, indices, 7)
    assert not left(reports)
    with opgen.record() as calls:
        assert torch.equal(gradient(ours, indices, 7), wanted)
    calls.save(tmp_path / "model.toml", targets=["cpu"])
    bundle = opgen.build(tmp_path / "model.toml", tmp_path / "model.opgen")
    monkeypatch.setattr(opgen._operators, "_source", None)
    deployed, reports = compiled(function, "cpu", bundle=bundle)
    assert torch.equal(gradient(deployed, indices, 7), wanted) and left(reports) == {"embedding_dense_backward"}


@pytest.mark.slow
@pytest.mark.parametrize(("home", "way"), [WAYS[1], *WAYS[3:]], indirect=["way"])
@pytest.mark.parametrize("rows", [(), (2, 16)])
def test_indexed_rows_get_their_gradient_by_runs_too(home, way, rows):
    def function(table, indices):
        return table[indices]

    indices, table = skewed((3, 101), 50).to(device_of(home)) - 20, torch.zeros(30, *rows, device=device_of(home))
    dy, (ours, reports) = torch.randint(-1, 2, (3, 101, *rows)).to(table), compiled(function, home, check=True)
    found, wanted = (torch.autograd.grad(it(table.requires_grad_(), indices), table, dy)[0] for it in (ours, function))
    assert torch.equal(found, wanted) and left(reports) == {"sort"}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["by runs"], indirect=True)
@pytest.mark.parametrize("index", [-6, 5])
def test_rows_are_not_added_outside_the_table(way, index):
    ours, reports = compiled(lambda at, rows: rows.new_zeros(5, 4).index_put((at,), rows, accumulate=True), "cpu")
    with pytest.raises(IndexError):
        ours(torch.tensor([1, index]), torch.ones(2, 4))
    assert left(reports) == {"sort"}


def sum_runs(rows, keys, order, count=300):
    site = Site(rows.trace, rows.dtype, False)
    return site.loose(TRANSLATIONS[torch.ops.opgen.sum_runs.default](site, rows, keys, order, count, False))


def of_two_lookups(rows, keys, order):
    return sum_runs(rows, keys, order) + sum_runs(rows * 2, keys // 2, order[::-1])


def of_a_broadcast(rows, keys, order):
    return sum_runs(np.broadcast_to(rows[:1, :1], rows.shape), keys, order)


def of_single_numbers(rows, keys, order):
    return sum_runs(rows[:, :1], keys, order)


@pytest.mark.no_compile
@pytest.mark.parametrize("function", [sum_runs, of_two_lookups, of_a_broadcast, of_single_numbers])
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "vulkan:llvmpipe"])
def test_a_gpu_ends_the_sums_of_runs_at_their_last_terms(function, target):
    """Else they would take a hundred times as long."""
    arrays = np.zeros((5000, 48), np.float32), np.zeros(5000, np.int16), np.zeros(5000, np.int64)
    request = _partition.Request(_graph.graph_of(function, arrays).results)
    problems = _partition.partition(request, tuple(map(_arrays.view_of, arrays)), (None,)).problems
    sums = ((it.formula, _schedule.geometry_of(it)) for it in problems if it.formula.reduces and it.lookups)
    assert {_schedule.default_kernel(*it, parse_target(target)).schedule.bounded for it in sums} == {True}


@pytest.mark.slow
@pytest.mark.parametrize("function", [of_two_lookups, of_a_broadcast, of_single_numbers])
def test_sums_of_runs_that_share_a_kernel_or_have_no_rows(gpu, function):
    random = np.random.default_rng(0)
    keys, order = np.sort(skewed(700, 300).numpy().astype(np.int16)), random.permutation(700)
    arrays = random.integers(-1, 2, (700, 48)).astype(np.float32), keys, order
    assert np.array_equal(np.asarray(opgen.fuse(function)(*arrays, device=gpu)), opgen.fuse(function)(*arrays))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_runs_of_every_length_on_each_device(device, dtype):
    random = np.random.default_rng(0)
    keys = np.repeat(np.arange(0, 301, 10), random.permutation([*range(1, 28), 63, 64, 65, 300])).astype(np.int16)
    rows, order = random.integers(-1, 2, (len(keys), 48)), random.permutation(len(keys))
    np.add.at(wanted := np.zeros((301, 48)), keys, rows[order])
    found = opgen.fuse(sum_runs)(rows.astype(dtype), keys, order, device=device)
    assert np.array_equal(np.asarray(found), wanted[1:])
