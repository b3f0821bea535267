"""Under every kind of schedule a kernel finds a bad index wherever it stands, and takes no idle lane for one."""

import numpy as np
import pytest

import opgen
from opgen._jit import resolve_target
from opgen._jit.alternatives import candidates
from opgen._jit.cache import cached_module
from opgen._jit.forms import sources
from opgen._tune.tuner import Forcing
from opgen_runtime._arrays import view_of
from opgen_runtime._devices import get_device
from opgen_runtime._devices.executables import read_exports
from opgen_runtime._graph import graph_of
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Case, Operators
from opgen_runtime._partition import Request, partition
from opgen_runtime._schedule import default_spread, general_kernel, geometry_of

TABLE = np.float32([1, 2, 4, 8, 16])


def looked_up(table, at):
    """Of the numbers up to 11, only 0 and 11 are bad. An idle lane holds 0 on a CPU."""
    return table[at - 6]


def centred(table, at, axis=-1):
    x = np.exp(looked_up(table, at) / 16)
    return x - x.max(axis, keepdims=True)


CASES = {
    "map": (looked_up, (1, 1003)),
    "periodic map": (lambda t, i: looked_up(t, i) + t[:3], (171, 3)),
    "short rows": (lambda t, i: looked_up(t, i).sum(-1), (301, 7)),
    "long rows": (lambda t, i: looked_up(t, i).sum(-1), (3, 9003)),
    "columns": (lambda t, i: looked_up(t, i).sum(0), (70, 161)),
    "swept again": (centred, (5, 1027)),
    "columns swept again": (lambda t, i: centred(t, i, 0), (7, 133)),
    "after a reduction": (lambda t, i: looked_up(t, i + i.max(-1, keepdims=True) // 12), (5, 131)),
    "once for each row": (lambda t, i: (looked_up(t, i.max(-1)), i.min(-1)), (37, 50)),
    "tally": (lambda t, i: (x := centred(t, i), x.sum(0)), (259, 72)),
}


def kinds_of_choice(problem, target):
    geometry, choices = geometry_of(problem), {}
    for choice in candidates(problem.formula, geometry, target):
        it = choice.kernel.schedule
        choices.setdefault((it.mode, it.column, it.ragged, it.flat, it.interleaved, it.cluster > 1), choice)
    general = general_kernel(problem.formula, geometry, target, 2)
    return [*choices.values(), Choice(general, default_spread(general, geometry, target), target)]


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.slow] * (it != "map")) for it in CASES])
def test_each_schedule_checks_just_the_real_elements(device, name):
    (function, shape), random = CASES[name], np.random.default_rng(0)
    sound = random.integers(1, 11, shape, np.int32)
    results = graph_of(function, [TABLE, sound]).results
    problem = partition(Request(results), (view_of(TABLE), view_of(sound)), (None,) * len(results)).problems[0]
    assert problem.formula.checks
    for choice in kinds_of_choice(problem, get_device(device).targets[0]):
        fused = Operators(Forcing(opgen._operators._source, geometry_of(problem), choice), device).fuse(function)
        for place in (0, 1, shape[1] - 1, -shape[1], -2, -1, *random.integers(0, sound.size, 6)):
            bad = sound.copy()
            bad.flat[place] = 11
            with pytest.raises(opgen.BadIndex):
                fused(TABLE, bad)
        ours, theirs = (it if type(it) is tuple else (it,) for it in (fused(TABLE, sound), function(TABLE, sound)))
        for got, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, err_msg=str(choice.kernel.schedule))


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"], ids=["nvidia", "amd"])
def test_a_gpus_kernel_can_trap(target):
    entry = {
        "op": "fuse",
        "shape": "50",
        "inputs": [{}, {"shape": "9x9003", "dtype": "s32"}],
        "function": "x0[x1].sum(1)",
    }
    (source,) = sources(Case.from_entry(entry), "scheduled", resolve_target(target))
    export = read_exports(cached_module(source))[0]
    assert b"__assertfail" in export.image if "cuda" in target else "llvm.intr.trap" in source.ir
