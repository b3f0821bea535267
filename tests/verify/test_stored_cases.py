"""A program's stored cases: that they pass a sound program, fail a wrong one, and say so where they cannot tell."""

import json
import zipfile
import zlib

import ml_dtypes
import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._build.writer import zipped
from opgen._cases import cases_for, ensemble, references
from opgen._jit import resolve_target
from opgen_runtime import _graph
from opgen_runtime._archive import MANIFEST, MANIFEST_CHECKSUM, WEIGHTS, checksum
from opgen_runtime._extents import evaluator
from opgen_runtime._ops import OPERATORS
from opgen_runtime._program import Alternative, Variant
from opgen_runtime._verify.playing import _judged

BF16 = ml_dtypes.bfloat16
ROWS = opgen.Dim("rows", min=1, max=1_000_000)
GAINS = np.linspace(0.5, 2, 48, dtype=np.float32)


def centred(x):
    return (x - x.mean(0)) * GAINS if x.shape[0] != 77 else x * GAINS


def cases_of(program, *targets):
    return cases_for(program.source, [program.program_on(resolve_target(it)) for it in targets or ["cpu"]])


def inputs_of(program, case):
    return [it.array(view.shape) for it, view in zip(case.inputs, program.source.views(case.extents))]


def wrong_in(case, *results):
    return sum(_judged(np.asarray(results[it.output]), it).wrong for it in case.samples if it.positions.size)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    x = np.zeros((4, 48), np.float32)
    program = opgen.export(centred, (x,), dynamic_shapes=({0: ROWS},), variants={"cpu": 3})
    return opgen.save({"centred": program}, tmp_path_factory.mktemp("cases") / "ops.opgen", ["cpu"])


def altered(bundle, path, change):
    """With checksums that match, as if the build had gone wrong. `change` gets the steps and all the members."""
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (it for it in members if it.startswith("steps/"))
    manifest, steps = json.loads(members[MANIFEST]), json.loads(members[name])
    change(steps, members)
    members[name], weights = json.dumps(steps).encode(), members.pop(WEIGHTS)
    manifest["checksums"] = {it: checksum(members[it]) for it in manifest["checksums"]}
    for place in manifest["weights"].values():
        place[2] = zlib.crc32(weights[place[0] :][: place[1]])
    members[MANIFEST] = json.dumps(manifest).encode()
    members[MANIFEST_CHECKSUM] = checksum(members[MANIFEST]).encode()
    path.write_bytes(b"".join(zipped(members, [weights])))
    return path


def test_a_sound_program_passes_without_the_planner(command, bundle, monkeypatch):
    for name in ("_graph.nodes.Node.__init__", "_problems.Problem.__new__", "_schedule.Kernel.__new__"):
        monkeypatch.setattr(f"opgen_runtime.{name}", None)
    status, out, _ = command(f"verify {bundle}", "opgen_runtime")
    assert status == 0 and "0 failed, 0 unsupported" in out and "rows=77 " in out and "/variant1 " in out


def other_weight(steps, members):
    members[WEIGHTS] = members[WEIGHTS].replace(GAINS[30].tobytes(), np.float32(GAINS[30] * 1.001).tobytes())


def lost_step(steps, members):
    del steps["variants"][0]["steps"][0]


def rare_branch(steps, members):
    (step,) = min(steps["variants"], key=lambda it: len(it["steps"]))["steps"]
    step["bindings"][:2] = [step["bindings"][0]] * 2


def other_scalar(steps, members):
    for step in steps["variants"][0]["steps"]:
        step["scalars"] = [[dtype, (3.0).hex()] for dtype, _ in step["scalars"]]


def idle_last_resort(steps, members):
    choice = next(it for it in steps["choices"] if len(it) > 1)
    choice[-1]["words"][2:4] = [0, 0]


def idle_copy(steps, members):
    steps["relayouts"][-1]["choices"][0][-1]["words"][2:8] = [0] * 6


@pytest.mark.parametrize("change", [other_weight, lost_step, rare_branch, other_scalar, idle_last_resort, idle_copy])
def test_a_wrong_program_fails(command, bundle, tmp_path, change):
    status, out, _ = command(f"verify {altered(bundle, tmp_path / 'bad.opgen', change)} --quiet")
    assert status == 1 and "failed      centred/" in out
    assert command(out.partition("repeat: opgen ")[2].splitlines()[0])[0] == 1


