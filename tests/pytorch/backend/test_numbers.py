"""Python's numbers beside tensors whose type cannot hold them, or not exactly."""

import functools

import pytest
from compiling import CUDA, compiled, device_of, torch
from torch.nn import functional

CALLS = {
    "clamp": lambda x, n: x.clamp(0, n),
    "masked_fill": lambda x, n: x.masked_fill(x > 7, n),
    "where": lambda x, n: torch.where(x > 7, x, n),
    "pad": lambda x, n: functional.pad(x, (1, 0), value=n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "clamp_from": lambda x, n: x.clamp(n),
    "clamp_max": lambda x, n: x.clamp_max(n),
    "clamp_min": lambda x, n: x.clamp_min(n),
    "clamp_in_place": lambda x, n: x.clone().clamp_(max=n),
    "hardtanh": lambda x, n: functional.hardtanh(x, min(n, 1), max(n, 1)),
    "threshold": lambda x, n: functional.threshold(x, 7, n),
    "threshold_at": lambda x, n: functional.threshold(x, n, 7),
    "masked_fill_tensor": lambda x, n: x.masked_fill(x > 7, torch.tensor(n)),
    "sub_alpha": lambda x, n: x.sub(x, alpha=n),
    "rsub_alpha": lambda x, n: torch.rsub(x, 1, alpha=n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "full": lambda x, n: torch.full(x.shape, n, dtype=x.dtype, device=x.device),
    "full_like": lambda x, n: torch.full_like(x, n),
    "new_full": lambda x, n: x.new_full((2,), n),
    "fill": lambda x, n: x.clone().fill_(n),
    "scatter": lambda x, n: x.scatter(0, x.new_zeros(1, dtype=torch.long), n),
    "nan_to_num": lambda x, n: (x * float("inf")).to(x.dtype).nan_to_num(n, n) if x.is_floating_point() else x + 1,
    "power": lambda x, n: x**n,
    "power_of": lambda x, n: n**x,
    "add": lambda x, n: x + n,
    "sub": lambda x, n: x - n,
    "rsub": lambda x, n: n - x,
    "mul": lambda x, n: x * n,
    "div": lambda x, n: x / n,
    "floor_divide": lambda x, n: x // n,
    "trunc_divide": lambda x, n: x.div(n, rounding_mode="trunc"),
    "remainder": lambda x, n: x % n,
    "fmod": lambda x, n: x.fmod(n),
    "less": lambda x, n: x < n,
    "equal": lambda x, n: x == n,
}
QUICK = [*CALLS][:5]
NUMBERS = [("uint8", 300), ("float16", 1e5), ("uint8", -1), ("int8", -200), ("int32", 2**31 + 7), ("float32", 4e38)]
NUMBERS += [("bfloat16", -3.4e38), ("int16", 32767), ("float16", -65504.0)]
homes = pytest.mark.parametrize("home", ["evaluator", CUDA])


def agree(function, ours, *arguments):
    """In the result, or in raising an error."""
    try:
        wanted = function(*arguments)
    except (RuntimeError, OverflowError):
        with pytest.raises((RuntimeError, OverflowError)):
            ours(*arguments)
    else:
        torch.testing.assert_close(ours(*arguments), wanted, equal_nan=True)


@homes
@pytest.mark.parametrize(
    ("name", "dtype", "number"),
    [
        pytest.param(name, *it, marks=[pytest.mark.slow] * (name not in QUICK or place > 1))
        for name in CALLS
        for place, it in enumerate(NUMBERS)
    ],
)
def test_a_number_at_or_beyond_the_end_of_a_type(name, dtype, number, home):
    x = torch.tensor([7, 44, 200, 0], device=device_of(home)).to(getattr(torch, dtype))
    function = functools.partial(CALLS[name], n=number)
    agree(function, compiled(lambda x: function(x), home)[0], x)


@homes
@pytest.mark.parametrize("name", ["clamp", "threshold_at"])
def test_a_symbolic_number_that_stops_fitting(name, home):
    x, (ours, reports) = torch.tensor([7, 200], device=device_of(home)).byte(), compiled(CALLS[name], home, True)
    for number in (100, 255, 256, 300, 9):
        agree(CALLS[name], ours, x, number)
    assert reports[0].regions


def test_the_report_names_a_number_that_does_not_fit():
    ours, reports = compiled(lambda x, y: (x < 300, x.masked_fill(x > 7, -1), x * 300 & -2, y * 1e5), "evaluator")
    ours(torch.ones(2).byte(), torch.ones(2).half())
    assert reports[0].left == {(it, "a number that does not fit torch.uint8"): 1 for it in ("lt", "masked_fill")}


@pytest.mark.parametrize("home", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_whole_quotients_and_remainders_of_narrow_floats(dtype, home):
    def function(x, one):
        by_number = x // 0.1, x.div(0.1, rounding_mode="floor"), x.div(0.375, rounding_mode="trunc"), x % 0.1
        return *by_number, x.fmod(0.1), x.div(0.3, rounding_mode="trunc")[:3], x // one, x % one

    x = torch.cat([torch.tensor([0.5, 1, -5]), torch.linspace(-9, 9, 253)]).to(home, dtype)
    one = torch.tensor(0.1, device=home)
    found = compiled(function, home)[0](x, one)
    assert found[0][:3].tolist() == [4, 9, -50]
    torch.testing.assert_close(found, function(x, one), rtol=0, atol=0)


@homes
@pytest.mark.parametrize("norm", ["layer_norm", "group_norm"])
def test_a_narrow_norms_gradient_starts_from_unrounded_statistics(norm, home):
    def function(x):
        return functional.layer_norm(x, (64,)) if norm == "layer_norm" else functional.group_norm(x, 1)

    torch.manual_seed(0)
    x, dy = (it.to(device_of(home), torch.bfloat16) for it in (torch.randn(4, 64) + 100, torch.randn(4, 64)))
    wide = x.double().requires_grad_()
    (wanted,) = torch.autograd.grad(function(wide), wide, (dy * (x - 100)).double())
    (found,) = torch.autograd.grad(compiled(function, home)[0](x.requires_grad_()), x, dy * (x.detach() - 100))
    torch.testing.assert_close(found.double(), wanted, rtol=2**-7, atol=2**-9)


@homes
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_value_that_is_stored_to_be_broadcast_is_not_rounded(dynamic, home):
    def function(x, y):
        return x.log()[:, None] - y

    x = torch.linspace(3, 5, 4, device=device_of(home)).bfloat16()
    y, (ours, reports) = x.log()[:, None].repeat(1, 16), compiled(function, home, dynamic)
    wanted = function(x.double(), y.double()).bfloat16()
    torch.testing.assert_close(ours(x, y), wanted, rtol=2**-7, atol=1e-6)
    assert wanted.any() and reports[0].regions == 2
