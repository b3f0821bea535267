"""The tuning files of earlier releases still apply."""

import json
from pathlib import Path

import pytest

from opgen._jit import Compiler, problem_key
from opgen_runtime._devices import parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._revisions import UNNAMED, current_revision
from opgen_runtime._schedule import Schedule

pytestmark = pytest.mark.no_compile

DATA = Path(__file__).parents[1] / "data"


def tuned_calls(path):
    """The entries of each call and target, in the order of its launches."""
    calls = {}
    for entry in json.loads(path.read_text())["entries"].values():
        calls.setdefault((entry["case"], entry["target"]), []).append(entry)
    return calls.values()


def check_applied(path, monkeypatch):
    monkeypatch.setenv("OPGEN_TUNING_FILE", str(path))
    compiler = Compiler()
    for entries in tuned_calls(path):
        # What was a call's only plan may now be one that it falls back on.
        plan = next(it for it in Case.from_entry(entries[0]["entry"]).plans() if len(it.problems) == len(entries))
        for problem, entry in zip(plan.problems, entries):
            kernel, spread, _ = Scheduled(problem, compiler, [parse_target(entry["target"])]).choice
            assert kernel.schedule._asdict() | spread._asdict() == Schedule._field_defaults | entry["schedule"], entry


@pytest.mark.parametrize("release", ["release1", "release2"])
def test_every_entry_applies(release, monkeypatch):
    check_applied(DATA / release / "tuning.json", monkeypatch)


def test_an_entry_follows_its_problem_to_a_new_key(monkeypatch):
    """As when a revision changes the formula."""

    def changed(*arguments):
        return problem_key(*arguments) + "changed" * (current_revision() != UNNAMED)

    monkeypatch.setattr("opgen._jit.tuning_file.problem_key", changed)
    check_applied(DATA / "release2" / "tuning.json", monkeypatch)
