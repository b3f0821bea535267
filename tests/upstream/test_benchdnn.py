import re

import numpy as np
import pytest
from test_benchdnn_grammar import batch

from opgen._upstream import creation, data
from opgen._upstream.rule import Rule
from opgen_runtime._arrays.dtypes import DTYPES
from opgen_runtime._arrays.views import dense
from opgen_runtime._graph import Expected
from opgen_runtime._launch import Engine


def statuses(out):
    return re.findall(r"^\d+:(.*?) \(\d+ ms\) __REPRO: ", out, re.MULTILINE)


@pytest.mark.slow_cases(but="-B$")
@pytest.mark.parametrize("mode", ["C", "B"])
@pytest.mark.parametrize(("driver", "count"), [pytest.param("softmax", 104, marks=pytest.mark.slow), ("prelu", 32)])
def test_upstreams_smoke_files_pass(command, shared, driver, count, mode):
    file = shared / f"cases/benchdnn/{driver}/test_{driver}_smoke"
    status, out, _ = command(f"benchdnn --mode={mode} --{driver} --batch={file}")
    assert (status, statuses(out)) == (0, ["PASSED"] * count)


@pytest.mark.slow_cases("vulkan", but="line1")
@pytest.mark.parametrize(
    "line",
    [
        "--softmax --inplace=true,false --stag=aBx8b 2x19x5",
        "--softmax --ddt=s8 --attr-scales=src:common:64 --attr-post-ops=add:f32:per_oc --attr-dropout=0.25:7 9x40",
        "--prelu --dir=BWD_DW --sdt=bf16:f32 --stag=axb:any 4x16x3x4:1x16",
    ],
)
def test_problems_pass_on_each_device_and_their_lines_repeat_them(command, device, line):
    status, out, _ = command(f"benchdnn {line} --device {device}")
    assert (status, set(statuses(out))) == (0, {"PASSED"})
    repeat = out.splitlines()[0].partition("__REPRO: ")[2]
    assert repeat.startswith(f"--device={device} ")
    assert command(f"benchdnn {repeat}")[1].splitlines()[0].endswith(repeat)


def test_each_status_is_counted_as_upstream_does(command):
    status, out, _ = command(
        "benchdnn --start=1 --softmax 8x40 8x40 --axis=2 8x40 --reset --sdt=s32 8x40 --sdt=f16 --inplace=1 8x40 "
        "--reset --attr-post-ops=sum 8x40 --reset 9999999x9999999 --skip-impl=iree 8x40 "
        "--prelu --dir=BWD_DW --sdt=u8 4x16:1x16"
    )
    assert status == 1
    assert statuses(out) == [
        "SKIPPED (Skip-start option hit)",
        "PASSED",
        "INVALID_ARGUMENTS",
        "UNIMPLEMENTED",
        "SKIPPED (Invalid case)",
        "SKIPPED (Case not supported)",
        "SKIPPED (Not enough RAM)",
        "SKIPPED (Skip-impl option hit)",
        "MISTRUSTED",
    ]
    assert "\ntests:9 passed:1 skipped:5 mistrusted:1 unimplemented:1 invalid_arguments:1 failed:2 listed:0\n" in out
    assert "[2] axis 2 is out of range" in out


def test_the_other_modes(command):
    status, out, _ = command("benchdnn --softmax --mode=R 8x40 --mode=I 8x40 --mode=B 8x40 0x3 --mode=F 8x40_nrow")
    assert (status, statuses(out)) == (0, ["EXECUTED", "INITIALIZED", "PASSED", "PASSED", "PASSED"])
    fields = re.search("^perf,.*", out, re.MULTILINE)[0].split(",")
    assert (len(fields), fields[1], fields[3]) == (11, "cpu", "row")
    assert 0 < float(fields[7]) <= float(fields[9])
    out = command("benchdnn --mode=P --fix-times-per-prb=2 --perf-template=%DESC%/%Kiobytes% --softmax 8x40")[1]
    assert "\n8x40/2.56\n" in out


