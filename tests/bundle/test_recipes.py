"""Recipes and recordings. Planning compiles nothing, so whole recipes are checked here."""

import json
import random
import tomllib
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opgen
import opgen_runtime
from opgen._build.building import select
from opgen._build.recipe import read_recipe
from opgen._build.selection import calls_of
from opgen_runtime._bundle.calls import entry_of_call
from opgen_runtime._bundle.describe import entry_text
from opgen_runtime._bundle.fitting import why_unusable
from opgen_runtime._ops import OPERATORS, Case
from opgen_runtime._ops.cases import Planner
from opgen_runtime._schedule import geometry_of
from opgen_runtime._schedule.rules import default_kernel

STANDARD = Path(__file__).parents[2] / "artifacts" / "standard.toml"
X = np.ones((4, 8), np.float32)
ENTRY = '[[kernel]]\nop = "softmax"\nshape = "?x8"\n'


def entries(**table):
    return [request.entry for request in read_recipe({"kernel": [table]}).requests]


def test_lists_multiply_unless_a_list_is_the_value():
    assert len(entries(op=["softmax", "log_softmax"], shape=["?x?", [4, 8]], dtype=["f32", "f16"], axis=[0, 1])) == 16
    assert entries(op="softmax", shape=["?", 8], strides=[16, 2], post_ops=["relu", "exp"]) == [
        {"op": "softmax", "shape": "?x8", "strides": "16x2", "post_ops": ["relu", "exp"]}
    ]
    weights = [it["weights"] for it in entries(op="prelu", shape="2x3", weights=[[1, 3], {"dtype": ["f16", "f32"]}])]
    assert weights == ["1x3", {"dtype": "f16"}, {"dtype": "f32"}]


@pytest.mark.parametrize(
    "text, message",
    [
        (ENTRY + ENTRY.replace("softmax", "sofmax"), "entry 2: unknown operator 'sofmax'; did you mean 'softmax'"),
        (ENTRY + "dtpye = 'f16'", r"entry 1 \(softmax\): softmax has no key 'dtpye'; did you mean 'dtype'"),
        (ENTRY + "dtype = 'fp16'", "entry 1 .*did you mean 'f16'"),
        (ENTRY + "dtype = []", "entry 1: dtype is an empty list"),
        (ENTRY + "axis = 2", "entry 1 .*axis 2 is out of range"),
        (ENTRY + "axis = 2024-01-01", "entry 1 .*axis must be a whole number"),
        (ENTRY + "targets = ['cpu']", "targets belongs at the top"),
        (ENTRY + "variants = -1", "variants is a whole number"),
        (ENTRY + f"axis = {[0] * 200}\ndtype = {['f32'] * 200}", "40,000 combinations, and the limit is 10,000"),
        (ENTRY.replace("?x8", "?xN"), "entry 1 .*whole numbers or ?"),
        (ENTRY.replace("shape", "shaep"), "no key 'shaep'; did you mean 'shape'"),
        (ENTRY.replace("[[kernel]]", "[[kernels]]"), "did you mean 'kernel'"),
        (ENTRY.replace("[[kernel]]", "[kernel]"), "double brackets"),
        ("target = ['cpu']\n" + ENTRY, "did you mean 'targets'"),
        ("targets = ['rocm:gfx943']\n" + ENTRY, "targets: unknown AMD chip 'gfx943'.*gfx942"),
        ("format = 4\n" + ENTRY, "has format 4"),
        ('format = "2"\n' + ENTRY, "format is a whole number from 1 to 3, without quotes, not '2'"),
        ("format = true\n" + ENTRY, "format is a whole number"),
        ("format = 2.0\n" + ENTRY, "format is a whole number"),
        ("revision = 99\n" + ENTRY, "has revision 99, but this opgen reads revisions up to"),
        ('revision = "1"\n' + ENTRY, "revision is a whole number"),
        (ENTRY.replace("softmax", "transform") + "function = 'no_such_module:f'", "entry 1 .*cannot import"),
        (ENTRY.replace('"?x8"', "?x8"), "not valid TOML.*line 3"),
    ],
    ids=lambda it: it[-30:],
)
def test_mistakes_are_reported_by_entry_and_key(tmp_path, text, message):
    (tmp_path / "ops.toml").write_text(text)
    with pytest.raises(opgen.InvalidArgument, match=f"ops.toml.*{message}"):
        opgen.build(tmp_path / "ops.toml", tmp_path / "ops.opgen")


