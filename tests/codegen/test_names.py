"""What profilers call the kernels."""

import re

import numpy as np
import pytest

import opgen
from opgen._jit.forms import sources
from opgen_runtime._devices import parse_target
from opgen_runtime._ops import Case

X = np.ones((64, 256), np.float32)


def a_users_name(x):
    return np.tanh(x * x + x).sum(-1)


def many_operations(x):
    return np.where(x > 0, np.exp(-abs(x)) / (x - 1), np.log(x) * np.sin(x) + np.cos(x)).max(0)


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"op": "softmax"}, ["softmax_rows"]),
        ({"op": "log_softmax_backward", "axis": 0}, ["log_softmax_backward_columns"]),
        ({"op": "argmin", "shape": "1x9000000"}, ["argmin_rows_partial", "argmin_rows_finish"]),
        ({"op": "prelu"}, ["prelu_forward"]),
        ({"op": "fuse", "function": f"{__name__}:a_users_name"}, ["fused_mul_add_tanh_sum_rows"]),
        ({"op": "fuse", "function": f"{__name__}:many_operations"}, ["fused_exp_div_log_sin_cos_max_columns"]),
    ],
    ids=lambda it: it[0] if isinstance(it, list) else "",
)
def test_a_kernel_is_named_after_what_it_does(entry, names):
    (source,) = sources(Case.from_entry({"shape": "16x256"} | entry), "scheduled", parse_target("cuda:sm_90"))
    assert re.findall(r"hal.executable.export public @(\w+)", source.ir) == names
    assert "a_users_name" not in source.ir


def test_torchs_profiler_shows_each_kernel_on_the_cpu():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    expected = opgen.softmax(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [opgen.softmax(x), opgen.softmax(x)]
    assert [it.name for it in profile.events()].count("softmax") == 2
    assert all(torch.equal(it, expected) for it in results)