@pytest.mark.parametrize(("mode", "shape"), [("C", "8x40"), ("C", "20000x40"), ("B", "8x40")])
def test_a_kernel_that_misses_one_element_fails(command, fresh_calls, monkeypatch, mode, shape):
    ready = Engine.ready

    def faulty(engine, plan, device, launcher):
        run, last = ready(engine, plan, device, launcher), plan.problems[0].views[1].bounds()[1]

        def miss(memories, scalars):
            before = memories[1][last - 4 : last].copy()
            run(memories, scalars)
            memories[1][last - 4 : last] = before

        return miss

    monkeypatch.setattr(Engine, "ready", faulty)
    status, out, _ = command(f"benchdnn --mode={mode} --softmax {shape}")
    assert status == 1
    assert statuses(out)[0].startswith("FAILED (errors:1 total:" if mode == "C" else "FAILED")


def test_a_second_creation_that_misses_the_cache_fails(command, monkeypatch):
    monkeypatch.setattr(creation, "lookup", lambda source: None)
    status, out, _ = command("benchdnn --softmax 8x40")
    assert (status, statuses(out)) == (1, ["FAILED"])
    assert "not a cache hit" in out
    monkeypatch.setenv("OPGEN_CACHE_MB", "0")
    assert command("benchdnn --softmax 8x40")[0] == 0


def test_forward_rows_hold_one_run_whose_sign_changes_every_64_rows():
    rows = data.logits(dense((128, 40), DTYPES["f32"]), 1, DTYPES["f16"], np.random.default_rng(0))
    for number, row in enumerate(rows):
        base = -88 if number >= 64 else 88
        letters = "".join({-65504: ".", base + 2: "a", base + 1: "b", base: "c"}[it] for it in row)
        assert re.fullmatch(r"\.*a{1,2}b{2,5}c{5,8}\.*", letters)


def judged(options, dtype, got, wanted):
    (problem,) = batch(f"{options} {'1x16:1x16' if 'prelu' in options else '1x16'}")
    rule, wanted = Rule(problem), np.array([wanted], float)
    return rule(
        0, np.array([got]).astype(DTYPES[dtype]), Expected(wanted, np.zeros_like(wanted))
    ) is None, rule.mistrusted


@pytest.mark.parametrize(
    ("options", "dtype", "wanted", "near", "far"),
    [
        ("--softmax", "f32", 1, 1 + 10 * 2**-23, 1 + 11 * 2**-23),
        ("--softmax --dir=BWD_D --alg=LOGSOFTMAX", "f32", 1, 1 + 199 * 2**-23, 1 + 201 * 2**-23),
        ("--softmax", "f32", 0, 1e-6, 2e-6),
        ("--softmax", "bf16", 1, 1 + 2**-7, 1 + 2**-6),
        ("--softmax", "s8", 2.500001, 2, 4),
        ("--softmax", "s8", 2.5001, 3, 2),
        ("--softmax", "f16", np.nan, np.nan, 0),
        ("--softmax --attr-post-ops=linear:1", "f32", 1, 1 + 1.9e-5, 1 + 2.1e-5),
        ("--softmax --attr-post-ops=add:f32", "f16", 0.1, 0.104, 0.106),
        ("--prelu", "f32", 1, 1 + 2 * 2**-23, 1 + 3 * 2**-23),
    ],
)
def test_the_pointwise_rule(options, dtype, wanted, near, far):
    assert judged(options, dtype, [near], [wanted])[0]
    assert not judged(options, dtype, [far], [wanted])[0]


def test_log_softmax_with_an_attribute_is_judged_by_norm():
    options = "--softmax --alg=LOGSOFTMAX --attr-acc-mode=relaxed"
    assert judged(options, "f32", [-1e6, -2, 0], [-1e6, -1, -np.inf])[0]
    assert not judged(options, "f32", [-1e6, -20], [-1e6, -1])[0]
    assert not judged("--softmax --alg=LOGSOFTMAX", "f32", [-1e6, -2], [-1e6, -1])[0]


@pytest.mark.parametrize(
    ("options", "dtype", "limit"), [("--softmax", "f32", 8), ("--softmax", "u8", 15), ("--prelu", "f32", 8)]
)
def test_too_many_zeros_are_mistrusted(options, dtype, limit):
    for zeros in (limit, limit + 1):
        row = [0] * zeros + [1] * (16 - zeros)
        assert judged(options, dtype, row, row) == (True, zeros > limit)