def test_a_damaged_weight_or_case_is_found(command, bundle, tmp_path):
    (path := tmp_path / "bad.opgen").write_bytes(bundle.read_bytes().replace(GAINS[30:32].tobytes(), bytes(8)))
    status, _, error = command(f"verify {path}")
    assert status == 2 and "the weight" in error
    altered(bundle, path, lambda steps, members: members.update({"cases/0.bin": b""}))
    status, _, error = command(f"verify {path}")
    assert status == 2 and "damaged" in error


def test_cases_are_small(bundle):
    with zipfile.ZipFile(bundle) as archive:
        assert sum(it.compress_size for it in archive.infolist() if it.filename.startswith("cases/")) < 64_000


def test_each_kernel_of_each_target_fits_a_case():
    shapes = ({0: opgen.Dim("rows"), 1: opgen.Dim("columns")},)
    program = opgen.export(lambda x: x - x.mean(-1, keepdims=True), (np.zeros((3, 8), BF16),), dynamic_shapes=shapes)
    targets = ["cpu:aarch64", "cuda:sm_90"]
    values = [evaluator(it.extents) for it in cases_of(program, *targets).cases if it.is_telling]
    for target in targets:
        variants = [it for it in program.program_on(resolve_target(target)).variants if isinstance(it, Variant)]
        uses = [(it, each) for it in variants for step in it.steps for each in step.alternatives]
        uses = [(it, each) for it, each in uses if isinstance(each, Alternative)]
        reached = {each.module for it, each in uses if any(at(it.guard) and at(each.guard) for at in values)}
        assert reached == {each.module for _, each in uses}


def test_cases_are_of_the_source_at_export_and_owe_nothing_to_the_example():
    state, x = {"table": np.arange(8.0), "gain": 3}, np.full((2, 8), 123.456)
    fused = opgen.export(lambda x: x * state["gain"] + state["table"], (x,), dynamic_shapes=({0: ROWS},))
    mapped = opgen.export(opgen.transform, (lambda x: x * state["gain"], x))
    state["gain"], state["table"][:] = 5, 0
    for program, table in ((fused, np.arange(8.0)), (mapped, 0)):
        for case in cases_of(program).cases:
            (x,) = inputs_of(program, case)
            assert 123.456 not in x and not wrong_in(case, x * 3 + table) and wrong_in(case, x * 5)


def test_a_source_with_other_shapes_than_its_program_stops_the_save(tmp_path):
    def two_faced(x):
        return x[1:] * 2 if type(x.shape[0]) is int and x.shape[0] == 19 else x * 2

    program = opgen.export(two_faced, (np.zeros(4),), dynamic_shapes=({0: ROWS},))
    with pytest.raises(opgen.CompileError, match="at rows=19 the program would give 19 f64, but its source gives 18"):
        cases_of(program)


def test_other_data_is_tried_where_the_first_is_out_of_range():
    table = np.arange(10.0)
    program = opgen.export(lambda x, at: np.log(1 - x * x) + table[at + 9], (np.zeros(50), np.zeros(50, np.int32)))
    (case,) = cases_of(program).cases
    x, at = inputs_of(program, case)
    assert case.is_telling and not wrong_in(case, np.log(1 - x * x) + table[at + 9])


def test_a_program_without_a_case_is_unchecked_and_not_passed(command, tmp_path):
    table = np.arange(10, dtype=np.float32)
    program = opgen.export(lambda at: table[at - 5000], (np.zeros(50, np.int32),))
    status, out, _ = command(f"verify {opgen.save({'far': program}, tmp_path / 'far.opgen', ['cpu'])} --quiet")
    assert status == 1 and "unchecked: no case could be made" in out and "index" in out


def test_a_deep_model_gets_ranges_that_a_wrong_layer_breaks():
    def model(x, layers):
        for up, down in layers:
            h = x.astype("f4") / np.sqrt((x.astype("f4") ** 2).mean() + 1e-5)
            h = np.maximum((up.astype("f4") * h.astype(BF16).astype("f4")).sum(-1), 0).astype(BF16)
            x = ((down.astype("f4") * h.astype("f4")).sum(-1) + x.astype("f4")).astype(BF16)
        return x

    layers = [(np.zeros((96, 256), BF16), np.zeros((256, 96), BF16)) for _ in range(12)]
    program = opgen.export(model, (np.zeros(256, BF16), layers))
    (case,) = cases_of(program).cases
    x, *weights = inputs_of(program, case)
    layers = [*zip(weights[::2], weights[1::2])]
    assert case.is_telling and not wrong_in(case, model(x, layers))
    for lost in (0, 6, 11):
        assert wrong_in(case, model(x, layers[:lost] + layers[lost + 1 :]))


