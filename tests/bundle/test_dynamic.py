"""Recordings that serve every extent. Most of these only choose kernels, or compile just those that a call gets."""

import collections
import tomllib

import ml_dtypes
import numpy as np
import pytest

import opgen
import opgen_runtime
import small_transformer
from opgen._build import read_recipe, select
from opgen._jit import Compiler
from opgen_runtime._bundle import Archive, BundleSource, Stored, read_problem, why_unusable
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Operators
from opgen_runtime._ops.function_entries import stand_in
from opgen_runtime._schedule import default_kernel, geometry_of
from opgen_runtime._tensors import view_of_array
from opgen_runtime._verify import fused_problem

CUDA = parse_target("cuda:sm_90")


class Unbuilt(BundleSource):
    """The kernels that a recipe's bundle would have, each compiled when it is first used."""

    def __init__(self, recipe, targets):
        read = read_recipe(recipe, targets)
        self.chosen, self.revision = select(read).kernels(), read.revision
        self.path, self.targets, self.formulas = "the bundle", [*self.chosen], []
        self._listed = collections.defaultdict(list)
        for target, kernels in self.chosen.items():
            for kernel, wanted in kernels.items():
                self._listed[target, kernel.formula].append(Stored(kernel, "", (), wanted.pins))
        super().__init__(self)
        self.module = Compiler().module

    def check_revision(self):
        pass

    def kernels(self, target, formula):
        return self._listed[target, formula]


class Dry(Operators):
    """Takes calls as far as their kernels. `steps` has those of each call."""

    def __init__(self, source, target=CUDA):
        super().__init__(source)
        self.targets, self.steps = [target], []

    def call(self, rule, options, inputs, outs, device, scalars=()):
        views = [tuple(it if it is None else view_of_array(it) for it in arrays) for arrays in (inputs, outs)]
        plan = self.plan_for(rule, options, *views, self)
        self.steps.append([Scheduled(it, self._source, self.targets) for it in plan.problems])
        return [*map(stand_in, plan.outputs)]


def recorded(program, folder, header=""):
    with opgen.record() as calls:
        program(Dry(Compiler()))
    calls.save(path := folder / "recipe.toml", ["cpu"], dynamic=True)
    path.write_text(header + path.read_text())
    return path


@pytest.mark.slow
def test_a_transformer_recorded_at_one_length_runs_at_others(tmp_path):
    recipe = recorded(lambda ops: small_transformer.infer(ops, 37), tmp_path, "variants = 0\n")
    small_transformer.check(Operators(Unbuilt(recipe, ["cpu"])), [1, 2, 16, 300])


def test_training_is_served_at_every_extent_and_mostly_by_the_compilers_own_kernels(tmp_path):
    def train(ops, length, batch=1):
        return [*small_transformer.train(ops, length, batch, ml_dtypes.bfloat16)]

    source = Unbuilt(recorded(lambda ops: train(ops, 37), tmp_path), [str(CUDA)])
    assert len(source.chosen[CUDA]) < 430
    for batch, length in [(1, 1), (1, 2), (1, 4), (1, 8), (1, 64), (3, 1), (2, 211)]:
        train(Dry(source), length, batch)
    small_transformer.infer(decoding := Dry(source), 1, dtype=ml_dtypes.bfloat16)
    small_transformer.infer(own := Dry(Compiler()), 1, dtype=ml_dtypes.bfloat16)
    assert [*map(len, decoding.steps)] == [*map(len, own.steps)]
    train(long := Dry(source), 1000)
    for step in (it for steps in long.steps for it in steps if np.prod(it.problem.shape) > 2**17):
        assert step.choice.kernel == default_kernel(step.problem.formula, geometry_of(step.problem), CUDA)
    for kernel, wanted in source.chosen[CUDA].items():
        geometries = [geometry_of(read_problem(it, kernel.formula)) for it in wanted.witnesses]
        assert geometries and all(it.reach <= 2**20 and not why_unusable(kernel, it, CUDA) for it in geometries)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def in_place(ops, x):
    return ops.fuse(lambda x: x[::-1] - x.mean(0))(x, out=x)


