"""A stored program plays as it was planned, whatever becomes of the stages that planned it."""

import subprocess
import sys

import numpy as np
import pytest

import opgen
import opgen_runtime

SOURCE = """
import numpy as np

def layer(x):
    y = np.tanh(x)
    return y / y.sum(-1, keepdims=True)

x, dy = np.random.default_rng(0).uniform(0.5, 2, (2, 37, 1000)).astype(np.float32)
"""

CALLS = """
import hashlib, sys, opgen, opgen_runtime
played = opgen_runtime.load(sys.argv[1]).programs["gradient"](dy, x)
gradient = opgen.vjp(layer)
compiled = gradient(dy, x)
print(*(hashlib.sha256(np.asarray(it).tobytes()).hexdigest() for it in (played, compiled)))
print(len(gradient.explain(dy, x).kernels))
"""

CHANGES = {
    "derivative": """
from opgen_runtime._graph.operations import OPERATIONS
OPERATIONS["tanh"] = OPERATIONS["tanh"]._replace(slopes=(lambda y, x: 1 / np.cosh(x) ** 2,))
""",
    "partitioner": """
from opgen_runtime._partition.groups import Group
Group.joined = lambda *arguments: False
""",
    "schedule": """
from opgen_runtime._schedule import rules
rules.cpu_schedule = lambda *arguments: rules.Schedule("stream", False, 1, 4, 1)
""",
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """What a process gets after a change: the stored program's bits, and the bits and kernels of a compiled call."""
    names = {}
    exec(SOURCE, names)
    rows = {0: opgen.Dim("rows", min=1, max=64)}
    exported = opgen.export(opgen.vjp(names["layer"]), (names["dy"], names["x"]), dynamic_shapes=(rows, rows))
    path = opgen.save({"gradient": exported}, tmp_path_factory.mktemp("stored") / "ops.opgen", ["cpu"])
    stored = np.asarray(opgen_runtime.load(path).programs["gradient"](names["dy"], names["x"]))
    np.testing.assert_allclose(stored, np.asarray(opgen.vjp(names["layer"])(names["dy"], names["x"])), atol=1e-8)

    def after(change):
        command = [sys.executable, "-c", SOURCE + change + CALLS, path]
        played, *compiled = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
        return played, compiled

    return after, after("")


@pytest.mark.slow_cases(but="partitioner")
@pytest.mark.parametrize("stage", CHANGES)
def test_a_stored_program_gives_the_same_bits_after_a_change_of(outcome, stage):
    after, (played, compiled) = outcome
    played_now, compiled_now = after(CHANGES[stage])
    assert compiled_now != compiled
    assert played_now == played
