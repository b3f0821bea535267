"""What export makes of a model, and what it refuses. Nothing here is compiled."""

import collections
import dataclasses

import numpy as np
import pytest

import opgen

torch = pytest.importorskip("torch")
from modules import BATCH, LENGTH, Decoder, Lambda, accumulator, export_decoder  # noqa: E402
from torch import nn  # noqa: E402

from opgen._build.state import SharedState, with_common_state  # noqa: E402

pytestmark = pytest.mark.no_compile


def problems(program):
    return program.plans[0][1].plan.problems


def weight_bytes(program):
    return sum(it.nbytes for it in program.captured.values())


def test_a_depthwise_layer_is_one_step():
    layers = nn.Conv2d(4, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU(), nn.Conv2d(16, 4, 1)
    ((_, planned),) = opgen.export(nn.Sequential(*layers).eval(), (torch.randn(2, 4, 6, 7),)).plans
    assert len(planned.plan.problems) == 3


def test_a_batch_norm_is_folded_into_its_convolution():
    model = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model[1].running_mean.normal_(), model[1].running_var.uniform_(1, 2)
    program = opgen.export(model, (torch.randn(2, 4, 5, 5),))
    assert sorted(it.size for it in program.captured.values()) == [8, 32]
    assert len(problems(program)) == 1


def test_projections_are_joined_and_tied_weights_stored_once():
    model = Decoder()
    program = export_decoder(model)
    assert sorted(it.size for it in program.captured.values() if it.size > 100) == [50 * 32, 64 * 32]
    assert program.signature.state == ("keys", "values", "count")
    assert model.count == 0 and not model.keys.any()
    assert any(it.continues for it in program.source.cases)
    for _, plan in program.plans:
        # No step writes a whole cache, and only the last token's logits are worked out.
        writing = [it for it in plan.plan.problems if it.formula.family != "attention"]
        assert not any(it.shape in ((256,), (16, 16), (1, 1, 16, 16)) for it in writing)
        assert writing[-1].shape == (50, 32)


@pytest.mark.slow
def test_dtype_halves_the_weights_and_the_cache():
    wide, narrow = (export_decoder(Decoder(), dtype=it) for it in (None, torch.bfloat16))
    assert weight_bytes(narrow) < 0.55 * weight_bytes(wide)
    assert narrow.state.arrays["keys"].nbytes == 512 and narrow.state.arrays["count"].nbytes == 8
    with pytest.raises(opgen.InvalidArgument, match="f16 or bf16"):
        export_decoder(Decoder(), dtype="s8")
    huge = nn.Linear(4, 4)
    huge.weight.data[0, 0] = 1e6
    with pytest.raises(opgen.InvalidArgument, match="does not fit"):
        opgen.export(huge, (torch.ones(2, 4),), dtype="f16")


def test_all_operators_that_cannot_be_exported_are_listed_with_their_places():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    model = nn.Sequential(collections.OrderedDict(first=Spectrum(), drop=nn.Dropout(), last=Spectrum()))
    with pytest.raises(opgen.Unimplemented) as refusal:
        opgen.export(model, (torch.ones(4),))
    line = Spectrum.forward.__code__.co_firstlineno + 1
    assert f"bessel_j0: in first, test_model_planning.py line {line}; last," in str(refusal.value)
    assert "is eval() missing?): in drop" in str(refusal.value)


@pytest.mark.slow_cases(but="argument")
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, x: x.add_(1) * 2, opgen.Unimplemented, "writes into its argument"),
        (lambda m, x: x * 2 if x.sum() > 0 else x, opgen.Unimplemented, "test_model_planning.py, line"),
        (lambda m, x: x[x > 0], opgen.Unimplemented, "cannot be exported"),
        (lambda m, x: x[: x.argmax().item()], opgen.Unimplemented, "depends on data"),
        (lambda m, x: x + torch.ones(4), opgen.InvalidArgument, "fails at length=1|fails at length=2"),
        (lambda m, x: None, opgen.InvalidArgument, "returns no tensor"),
    ],
    ids=["argument", "branch on data", "mask", "item", "range", "nothing"],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        opgen.export(Lambda(function), (torch.ones(4),), dynamic_shapes=({0: LENGTH},))


@pytest.mark.slow
def test_state_outside_the_buffers_is_noticed():
    calls = []
    with pytest.raises(opgen.Unimplemented, match="does not do what its trace does"):
        opgen.export(Lambda(lambda m, x: x * len(calls.append(0) or calls)), (torch.ones(4),))


@pytest.mark.slow
def test_classes_of_results_become_dicts():
    @dataclasses.dataclass
    class Output:
        doubled: torch.Tensor
        absent: torch.Tensor | None = None

    torch.export.register_dataclass(Output, serialized_type_name="tests.Output")
    program = opgen.export(Lambda(lambda m, x: (Output(x * 2), None, [x.shape[0]])), (torch.ones(4),))
    assert program._nested("ab") == ({"doubled": "a"}, None, ["b"])


@pytest.mark.slow
def test_which_buffers_are_shared():
    one, other = accumulator(), accumulator()
    reader = Lambda(lambda m, x: m.inner.total * x, inner=one)
    programs = {name: opgen.export(it, (torch.ones(()),)) for name, it in zip("abcd", (one, other, one, reader))}
    names = SharedState([*with_common_state(programs).values()]).names
    assert names == [{"total": "total"}, {"total": "total 2"}, {"total": "total"}, {"inner.total": "total"}]
    one(torch.ones(()))
    with pytest.raises(opgen.InvalidArgument, match="other values"):
        SharedState([programs["a"], opgen.export(one, (torch.ones(()),))])


@pytest.mark.slow
def test_the_example_is_not_stored_but_given_cases_are():
    model, secret, real = nn.Linear(4, 2), torch.tensor([[123.25, 1, 2, 3]] * 2), torch.full((5, 4), 7.5)
    cases = opgen.export(
        model, (secret,), dynamic_shapes=({0: BATCH},), cases=[(real,), {"input": real[:1]}]
    ).source.cases
    assert not any(123.25 in it.inputs[0].tile for it in cases)
    assert [it.extents["batch"] for it in cases[-2:]] == [5, 1] and np.all(cases[-1].inputs[0].tile == 7.5)
    with pytest.raises(opgen.InvalidArgument, match="was declared as"):
        opgen.export(model, (secret,), cases=[(real,)])


def test_files_that_are_no_models_are_refused(tmp_path, command):
    (tmp_path / "model.PT2").write_text("weights")
    for name, reason in (("model.PT2", "no file that torch.export.save wrote"), ("none.pt2", "No such file")):
        status, _, errors = command(f"build {tmp_path / name}")
        assert status == 2 and reason in errors and "Traceback" not in errors
