"""Sequences of commands for a launcher, with results that NumPy can state."""

import numpy as np

import opgen
from opgen_runtime._devices import Copy, Dispatch
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case


def dispatcher(launcher, device, length, parallel=False, source=None):
    """Makes dispatches of `target = cumsum(source)` on so many s32."""
    source = source or opgen._operators._source
    plan, scalars = Case.from_entry(
        {"op": "cumsum", "shape": str(length), "dtype": "s32", "out_dtype": "s32"}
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
        values = np.cumsum(values, dtype=np.int32)
    return values
