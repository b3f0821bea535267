"""`index_add` and `scatter_add`, which are also the gradients of `index_select` and `gather`."""

import pytest
from compiling import HOMES, compiled, device_of, torch

import opgen

SUMS = {
    "rows": lambda x, at, new: x.index_add(0, at, new * 2, alpha=-3).relu(),
    "in place": lambda x, at, new: x.index_add_(0, at.int(), new),
    "twice": lambda x, at, new: x.index_add(0, at, new).index_add(0, at.flip(0), x[at]),
    "columns": lambda x, at, new: x.T.index_add(1, at, new.T),
    "messages": lambda x, at, new: torch.zeros_like(x).scatter_add(0, at[:, None].expand_as(new), x[at] - new),
    "a part": lambda x, at, new: x[:2, :5].scatter_add(1, (new[:1].long() % 5).repeat(1, 2), new.repeat(1, 2)),
}


def arguments(home, dtype=torch.float32, count=40):
    """Small whole numbers, whose sums are exact in any order and type."""
    random = torch.Generator().manual_seed(0)
    x, new = (torch.randint(-2, 3, (it, 32), generator=random).to(dtype) for it in (7, count))
    return [it.to(device_of(home)) for it in (x, torch.randint(7, (count,), generator=random), new)]


def left(reports):
    return {name for it in reports for name, _ in it.left}


@pytest.mark.slow_cases("-(?!rows|messages).*dtype[12]|-(?!rows).*dtype2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("home", HOMES)
def test_they_are_kernels_that_give_eagers_sums(home, name, dtype):
    function, reports = compiled(SUMS[name], home)
    ours, theirs = arguments(home, dtype), arguments(home, dtype)
    torch.testing.assert_close((function(*ours), ours), (SUMS[name](*theirs), theirs), rtol=0, atol=0)
    assert not left(reports)


@pytest.mark.parametrize("home", HOMES)
def test_the_gradient_of_a_selection_at_changing_lengths(home):
    function, reports = compiled(lambda x, at, new: (x.index_select(0, at) * new).sum(), home, dynamic=True)
    for count in (40, 9):
        x, at, new = arguments(home, count=count)
        (found,) = torch.autograd.grad(function(x.requires_grad_(), at, new), x)
        assert torch.equal(found, torch.zeros_like(x).index_add(0, at, new))
    assert len(reports) == 2 and not left(reports)


@pytest.mark.parametrize(("name", "operator"), [("rows", "index_add"), ("messages", "scatter_add")])
def test_under_deterministic_algorithms_they_stay_with_torch(name, operator):
    function, reports = compiled(SUMS[name], "evaluator")
    function(*arguments("cpu"))
    torch.use_deterministic_algorithms(True)
    try:
        function(*arguments("cpu"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [left([it]) for it in reports] == [set(), {operator}]


@pytest.mark.parametrize("bad", [-1, 7])
@pytest.mark.parametrize("home", HOMES[:2])
def test_an_index_out_of_range_is_an_error(home, bad):
    x, at, new = arguments(home)
    at[3] = bad
    with pytest.raises(opgen.BadIndex):
        compiled(SUMS["rows"], home)[0](x, at, new)


@pytest.mark.slow
def test_a_recording_serves_other_extents_and_builds_for_a_gpu(tmp_path, monkeypatch, command):
    with opgen.record() as calls:
        compiled(SUMS["rows"], "cpu", dynamic=True)[0](*arguments("cpu"))
    calls.save(tmp_path / "sums.toml", targets=["cpu", "cuda:sm_90"], dynamic=True)
    bundle = opgen.build(tmp_path / "sums.toml", tmp_path / "sums.opgen")
    assert command(f"verify {bundle} --device cpu")[0] == 0
    monkeypatch.setattr(opgen._operators, "_source", None)
    deployed = compiled(SUMS["rows"], "cpu", dynamic=True, bundle=bundle)[0]
    assert torch.equal(deployed(*arguments("cpu", count=3001)), SUMS["rows"](*arguments("cpu", count=3001)))
