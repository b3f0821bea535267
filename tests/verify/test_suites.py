"""The suites hold upstream's cases, and a sample of each passes."""

import json
import shlex

import pytest

import opgen
from opgen._cli.options import case_of
from opgen_runtime._arrays.layouts import make_view
from opgen_runtime._devices import get_device
from opgen_runtime._verify.report import Report
from opgen_runtime._verify.runner import run_checks, select
from opgen_runtime._verify.suites import giant, prelu, suite_checks


def upstream(shared, name):
    return {case["id"]: case for case in json.loads((shared / "cases" / f"{name}.json").read_text())["cases"]}


def by_name(suite):
    return {check.name: check for check in suite_checks(suite, "cpu")}


@pytest.mark.parametrize(("suite", "count"), [("soft-margin-loss", 520), ("reduce-extreme", 84), ("prelu", 61)])
def test_sizes(suite, count):
    assert len(by_name(suite)) == count


def test_soft_margin_cases_are_upstreams(shared):
    ours = by_name("soft-margin-loss")
    theirs = {name: it for name, it in upstream(shared, "soft_margin_loss").items() if not it["excluded"]}
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        case, view = ours[name].cases[0], make_view(wanted["dims"], wanted["dtype"], strides=wanted["strides"])
        backward = wanted["direction"] == "backward"
        assert (case.op, case.arguments["reduction"]) == (
            "soft_margin_loss" + "_backward" * backward,
            wanted["reduction"],
        )
        out = view if backward or wanted["reduction"] == "none" else make_view([1], wanted["dtype"])
        assert case.views == [view] * (2 + backward) + [out]


def test_reduce_extreme_cases_are_upstreams(shared):
    ours, theirs = by_name("reduce-extreme"), upstream(shared, "reduce_extreme")
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        case = ours[name].cases[0]
        assert (case.op, case.arguments["axis"]) == (wanted["op"], wanted["dim"])
        assert case.first == make_view(wanted["dims"], wanted["dtype"])
        assert case.planned()[0].outputs[-1] == make_view(wanted["out_dims"], "s32")


def test_prelu_cases_are_upstreams(shared):
    ours, theirs = by_name("prelu"), upstream(shared, "prelu")
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        tensors = [
            (tuple(wanted.get(f"{it}_dims", wanted["src_dims"])), wanted[f"{it}_dtype"], wanted[f"{it}_tag"])
            for it in ("src", "weights", "dst")
        ]
        if wanted["expect"] == "ok":
            src, weights, dst = (make_view(*it) for it in tensors)
            passes = [[src, weights, dst]] + [[src, weights, dst, src, weights]] * wanted["backward"]
            assert [case.views for case in ours[name].cases] == passes
        else:
            error = {"invalid_argument": opgen.InvalidArgument, "unimplemented": opgen.Unimplemented}[wanted["expect"]]
            assert prelu.ERRORS[name.removeprefix("error-")] == (error, tuple(tensors))


def test_softmax_covers_every_pair_of_types():
    cases = [check.cases[0] for check in suite_checks("softmax", "cpu") if check.cases[0].op == "softmax"]
    assert len({(case.first.dtype, case.planned()[0].outputs[0].dtype) for case in cases}) == 8 * 8


def test_each_family_has_a_giant():
    cases = [check.cases[0] for check in suite_checks("giant", "cuda")]
    families = {case.planned()[0].problems[0].formula.family for case in cases if case.first.size > 2**32}
    assert families == {"softmax", "prelu", "soft_margin", "extreme", "transform"}


@pytest.mark.parametrize("suite", ["quick", "types", "softmax"])
def test_flags_read_back_as_the_same_call(suite):
    for check in suite_checks(suite, "cpu"):
        op, *words = shlex.split(check.flags)
        if op != "--suite":
            pairs = list(zip(words[::2], words[1::2]))
            given = {flag[2:]: value for flag, value in pairs}
            axis = int(given["axis"]) if "axis" in given else None
            settings = [value for flag, value in pairs if flag == "--set"]
            case = case_of(op, given["shape"], given["dtype"], given.get("layout"), axis, settings)
            assert case.planned() == check.cases[0].planned(), check.flags


@pytest.mark.slow_cases("vulkan", but="-softmax")
@pytest.mark.parametrize("suite", ["softmax", "prelu", "soft-margin-loss", "reduce-extreme"])
def test_a_sample_passes(suite, device):
    small = [check for check in suite_checks(suite, device) if check.nbytes < 50e6]
    report = Report(suite, get_device(device))
    results = list(run_checks(select(small, sample=3), opgen._operators, report))
    assert len(results) == 3
    for result in results:
        lacks_f64 = device == "vulkan" and "f64" in result.name and result.outcome.status == "unsupported"
        assert result.outcome.status == "passed" or lacks_f64, result.line()


@pytest.mark.slow_cases("vulkan", but="transform")
@pytest.mark.parametrize("entry", giant.ENTRIES[4::3], ids=lambda entry: entry["op"])
def test_giant_checks_at_a_small_size(entry, device):
    outcome = giant.periodic_check(entry, elements=2**19).run(opgen._operators, device, 0)
    assert outcome.status == "passed", outcome.message


def test_a_giant_is_unsupported_where_it_does_not_fit(monkeypatch):
    monkeypatch.setattr(giant, "host_memory", lambda: 2**30)
    (result,) = run_checks(suite_checks("giant", "cpu")[:1], opgen._operators, Report("giant", get_device("cpu")))
    assert result.outcome.status == "unsupported" and "2.1 GB" in result.outcome.message