HUGE = {
    "headers": (lambda: "".join(f"[t{n}]\n" for n in range(270_000)), "250,000 values"),
    "entries": (lambda: ENTRY * 40_000, "10,000 entries"),
    "inline tables": (lambda: ENTRY + f"out = [{'{},' * 70_000}]", "60,000 tables"),
    "dotted headers": (lambda: "".join(f"[t{n}.a.b.c]\nd.e.f = 1\n" for n in range(11_000)), "60,000 tables"),
    "one dotted key": (lambda: "'a'." * 650_000 + "a = 1", "8 parts"),
    "multiplying tables": (
        lambda: ENTRY + f"dy = [{f'{{offset = {[0] * 99}, dtype = {[0] * 99}}},' * 50}]",
        "at least",
    ),
    "a wide table": (
        lambda: ENTRY + f"axis = {[0] * 9999}\n" + "".join(f"k{n} = 1\n" for n in range(999)),
        "1,001 keys",
    ),
    "tables in tables": (lambda: ENTRY + f"dy = {'{a = ' * 90}{[0] * 9999}{'}' * 90}", "a table within"),
    "a long number": (lambda: ENTRY + "axis = " + "9" * 5000, "not valid TOML"),
}


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_recipe_is_refused_before_it_takes_memory(tmp_path, kind):
    make, message = HUGE[kind]
    (path := tmp_path / "ops.toml").write_text(make())
    tracemalloc.start()
    try:
        with pytest.raises(opgen.InvalidArgument, match=message):
            read_recipe(path)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


def test_a_recipe_may_have_as_many_entries_as_combinations(tmp_path):
    (path := tmp_path / "ops.toml").write_text((ENTRY + "out = { dtype = 'u8' }\nsrc_scale = 0.5\n") * 10_000)
    assert len(read_recipe(path).requests) == 10_000


def test_strings_and_comments_count_towards_no_limit(tmp_path):
    marks = "{[.,=" * 100_000
    strings = ", ".join(f"{quote}{marks}{quote}" for quote in ('"', "'", '"' * 3, "'" * 3))
    (path := tmp_path / "ops.toml").write_text(f"# it's {marks}\n{ENTRY}dtype = [{strings}]")
    assert [it.entry["dtype"] for it in read_recipe(path).requests] == [marks] * 4


def test_a_recipe_saved_on_windows(tmp_path):
    (path := tmp_path / "ops.toml").write_text(ENTRY, encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(path).requests[0].entry == {"op": "softmax", "shape": "?x8"}
    path.write_text(ENTRY, encoding="utf-16")
    with pytest.raises(opgen.InvalidArgument, match="UTF-8"):
        read_recipe(path)


_SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.dictionaries(
        st.text(),
        st.recursive(_SCALARS, lambda it: st.lists(it) | st.dictionaries(st.text(), it), max_leaves=5),
        max_size=3,
    )
)
def test_a_written_entry_reads_back(entry):
    assert tomllib.loads(entry_text(entry)) == {"kernel": [entry]}


@pytest.fixture(scope="module")
def standard():
    """The standard recipe's f16 kernels for the CPU, CUDA and lavapipe."""
    recipe = read_recipe(STANDARD, ["cpu:x86-64-v3", "cuda:sm_90", "vulkan:llvmpipe"])
    chosen = [it for it in recipe.requests if it.entry["dtype"] == "f16" and "min" not in it.entry["op"]]
    chosen = [it for it in chosen if not it.entry["op"].startswith(("log_", "layer_norm", "cross_entropy"))]
    return select(recipe._replace(requests=chosen)).kernels()


def test_the_standard_recipe_has_every_operator_in_three_types():
    listed = {(it.entry["op"], it.entry["dtype"]) for it in read_recipe(STANDARD).requests}
    families = ("softmax", "prelu", "soft_margin_loss", "min", "max", "transform", "_norm", "cross_entropy")
    operators = [op for op in OPERATORS if any(family in op for family in families)]
    assert len(operators) >= 16
    assert listed >= {(op, dtype) for op in operators for dtype in ("f32", "f16", "bf16")}


def test_an_operator_on_the_graph_serves_any_shape_without_its_stepwise_kernels():
    entry = {"op": "cross_entropy", "dtype": "f16"}
    recipe = {"format": 1, "targets": ["cpu:x86-64-v3"], "kernel": [entry | {"shape": "*", "variants": {"cpu": 0}}]}
    ((target, kernels),) = select(read_recipe(recipe)).kernels().items()
    assert len(kernels) < 12

    def is_served(problem):
        alike = [it for it in kernels if it.formula == problem.formula]
        return any(not why_unusable(it, geometry_of(problem), target) for it in alike)

    for shape in ("3x5x77", "168", "1x168", "7x1", "1", "0x5", "2x3000000"):
        plans = Case.from_entry(entry | {"shape": shape}).plans()
        assert any(all(map(is_served, plan.problems)) for plan in plans), shape


def random_entry(chance):
    shape = [int(2 ** chance.uniform(0, 5 if n else 12)) for n in range(chance.randint(1, 5))]
    chance.shuffle(shape)
    along, weights = {"axis": chance.randrange(len(shape))}, {"shape": [chance.choice([1, it]) for it in shape]}
    choices = [
        *({"op": op, **along} for op in ("softmax", "softmax_backward", "max", "argmax")),
        {"op": "max", "index_dtype": "s32", **along},
        *({"op": op, "weights": weights | it} for op in ("prelu", "prelu_backward") for it in ({}, {"dtype": "f32"})),
        {"op": "soft_margin_loss", "reduction": chance.choice(["none", "sum", "mean"])},
        {"op": "soft_margin_loss_backward", "dy": chance.choice([0.5, "()", {}])},
        {"op": "transform", "function": chance.choice(["add", "add_5", "silu_mul"])},
    ]
    return {"shape": shape, "dtype": "f16", **chance.choice(choices)}


