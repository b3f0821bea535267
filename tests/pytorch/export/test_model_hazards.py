"""Ways in which an export could be silently wrong, or could change the user's model."""

import copy
import math
import runpy
import types

import numpy as np
import pytest

import opgen
import opgen_runtime

torch = pytest.importorskip("torch")
from modules import BATCH, LENGTH, Lambda, run_both  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def delaying(m, x):
    oldest, m.a, m.b = m.a, m.b, x * 2
    return oldest


def shuffling(m, x):
    before = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(before + x)
    m.ring.copy_(m.ring.roll(1))
    m.square.copy_(m.square.t().clone())
    m.image[:, 1].add_(x[0])
    return before, m.a, m.b, m.b, x, m.ring, m.square, m.image.flatten()


@pytest.mark.parametrize("function", [delaying, shuffling])
def test_buffers_that_are_replaced_or_moved(function):
    image = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    model = Lambda(function, a=torch.randn(4), b=torch.randn(4), ring=torch.randn(50), image=image)
    model.register_buffer("square", torch.randn(40, 40).t())
    twin, buffers = copy.deepcopy(model), [*model.buffers()]
    program = opgen.export(model, (torch.randn(4),))
    assert all(a is b and a.equal(c) for a, b, c in zip(model.buffers(), buffers, twin.buffers(), strict=True))
    for _ in range(4):
        run_both(program, twin, torch.randn(4))


def growing(m, x):
    m.seen = torch.cat([m.seen, x])
    return m.seen.sum()


def summing_in_an_attribute(m, x):
    m.total = vars(m).get("total", 0) + x
    return m.total


def choosing(m, x):
    return torch.cond(x.sum() > 0, torch.sin, lambda it: it[:2].cos(), (x,))


@pytest.mark.no_compile
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (growing, "gives its buffer seen another shape"),
        (summing_in_an_attribute, "a repeated call gives other results"),
        (lambda m, x: m.norm(x.view(2, 2)), r"batch norm in norm, .* call eval\(\)"),
        (choosing, "tensors of the same shapes"),
        (lambda m, x: x * 2 if x.sum() > 0 else x, "depends on the values in a tensor"),
        (lambda m, x: (x, "label"), "returns the text 'label'"),
        (lambda m, x: torch.complex(x, x), "result of the type torch.complex64"),
        (lambda m, x: torch.view_as_real(torch.complex(x, x).sin()), "on complex numbers"),
    ],
)
def test_refusals_are_quiet_and_leave_the_model_alone(capfd, function, message):
    model = Lambda(function, seen=torch.ones(1), norm=nn.BatchNorm1d(2))
    attributes = [*vars(model)]
    with pytest.raises(opgen.Unimplemented, match=message):
        opgen.export(model, (torch.ones(4),))
    assert capfd.readouterr().err == ""
    assert [*vars(model)] == attributes and model.seen.tolist() == [1] and model.norm.num_batches_tracked == 0


@pytest.mark.no_compile
@pytest.mark.filterwarnings("ignore:.*jit")
def test_models_without_weights_or_python_are_refused():
    with pytest.raises(opgen.InvalidArgument, match="weight is on the meta device"):
        opgen.export(nn.Linear(4, 4, device="meta"), (torch.ones(4, device="meta"),))
    with pytest.raises(opgen.Unimplemented, match="TorchScript"):
        opgen.export(torch.jit.script(nn.Linear(4, 4)), (torch.ones(4),))


@pytest.mark.no_compile
def test_a_trace_is_checked_on_the_example_if_made_up_inputs_fail():
    def only_on_ones(m, x):
        if not torch.compiler.is_exporting() and not (x == 1).all():
            raise ValueError("not ones")
        return x * (1 + torch.compiler.is_exporting())

    with pytest.raises(opgen.Unimplemented, match="does not do what its trace does"):
        opgen.export(Lambda(only_on_ones), (torch.ones(4),))


