"""No GPU kernel touches a byte outside its arrays, and no two threads race for workgroup memory."""

from typing import get_args

import pytest
from simulator import Finding, dispatches_of, simulate
from trials import trials_by_kernel

from opgen._codegen.staged_nest import StagedNest
from opgen._codegen.statements import Builder
from opgen_runtime._devices import parse_target
from opgen_runtime._schedule import Mode, Schedule


def findings(name, suits):
    """Clusters are left to `sanitize.py`."""
    target, found, count = parse_target(name), [], 0
    for kernel, trials in trials_by_kernel(target).items():
        if kernel.schedule.cluster == 1 and suits(kernel):
            dispatches, count = dispatches_of(kernel, target), count + len(trials)
            for trial in trials:
                try:
                    simulate(dispatches, kernel.schedule.threads, *trial.arguments())
                except Finding as finding:
                    found.append(f"{finding}: {trial.name}")
    assert count
    return found


def is_staged(kernel):
    return kernel.schedule.mode == "staged"


def is_stencil(kernel):
    return kernel.schedule.interleaved and not kernel.formula.reduces


def is_staged_softmax(kernel):
    return is_staged(kernel) and kernel.formula.op == "softmax"


def test_the_trials_have_every_mode_and_use_every_field_of_a_schedule():
    schedules = [it.schedule for it in trials_by_kernel(parse_target("cuda:sm_90"))]
    assert {it.mode for it in schedules} == set(get_args(Mode))
    unused = [name for name, values in zip(Schedule._fields, zip(*schedules)) if len(set(values)) == 1]
    assert unused == []


def test_staged_kernels_and_the_exchanges_of_a_team():
    assert (
        findings("cuda:sm_90", lambda it: is_staged(it) or (it.formula.op, it.schedule.mode) == ("softmax", "resident"))
        == []
    )


@pytest.mark.slow
def test_folds_bands_and_bounded_sums():
    assert findings("cuda:sm_90", lambda it: it.schedule.folded or it.schedule.windows or it.schedule.bounded) == []


@pytest.mark.slow
def test_crossed_operands_tuples_and_stencils():
    assert findings("cuda:sm_90", lambda it: it.crossing or it.tuples or is_stencil(it)) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cuda:sm_90", "rocm:gfx942", "vulkan:nvidia", "vulkan:llvmpipe"])
def test_every_kind_of_kernel(name):
    assert findings(name, lambda it: True) == []


def test_the_simulator_sees_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(Builder, "barrier", Builder.mark)
    assert all("threads race" in it for it in findings("cuda:sm_90", is_staged_softmax) or ["nothing"])


def test_the_simulator_sees_a_read_past_the_end(monkeypatch):
    block = StagedNest._block
    monkeypatch.setattr(StagedNest, "_block", lambda nest, n, at, *lanes: block(nest, n, at + len(lanes), *lanes))
    assert all("bytes past it" in it for it in findings("cuda:sm_90", is_staged_softmax) or ["nothing"])