@pytest.mark.slow
def test_the_standard_recipe_serves_random_shapes_and_axes(standard):
    chance = random.Random(0)
    for call in (call for _ in range(500) for call in calls_of(random_entry(chance))):
        for target, kernels in standard.items():
            alike = [kernel for kernel in kernels if kernel.formula == call.problem.formula]
            assert any(not why_unusable(kernel, call.geometry, target) for kernel in alike), (target, call.entry)


def test_each_kernel_of_the_standard_recipe_has_small_witnesses_that_fit(standard):
    for target, kernels in standard.items():
        for kernel, wanted in kernels.items():
            calls = [it for entry in wanted.witnesses for it in calls_of(entry) if it.problem.formula == kernel.formula]
            assert calls
            assert all(it.size <= 2**20 and not why_unusable(kernel, it.geometry, target) for it in calls), kernel


def test_large_problems_get_the_compilers_own_kernel(standard, shared):
    listed = json.loads((shared / "cases" / "benchmark.json").read_text())
    for case in listed["cases"] if isinstance(listed, dict) else listed:
        if "out_dtype" in case:
            continue
        entry = {key: case[key] for key in ("axis", "layout", "strides", "reduction", "function") if key in case}
        entry |= {"weights": {"shape": case["weights"]}} if "weights" in case else {}
        op = case["op"].replace("log_", "").replace("min", "max")
        (call,) = calls_of(entry | {"op": op, "shape": case["dims"], "dtype": "f16"})
        for target in (it for it in standard if it.kind != "vulkan"):
            assert default_kernel(call.problem.formula, call.geometry, target) in standard[target], (target, case)


@pytest.mark.parametrize(
    "op, positional, keywords",
    [
        ("softmax", [X.astype(">f4")], {"src_scale": np.array([2.0]), "dtype": "u8"}),
        ("softmax", [np.broadcast_to(X[0], (3, 8))], {"post_ops": [("clip", -np.inf, 1), ("add", X[:1])]}),
        ("softmax", [np.ndarray((2, 3), np.float32, bytes(99), 1, (17, 5))], {}),
        ("prelu_backward", [X, [0.5] * 8, X], {"out": (None, np.empty(8, np.float32))}),
        ("transform", [lambda it: it["a"] * it["b"], np.zeros(5, [("a", "f4"), ("b", "i2")])], {}),
        ("transform", [lambda a: (a, a * 2), X], {"dtype": (None, "f16")}),
        ("transform", [lambda a: (a + 1, a * 2, a * 3), X], {"out": (opgen.discard, None, X.copy())}),
        ("transform", [np.add, [1, 2, 3], np.float64(3)], {}),
    ],
)
def test_a_calls_entry_states_the_same_problem(op, positional, keywords):
    OPERATORS[op](planner := Planner(), *positional, **keywords)
    (request,) = read_recipe(tomllib.loads(entry_text(entry_of_call(op, positional, keywords)))).requests
    assert [call.problem[:4] for call in calls_of(request.entry)] == [it[:4] for it in planner.plan.problems]


def program(ops, device):
    x = np.random.default_rng(0).standard_normal((6, 40), np.float32)
    half, gain = x.astype(np.float16), 3.5
    return [
        ops.softmax(x[:, ::-2], 0, device=device),
        ops.softmax([[1.0, 2.0]], dtype=np.float32, post_ops=[("add", np.float16(1)), "relu"], device="cpu"),
        ops.prelu(half, 0.25, device=device),
        *ops.max(x, axis=1, out=(np.empty(6, np.float32), None), device=device),
        ops.soft_margin_loss_backward(half, half, np.float16(2), device=device),
        ops.transform(lambda a, b: np.where(a > 0, a * gain, np.exp(b)), x, x[0], device=device),
        ops.transform_reduce(lambda i: i == 77, opgen.counting(1000), op="any", device=device),
    ]


def test_a_recorded_program_gives_the_same_bits_from_its_bundle(device, tmp_path, command):
    with opgen.record() as calls:
        compiled = program(opgen, device)
        program(opgen, device)
    opgen.argmax(compiled[0])
    assert len(calls) == 7
    calls.save(tmp_path / "ops.toml")
    ops = opgen_runtime.load(opgen.build(tmp_path / "ops.toml", tmp_path / "ops.opgen"))
    assert [it.tobytes() for it in program(ops, device)] == [it.tobytes() for it in compiled]
    assert command(f"verify {tmp_path / 'ops.opgen'} --device {device}")[0] == 0