@pytest.mark.no_compile
def test_a_loop_over_an_open_axis_is_refused_after_a_few_traces():
    with pytest.raises(opgen.Unimplemented, match="a trace for each value of n"):
        opgen.export(Lambda(lambda m, x: sum(x.unbind())), (torch.ones(4),), dynamic_shapes=({0: opgen.Dim("n")},))


def remembering(m, x):
    m.inner(x)
    if not m.cache.layers:
        m.cache.layers.append(x * 2)
    return m.cache.layers[0] + m.seen["hidden"]


def test_the_models_own_objects_stay_as_they_were():
    model = Lambda(remembering, inner=nn.Linear(4, 4))
    model.cache, model.seen = type("Cache", (), {})(), {}
    model.cache.layers = []
    model.inner.register_forward_hook(lambda _, inputs, y: model.seen.update(hidden=y))
    program = opgen.export(model, (torch.randn(2, 4),), dynamic_shapes=({0: BATCH},))
    assert not model.cache.layers and not model.seen and not model._forward_hooks
    assert program.source.cases and not program.source.obstacle
    run_both(program, model, torch.randn(3, 4))


def test_a_program_may_only_write_state(tmp_path, command):
    reader = Lambda(lambda m, x: m.total * x, total=torch.zeros(3))
    writer = Lambda(lambda m, x: [m.total.add_(x), None][1], total=reader.total)
    programs = {name: opgen.export(it, (torch.ones(3),)) for name, it in (("add", writer), ("times", reader))}
    ops, x = opgen_runtime.load(opgen.save(programs, tmp_path / "two.opgen", ["cpu"])), np.float32([1, 2, 3])
    assert [ops.programs["add"](x) for _ in range(2)] == [None, None]
    assert ops.programs["times"](x).tolist() == [2, 8, 18]
    assert command(f"verify {tmp_path}/two.opgen")[0] == command(f"bench {tmp_path}/two.opgen")[0] == 0


def positioned(m, positions):
    angles = m.frequencies[None, :, None] @ positions[None, None].float()
    return angles.cos(), *m.table[positions % 4].split(2, -1), m.mask[positions % 4]


def test_dtype_leaves_positions_rotations_and_masks_alone():
    mask = torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)
    model = Lambda(positioned, frequencies=torch.rand(8), table=torch.randn(4, 4), mask=mask)
    program = opgen.export(model, (torch.arange(3),), dtype="bf16")
    run_both(program, model, torch.tensor([1001, 1002, 3333]))


@pytest.mark.parametrize("order", [1, -1])
def test_dtype_does_not_round_a_running_sum(order):
    def accumulating(m, x):
        steps = [lambda: m.total.add_(x), lambda: m.linear(m.total)][::order]
        return [it() for it in steps][::order][1]

    model = Lambda(accumulating, total=torch.ones(1, 4), linear=nn.Linear(4, 4))
    program = opgen.export(model, (x := torch.full((1, 4), 2e-3),), dtype="bf16")
    for _ in range(200):
        run_both(program, model, x, tolerance=2e-2)


@pytest.mark.no_compile
def test_an_overflow_of_f16_is_noticed():
    model = Lambda(lambda m, x: m.linear(x * 1e6), linear=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="overflow f16"):
        opgen.export(model, (torch.randn(2, 4),), dtype="f16")


def bucketed(m, distances):
    return [(torch.log(distances.float() / near) / math.log(far / near) * near).long() for near, far in m.ranges]


def test_buckets_are_torchs_even_on_a_boundary(device):
    model, distances = Lambda(bucketed), torch.arange(1, 5000)
    model.ranges = (8, 128), (16, 128), (40, 800), (80, 800)
    run_both(opgen.export(model, (distances,)), model, distances, tolerance=0, device=device)


