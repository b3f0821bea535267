"""Sequences of commands for a launcher, with results that NumPy can state."""

import contextlib
import functools

import numpy as np
import pytest

import opgen
from opgen_runtime._devices import Copy, Dispatch, canonical_name, registry
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case


@functools.cache
def _on_irees_queue(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPGEN_LAUNCHER", "iree")
        return registry._open_gpu(name.partition(":")[0], int(name.partition(":")[2]))


@contextlib.contextmanager
def through_iree(name):
    """A block in which the GPU of this name is as if the process had been started with OPGEN_LAUNCHER=iree."""
    canonical = canonical_name(name)
    gpu = registry.get_device(name) if name.startswith("vulkan") else _on_irees_queue(canonical)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opgen._operators, "_calls", {})
        for it in (name, canonical):
            patch.setitem(registry._open, it, gpu)
        yield gpu
        gpu.synchronize()


def dispatcher(launcher, device, length, rows=1, parallel=False):
    """Makes dispatches of `target = cumsum(source)` on rows of s32."""
    source = opgen._operators._source
    plan, scalars = Case.from_entry(
        {"op": "cumsum", "shape": f"{rows}x{length}", "axis": 1, "dtype": "s32", "out_dtype": "s32"}
    ).planned()
    step = Scheduled(plan.problems[0], source, device.targets)
    module = launcher.load(source.module(step.choice.kernel, step.choice.target), parallel)
    numbers = step.launch.counts + step.words(scalars)
    return lambda *places: Dispatch(module, places, numbers)


def chain(dispatch, length, steps):
    """From memory 0, back and forth between two places of memory 2, to memory 1."""
    halves = [(2, 256), (2, 256 + -(-4 * length // 256) * 256)]
    places = [(0, 0), *(halves[n % 2] for n in range(steps))]
    return [*map(dispatch, places, places[1:]), Copy(places[-1], (1, 0), 4 * length)]


def expected(values, steps):
    for _ in range(steps):
        values = np.cumsum(values, -1, dtype=np.int32)
    return values
