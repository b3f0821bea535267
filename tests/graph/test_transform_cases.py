"""Transforms as data: entries, the reference, bundles and the suites."""

import json

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen_runtime._ops import transform_reference as reference
from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.check import check_case
from opgen_runtime._verify.compare import compare
from opgen_runtime._verify.suites import large_index, suite_checks, transform

X = np.zeros((3, 4), np.float32)
ODD = np.dtype({"names": ['a "b", c:d', "%0 = }"], "formats": ["i1", "f8"], "offsets": [0, 8], "itemsize": 24})


def formula(case):
    return case.planned()[0].problems[0].formula


def live(function, *inputs):
    return Case("transform", Case.from_call("transform", (function, *inputs), {}).arguments | {"function": function})


def entry(**keys):
    return Case.from_entry({"op": "transform", "shape": "3x4", **keys})


def test_a_function_written_alike_has_the_same_formula():
    def verbose(gate, up):
        unused = gate * 7  # noqa: F841
        return gate / (np.exp(-gate) + 1.0) * up

    assert formula(live(lambda v: 9 + v, X)) == formula(entry(function="add_5"))
    assert formula(live(verbose, X, X)) == formula(entry(function="opgen_runtime.functions:silu_mul"))
    assert formula(entry(function="lambda a, b: np.maximum(a, b)")) == formula(entry(function="numpy:maximum"))


@pytest.mark.parametrize(
    "op, positional, keywords",
    [
        ("transform", (lambda a, i, k: a * k + i, X.T, opgen.counting((4, 1), 7, "s8"), 2.5), {"size_limit": 9}),
        ("transform", (lambda a, b: (a, b, a > b), X.T, X.T.copy()), {"out": (None, opgen.discard, None)}),
        ("transform", (lambda p: p + 1, np.zeros(5, ODD)), {"dtype": ODD}),
        ("transform", (lambda a: (np.exp(np.full_like(a, 2)), a ** np.full_like(a, 2), np.nan), [1.0, 2.0]), {}),
        ("transform", (lambda a: sum(a * n for n in range(300)), X), {}),
        ("transform_reduce", (lambda i: i == 2**63 + 1, opgen.counting(2**37)), {"op": "any"}),
    ],
)
def test_entries_read_back(op, positional, keywords):
    case = Case.from_call(op, positional, keywords)
    again = Case.from_entry(json.loads(text := json.dumps(case.entry())))
    assert again.planned()[0] == case.planned()[0] and json.dumps(again.entry()) == text
    assert "%0" not in repr(formula(case))


@pytest.mark.parametrize(
    "function, cause",
    [
        ("x0 +", "neither"),
        ("expp(x0)", "did you mean 'exp'"),
        ("y + 1", "y is not a name"),
        ("x0 if x0 else 1", "is not a name"),
        ("print(x0)", "no function print"),
        ("x0.__class__", "is not a name"),
        ("x0 + 9 ** 9 ** 9", "too large"),
        ("(" * 500 + "x0" + ")" * 500, "neither"),
        ("x0" + " + 1" * 30_000, "100,000 characters"),
        ("missing_module:f", "cannot import"),
        ("opgen_runtime.functions:add5", "did you mean 'add_5'"),
        (5, "module:function"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_unreadable_functions(function, cause):
    with pytest.raises(opgen.InvalidArgument, match=cause):
        entry(function=function).planned()


@pytest.mark.parametrize(
    "function",
    [
        opgen_runtime.functions.silu_mul,
        lambda a, b: np.where(np.exp(a) > b, np.sin(a), np.sqrt(abs(b))),
        lambda a, b: np.floor(a * b) / 3,
    ],
)
def test_the_reference_is_tight(function):
    a, b = np.random.default_rng(0).uniform(0.5, 3, (2, 1000)).astype(np.float32)
    (expected,) = reference.each(function, [a, b], dtypes=[a.dtype])
    right = function(a, b)
    assert compare(right, expected).wrong == 0
    assert compare(right * np.float32(1 + 4e-6) + np.float32(1e-30), expected).wrong > 990


def test_the_verifier_notices_one_wrong_field():
    records = np.ones(9, "i8,f4")
    (expected,), got = reference.each(lambda p: p + 2**60, [records], dtypes=[records.dtype]), records.copy()
    got["f0"], got["f1"] = 2**60 + 1, 2**60
    assert compare(got, expected).wrong == 0
    got["f0"][4] += 1
    assert compare(got, expected).wrong == 1


def test_a_check_that_could_judge_nothing_does_not_pass():
    outcome = check_case(opgen._operators, entry(op="transform_reduce", function="exp(x0) == exp(x0)"), "cpu")
    assert outcome.status == "unsupported"


def test_a_large_case_with_an_unused_input_is_verified():
    case = entry(shape="500000", function="x0 + 5", inputs=[{}, {"counting": 0}])
    assert check_case(opgen._operators, case, "cpu").status == "passed"


def test_a_recorded_lambda_runs_from_a_bundle_with_other_numbers(tmp_path):
    def program(operators, k):
        x = np.arange(100, dtype=np.float32)
        shifted = operators.transform(lambda v, i: np.where(i % 2 == 0, v * k, -v), x, operators.counting(100))
        return shifted.tobytes(), operators.transform_reduce(lambda v: v > k, shifted, op="sum")

    with opgen.record() as calls:
        program(opgen, 2.0)
    calls.save(tmp_path / "ops.toml")
    opgen.build(tmp_path / "ops.toml", tmp_path / "ops.opgen")
    assert program(opgen_runtime.load(tmp_path / "ops.opgen"), 3.5) == program(opgen, 3.5)


def test_the_suites_hold_upstreams_cases(shared):
    upstream = json.loads((shared / "cases" / "transform.json").read_text())
    ours = [(arity, *it) for arity in (1, 2) for it in transform.CONFIGURATIONS]
    keys = ("arity", "in_dtype", "out_dtype", "identity_output", "size_limit")
    assert ours == [tuple(case[key] for key in keys) for case in upstream["cases"]]
    assert list(transform.SIZES) == upstream["sizes"]
    assert list(large_index.SIZES) == [case["size"] for case in upstream["large_cases"]]


def test_a_sample_of_the_suites_passes(device):
    checks = {check.name: check for check in suite_checks("transform", device)}
    assert len(checks) == 1080
    names = ["binary-s8-s8-size5096", "unary-pair_s16-pair_s32-identity-size211", "unary-f16-f16-size0"]
    for check in (*(checks[f"{name}-round2"] for name in names), large_index.check_size(1_000_003)):
        assert check.run(opgen._operators, device, 0).status == "passed", check.name