@pytest.mark.parametrize(
    "choose",
    [lambda y: y.argmax(-1), lambda y: y.topk(3).indices, lambda y: y.softmax(-1).min(-1).indices, lambda y: y > 0],
    ids=["argmax", "topk", "min", "threshold"],
)
def test_verify_allows_for_choices_that_hang_on_roundings(choose):
    """The program of 16 bits may choose otherwise than torch, but only where the cases say so."""
    from opgen._models.close_calls import lost_if_close

    plain = torch.randn(4000, 20)
    noisy, program = (plain + 0.003 * torch.randn_like(plain) for _ in range(2))
    graph = torch.fx.experimental.proxy_tensor.make_fx(choose)(plain).graph
    (node,) = (it for it in graph.nodes if it.name in ("argmax", "topk", "min_1", "gt"))
    lanes = [(it.softmax(-1) if node.name == "min_1" else it, *node.args[1:]) for it in (plain, noisy)]
    lost = lost_if_close(node, *lanes, *(node.target(*it) for it in lanes))
    is_sure = (lost if torch.is_tensor(lost) else lost[1]) == choose(plain)
    assert (choose(program) != choose(plain)).any() and is_sure.float().mean() > 0.7
    assert (choose(program) == choose(plain))[is_sure].all()


def rotating(m, ids, positions):
    x = m.table(ids)
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    turns = m.turns[positions][None] * torch.polar(torch.ones(4), positions[:, None] * m.frequencies) * 0.5
    m.keys[:, positions] = q = torch.view_as_real(pairs * turns).flatten(2)
    return F.scaled_dot_product_attention(q, m.keys, m.keys, m.causal[None, positions])


def test_complex_rotations_and_a_cache_for_several_sequences():
    buffers = {"turns": torch.randn(16, 4, dtype=torch.complex64), "causal": torch.ones(16, 16).tril().bool()}
    model = Lambda(rotating, table=nn.Embedding(9, 8), keys=torch.zeros(2, 16, 8), frequencies=torch.rand(4), **buffers)
    example = torch.ones(2, 3, dtype=torch.int64), torch.arange(3)
    program = opgen.export(model, example, dynamic_shapes=({1: LENGTH}, {0: LENGTH}))
    for positions in ([0, 1, 2, 3], [4], [5, 6]):
        run_both(program, model, torch.randint(9, (2, len(positions))), torch.tensor(positions))


def striding(m, x):
    y = F.max_pool1d(m.second(m.first(x)), 3, 2, 1)
    return y.reshape(2, 2 * y.shape[2]) + torch.arange(2 * y.shape[2]) / (y.shape[2] / 3)


def test_lengths_stay_open_through_several_strides():
    model = Lambda(striding, first=nn.Conv1d(1, 4, 10, 5), second=nn.Conv1d(4, 4, 3, 2, 1))
    shapes = ({2: opgen.Dim("samples", min=100, max=4000)},)
    program = opgen.export(model, (torch.randn(1, 1, 400),), dynamic_shapes=shapes)
    assert len(program.plans) <= 3
    for length in (100, 333, 4000):
        run_both(program, model, torch.randn(1, 1, length))


def test_a_model_that_needs_a_plain_answer_at_an_extent_of_one():
    def attending(m, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and m.settings.is_causal)

    model = Lambda(attending)
    model.settings = types.SimpleNamespace(is_causal=True)
    program = opgen.export(model, (torch.randn(2, 3, 8),), dynamic_shapes=({1: LENGTH},))
    for length in (1, 5):
        run_both(program, model, torch.randn(2, length, 8))


def test_a_recurrent_layer_of_a_fixed_length():
    model, x = nn.LSTM(4, 8), torch.randn(2, 3, 4)
    run_both(opgen.export(model, (x,)), model, x)


def test_a_script_in_a_folder_named_after_another_exporter(tmp_path):
    """torch makes no guards for callers with such a path."""
    script = tmp_path / "executorch_comparison.py"
    script.write_text("program = export(model, (example,), dynamic_shapes=({0: length},))")
    model = Lambda(lambda m, x: x * 2 if x.shape[0] > 4 else x + 1)
    names = {"export": opgen.export, "model": model, "example": torch.randn(8), "length": LENGTH}
    program = runpy.run_path(str(script), names)["program"]
    for length in (2, 9):
        run_both(program, model, torch.randn(length))
