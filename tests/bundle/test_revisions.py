"""A file is planned as the revision that it names."""

import threading
import tomllib

import numpy as np
import pytest

import opgen
from opgen._build import read_recipe
from opgen_runtime import _revisions
from opgen_runtime._graph import Trace
from opgen_runtime._launch import KernelSource
from opgen_runtime._ops import Operators
from opgen_runtime._revisions import NEWEST, UNNAMED, current_revision, in_force, planning_as, revision_cache

pytestmark = pytest.mark.no_compile

EMPTY = np.ones((0, 4), np.float32)  # A call on it needs no kernel.


class Released(KernelSource):
    revision = UNNAMED
    choose = module = None


@pytest.fixture(autouse=True)
def a_change(monkeypatch):
    monkeypatch.setitem(_revisions.CHANGES, "a change", NEWEST)


def test_a_change_is_off_in_the_block_and_thread_of_an_older_revision_alone():
    elsewhere, asked = [], revision_cache(4)(in_force)
    thread = threading.Thread(target=lambda: elsewhere.append(asked("a change")))
    with planning_as(UNNAMED):
        assert not asked("a change")
        thread.start()
        thread.join()
    assert asked("a change") and elsewhere == [True]
    assert set(_revisions.CHANGES.values()) <= set(range(UNNAMED + 1, NEWEST + 1))


@pytest.mark.parametrize(
    "call",
    [
        lambda ops, function: ops.fuse(function)(EMPTY),
        lambda ops, function: ops.fuse(function).explain(EMPTY),
        lambda ops, function: ops.vjp(function)(EMPTY, EMPTY),
        lambda ops, function: ops.transform(function, EMPTY),
    ],
    ids=["fuse", "explain", "vjp", "transform"],
)
def test_a_kept_trace_serves_only_its_own_revision(call, monkeypatch):
    traced, start = [], Trace.__init__
    monkeypatch.setattr(
        Trace, "__init__", lambda *it, **named: traced.append(in_force("a change")) or start(*it, **named)
    )
    function = eval("lambda x: np.tanh(x)")  # New code, which has no kept trace yet.
    call(opgen, function)
    assert set(traced) == {True}
    traced.clear()
    call(Operators(Released()), function)
    assert set(traced) == {False} and current_revision() == NEWEST


@pytest.mark.parametrize(
    ("header", "function", "revision"),
    [
        ({"format": 1}, "x0 + 1", UNNAMED),
        ({"format": 2}, "x0 + 1", UNNAMED),
        ({"format": 2}, "numpy:exp", NEWEST),
        ({"format": 2, "revision": NEWEST}, "x0 + 1", NEWEST),
        ({"format": 3, "revision": UNNAMED}, "numpy:exp", UNNAMED),
        ({"format": 3}, "x0 + 1", NEWEST),
        ({}, "x0 + 1", NEWEST),
    ],
)
def test_the_revision_of_a_recipe(header, function, revision):
    entry = {"op": "transform", "shape": "4", "function": function}
    assert read_recipe(header | {"kernel": [entry]}).revision == revision


def test_a_recording_names_the_revision_that_traced_it(tmp_path):
    with opgen.record() as calls:
        Operators(Released()).fuse(np.tanh)(EMPTY)
        with pytest.warns(UserWarning, match="left out of the recording: it was traced by planner revision"):
            opgen.fuse(np.exp)(EMPTY)
    calls.save(tmp_path / "old.toml", ["cpu"])
    assert tomllib.loads((tmp_path / "old.toml").read_text())["revision"] == UNNAMED and len(calls) == 1