PROGRAMS = {
    "softmax": lambda ops, n, m: ops.softmax(ones(n, 2 * m)[:, ::2], out=ones(n, m, dtype="f2")),
    "weights": lambda ops, n, m: (ops.prelu(ones(n, m, 2), ones(m)), ops.rms_norm(ones(2, n, m, dtype="f2"), ones(m))),
    "norm": lambda ops, n, m: ops.layer_norm_backward(ones(2, n, m), ones(m), ones(2, n, m)),
    "loss": lambda ops, n, m: ops.cross_entropy(ones(2, n, m), ones(2, n, dtype="i8"), ones(m)),
    "outputs": lambda ops, n, m: ops.max(ones(n, m), out=(ones(n), ones(n, dtype="i4"))),
    "transform": lambda ops, n, m: ops.transform(lambda a, b: (a + b, a * b), ones(n, 1), ones(m)),
    "chain": lambda ops, n, m: ops.fuse(lambda x: x / abs(x - x.mean(1, keepdims=True)).max(1)[:, None])(ones(n, m)),
    "views": lambda ops, n, m: ops.fuse(lambda x: (x.T.reshape(-1) * 2, x[:, 1:].sum(1)))(ones(n, m)),
    "ordered": lambda ops, n, m: ops.fuse(lambda x: opgen.top_k(np.cumsum(x * x, 1), min(m, 3)))(
        ones(n, m, dtype="f2")
    ),
    "in place": lambda ops, n, m: in_place(ops, ones(n, m)),
}


@pytest.mark.slow_cases(but="^(softmax|norm|in place)$")
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_extents_are_served(name, tmp_path):
    source = Unbuilt(recorded(lambda ops: PROGRAMS[name](ops, 5, 12), tmp_path, "variants = 0\n"), [str(CUDA)])
    for extents in [(1, 1), (1, 7), (7, 1), (6, 6), (1000, 3), (1, 2**21 + 1)]:
        PROGRAMS[name](ops := Dry(source), *extents)
        assert all(ops.steps)


def test_a_recipe_may_leave_some_extents_of_a_fused_function_open():
    entry = {"op": "fuse", "shape": "?x64", "function": "x0 / abs(x0).max(-1, keepdims=True)"}
    rows, both = (Unbuilt({"kernel": [entry | {"shape": it}]}, [str(CUDA)]) for it in ("?x64", "?x?"))
    assert len(rows.chosen[CUDA]) < len(both.chosen[CUDA])
    (ops := Dry(rows)).fuse(lambda x: x / abs(x).max(-1, keepdims=True))(ones(10**5, 64))
    ((step,),) = ops.steps
    assert step.choice.kernel == default_kernel(step.problem.formula, geometry_of(step.problem), CUDA)
    with pytest.raises(opgen.InvalidArgument, match=r"at the shape 120x64, .* dynamic = true"):
        select(read_recipe({"kernel": [entry | {"function": "reshape(x0, (37, 8, 8))"}]}))


def test_save_tells_the_targets_that_it_chose(tmp_path, capsys):
    with opgen.record() as calls:
        Dry(Compiler()).softmax(ones(3))
    calls.save(path := tmp_path / "recipe.toml")
    told = capsys.readouterr().err
    assert str(get_device("cpu").targets[0]) in told and "will not run on" in told and "cuda" in told
    calls.save(path, ["cpu:x86-64-v4", "cuda:sm_90"])
    assert "without AVX-512" in path.read_text() and "older than sm_90" in path.read_text()
    assert tomllib.loads(path.read_text())["format"] == 3 and not capsys.readouterr().err


def picked(x, at):
    return (np.take_along_axis(x, at, 1) - x.mean(1, keepdims=True)).sum()


def test_a_bundle_of_fused_kernels_runs_verifies_and_explains_a_miss(tmp_path, command, monkeypatch):
    x, at = np.random.default_rng(0).standard_normal((6, 20), np.float32), np.arange(6)[:, None]
    with opgen.record() as calls:
        value, gradient = opgen.value_and_grad(picked)(x, at)
    calls.save(tmp_path / "recipe.toml", ["cpu"])
    ops = opgen_runtime.load(path := opgen.build(tmp_path / "recipe.toml", tmp_path / "ops.opgen"))
    assert Archive(path).format == 3
    for got, expected in zip(ops.value_and_grad(picked)(x, at), (value, gradient), strict=True):
        assert got.tobytes() == expected.tobytes()
    with pytest.raises(opgen.KernelNotFound, match=r'(?s)tanh\(x0\).* \? .*function = "tanh\(x0\)"'):
        ops.fuse(np.tanh)(x)
    assert command(f"verify {path}", "opgen_runtime")[0] == 0
    assert "iree-run-module" in command(f"inspect {path} --extract 0 -o {tmp_path}/kernel", "opgen_runtime")[1]
    monkeypatch.setattr(
        fused_problem, "Scalar", lambda name, dtype, value: opgen_runtime._problems.Scalar(name, dtype, 1)
    )
    status, output, _ = command(f"verify {path}", "opgen_runtime")
    assert status == 1 and "wrong" in output
