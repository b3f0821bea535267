import json

import pytest

import opgen
import opgen_runtime
from opgen._jit import candidates
from opgen._jit.compiler import Compiler
from opgen._jit.tuning_file import read_entries, save_choice
from opgen._tune.tuner import tune
from opgen_runtime._devices.targets import parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops.cases import Case
from opgen_runtime._schedule import Schedule, geometry_of
from opgen_runtime._verify.check import Outcome

CASE = Case.from_entry({"op": "prelu", "shape": "40x1x300"})
PROBLEM = CASE.planned()[0].problems[0]
CPU = parse_target("cpu")


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def chosen(problem=PROBLEM, target=CPU):
    return Scheduled(problem, Compiler(), [target]).choice


def prefer_unroll(monkeypatch, *unrolls):
    """Replace the clock, so that the test does not depend on speed."""

    def seconds(call, device, budget):
        call()
        unroll = call.args[0]._source._choice.kernel.schedule.unroll
        return unrolls.index(unroll) + 1 if unroll in unrolls else 9

    monkeypatch.setattr("opgen._tune.tuner.seconds_per_call", seconds)


def test_later_calls_use_the_winner_for_that_problem_only(tuning_file, monkeypatch):
    default = chosen()
    prefer_unroll(monkeypatch, 8)
    (tuned,) = tune(CASE, "cpu", Compiler())
    assert chosen() == tuned.choice != default
    assert tuned.choice.kernel.schedule.unroll == 8
    other = Case.from_entry({"op": "prelu", "shape": "41x1x300"}).planned()[0].problems[0]
    assert chosen(other).kernel == default.kernel
    assert json.loads(tuning_file.read_text())["format"] == 1


@pytest.mark.parametrize("shape", ["40x1x300", "?x?x?"])
def test_bundles_get_the_winner(tuning_file, tmp_path, monkeypatch, shape):
    prefer_unroll(monkeypatch, 8)
    (tuned,) = tune(CASE, "cpu", Compiler())
    monkeypatch.setattr(opgen._operators, "_source", Compiler())
    path = opgen.build({"variants": 0, "kernel": [{"op": "prelu", "shape": shape}]}, tmp_path / "ops.opgen")
    assert Scheduled(PROBLEM, opgen_runtime.load(path)._operators._source, [CPU]).choice == tuned.choice


def test_a_faster_schedule_that_fails_verification_is_rejected(tuning_file, monkeypatch):
    prefer_unroll(monkeypatch, 8)
    monkeypatch.setattr(
        "opgen._tune.tuner.check_case",
        lambda ops, case, device: Outcome("failed" if ops._source._choice.kernel.schedule.unroll == 8 else "passed"),
    )
    (tuned,) = tune(CASE, "cpu", Compiler())
    assert tuned.rejected > 0
    assert chosen().kernel.schedule.unroll != 8


def test_an_edited_schedule_is_not_believed(tuning_file):
    default = chosen()
    save_choice(geometry_of(PROBLEM), default._replace(spread=default.spread._replace(team=0)), {})
    assert len(read_entries()) == 1
    assert chosen() == default


@pytest.mark.parametrize(
    "edit",
    [
        {"team": 96},
        {"team": 2048},
        {"splits": 0},
        {"threads": 100},
        {"width": 8},
        {"unroll": 0},
        {"unroll": 2.0},
        {"mode": "quick"},
        {"column": True},
        {"solo": True},
        {"flat": True},
        {"cluster": 3},
        {"loads": 2},
        {"x": 1},
    ],
    ids=str,
)
def test_a_gpu_schedule_is_believed_only_if_it_is_right(tuning_file, edit):
    target = parse_target("cuda:sm_90")
    default = chosen(target=target)
    save_choice(geometry_of(PROBLEM), default._replace(spread=default.spread._replace(splits=3)), {})
    assert chosen(target=target).spread.splits == 3 != default.spread.splits
    stored = json.loads(tuning_file.read_text())
    next(iter(stored["entries"].values()))["schedule"] |= edit
    tuning_file.write_text(json.dumps(stored))
    assert chosen(target=target) == default


def test_a_file_of_format_1_still_applies(tuning_file):
    schedule = {"mode": "stream", "column": False, "threads": 128, "width": 4, "unroll": 4}
    schedule |= {"ragged": False, "solo": False, "team": 128, "splits": 6}
    entries = {"0482588ef0542a9f4fdcbf2633923174": {"target": "cuda:sm_90", "schedule": schedule}}
    tuning_file.write_bytes(
        b"\xef\xbb\xbf" + json.dumps({"format": 1, "entries": entries}, indent=1).replace("\n", "\r\n").encode()
    )
    choice = chosen(target=parse_target("cuda:sm_90"))
    assert choice.kernel.schedule._asdict() | choice.spread._asdict() == Schedule._field_defaults | schedule | {
        "flat": False,
        "lockstep": False,
    }


@pytest.mark.parametrize(("text", "message"), [("{", "not a tuning file"), ('{"format": 2, "entries": 1}', "format 2")])
def test_a_damaged_or_newer_file_is_named(tuning_file, text, message):
    tuning_file.write_text(text)
    with pytest.raises(opgen.InvalidArgument, match=message):
        chosen()


@pytest.mark.no_compile
def test_a_products_entry_names_its_tile(tuning_file):
    entry = {"op": "fuse", "function": "x0 @ x0.T", "shape": "900x512", "dtype": "f16"}
    (problem,), target = Case.from_entry(entry).planned()[0].problems, parse_target("cuda:sm_90")
    default, *others = candidates(problem.formula, geometry := geometry_of(problem), target)
    twin = next(it for it in others if (it.kernel.schedule, it.spread) == (default.kernel.schedule, default.spread))
    save_choice(geometry, twin, {})
    assert chosen(problem, target) == twin != default
    tuning_file.write_text(tuning_file.read_text().replace('"wgmma ', '"wgmma 1'))
    assert chosen(problem, target) == default
