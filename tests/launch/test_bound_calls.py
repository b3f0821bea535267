"""Calls that are planned once for bare torch tensors, and the lives of a plan's temporaries."""

from itertools import pairwise

import numpy as np
import pytest

import opgen
from opgen_runtime._arrays import DTYPES, dense, frozen
from opgen_runtime._devices import get_device
from opgen_runtime._graph import graph_of
from opgen_runtime._launch import make_plan
from opgen_runtime._ops import rms_norm
from opgen_runtime._partition import Request, partition
from opgen_runtime._problems import Operand, Plan, problem
from opgen_runtime._tensors import as_array

torch = pytest.importorskip("torch")
F32 = DTYPES["f32"]


@pytest.fixture(params=["cpu", "cuda"])
def x(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    return torch.randn(6 * 40 + 1, generator=torch.Generator().manual_seed(0)).to(request.param)


def test_a_bound_call_takes_any_address_constants_and_new_scalars(x):
    weights = frozen(np.linspace(1, 2, 40, dtype=np.float32))
    inputs, outputs = [dense((6, 40), F32), weights], [dense((6, 40), F32, (1, 0))]
    call = opgen._operators.bind(rms_norm._plan_forward, None, inputs, outputs, x.device, [0.5])
    for rows in (x[:-1].view(6, 40), x[1:].view(6, 40)):
        for eps, (y,) in ((0.5, call(rows)), (2.0, call(rows, scalars=[2.0]))):
            assert y.stride() == (1, 6)
            torch.testing.assert_close(y, torch.nn.functional.rms_norm(rows, [40], x.new_tensor(weights), eps))


def test_an_unrolled_call_may_write_over_an_input(x):
    graph, rows = graph_of(lambda a: (a * 2.0, a.sum(0)), [np.ones((6, 40), np.float32)]), x[:-1].view(6, 40)
    view, wanted = dense((6, 40), F32), [rows * 2, rows.sum(0)]
    call = opgen._operators.bind(partition, Request(graph.results, ((0, 0),)), [view], [view, None], x.device, [2.0])
    found = call.unrolled(lambda it: call(it, given={0: it}), [(0, 0)])(rows)
    torch.testing.assert_close(found, wanted)
    assert found[0] is rows


def chain(count, inputs, outs):
    """The input copied through `count` temporaries."""
    view, arrays = inputs[0], [0, *range(2, count + 2), 1]
    pairs = ([Operand("source", "input", view, a), Operand("target", "output", view, b)] for a, b in pairwise(arrays))
    return Plan((view,), tuple(problem("memory.copy", view.shape, it) for it in pairs), (view,) * count)


def test_a_long_plan_runs_on_torch_tensors(x):
    bits = x.view(torch.uint32)
    (y,) = opgen._operators.call(chain, 5, [as_array("x", bits)], [None], None)
    assert torch.equal(y.view(torch.float32), x)


def test_temporaries_that_are_not_needed_together_share_memory():
    plan = make_plan(chain, 9, (dense((128,), DTYPES["u32"]),), (None,))
    assert opgen._operators.commands(plan, get_device("cpu")).arenas == [2 * 512]