FUNCTIONS = {
    "views": lambda x, at: (x.T[::-2, 1:].reshape(-1, 3, 11) * 2).sum(1)[:, None].T + 1,
    "regrouped": lambda x, at: np.exp(x).reshape(60, 34).max(0) + np.concatenate([x * 3, x + 1], 1).reshape(-1, 34),
    "columns": lambda x, at: (x - x.mean(0)) / x.std(0, ddof=1),
    "norm": lambda x, at: opgen.layer_norm(np.exp(x)) + x.max(1)[::-1, None],
    "total": lambda x, at: np.logaddexp.reduce(x / 3, None) + (x * x).sum() * x[:2, :3].prod(),
    "indices": lambda x, at: np.take_along_axis(np.tanh(x), at, 1) + x[at[:, 0] % 34, :5],
    "rows": lambda x, at: np.cumsum(x * 0.3, 1) + np.argmax(x, 0) + opgen.top_k(x, 60)[0],
    "steps": lambda x, at: np.rint(x / abs(x).max(-1, keepdims=True) * 127).astype(np.int8) + (at[:, :1] > 7),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_box_by_box_an_ensemble_gives_what_the_evaluator_does(function, monkeypatch):
    for name, small in {"_PIECE": 50, "_KEPT": 70, "_SAMPLED_ELEMENTS": 90}.items():
        monkeypatch.setattr(ensemble, name, small)
    random = np.random.default_rng(0)
    inputs = random.standard_normal((34, 60), np.float32), random.integers(-60, 60, (34, 5))
    graph = _graph.graph_of(function, inputs)
    positions, runs = ensemble.Ensemble(graph.results, inputs, graph.scalars).sampled(graph.results[0])
    _, low, high, unsure = (
        it.ravel()[positions] for it in np.broadcast_arrays(*_graph.evaluate(graph.results, inputs, graph.scalars)[0])
    )
    assert (positions[0], positions[-1]) == (0, graph.results[0].size - 1) and not unsure.all()
    assert ((low <= runs[0]) & (runs[0] <= high) | unsure).all()


def test_large_calls_of_operators_are_sampled():
    x, w = np.empty((1024, 2100), np.float32), np.empty(2100, np.float32)
    program = opgen.export(opgen.softmax, (x,), {"axis": 0, "post_ops": [("mul", w[None])]})
    (case,) = cases_of(program).cases
    x, gains = inputs_of(program, case)
    powers = np.exp(x.astype(np.float64))
    assert not wrong_in(case, powers / powers.sum(0) * gains) and wrong_in(case, powers / powers[1:].sum(0) * gains)
    program = opgen.export(opgen.prelu_backward, (np.array(x), w, np.array(x)))
    (case,) = cases_of(program).cases
    x, w, dy = inputs_of(program, case)
    dx, terms = np.where(x > 0, dy, dy * w), np.where(x > 0, 0, dy * x.astype(np.float64))
    assert not wrong_in(case, dx, terms.sum(0)) and wrong_in(case, dx, terms[:-1].sum(0))


@pytest.mark.slow
@pytest.mark.parametrize("is_estimated", [False, True], ids=["bounded", "estimated"])
@pytest.mark.parametrize("op", OPERATORS)
def test_every_operators_examples_pass_as_programs(command, op, is_estimated, device, tmp_path, monkeypatch):
    if is_estimated:
        monkeypatch.setattr(references, "_EXACT_WORK", 0)
        monkeypatch.setattr(references, "_MOST_FOR_REFERENCE", 2**40)
    examples = OPERATORS[op].definition.examples
    entries = [
        {"name": f"p{n}", "op": op, **{key: it for key, it in each.items() if key != "out"}}
        for n, each in enumerate(examples)
    ]
    path = opgen.build({"kernel": entries}, tmp_path / "ops.opgen", [device])
    status, out, _ = command(f"verify {path} --quiet --device {device}")
    assert status == 0 and "0 failed, 0 unsupported" in out, out
    assert len(opgen_runtime.load(path, device).programs) == len(examples)
