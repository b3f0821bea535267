"""Exported models against torch, their state, and their verification."""

import json
import re
import shlex
import threading

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen_runtime._devices import get_device

torch = pytest.importorskip("torch")
from modules import BATCH, Decoder, Lambda, accumulator, assert_matches, export_decoder, run_both  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

everywhere = pytest.mark.slow_cases("vulkan")


def saved(path, device="cpu", **programs):
    return opgen_runtime.load(opgen.save(programs, path / "model.opgen", [device]), device)


@everywhere
def test_a_buffer_is_state(tmp_path, device):
    model = accumulator()
    add, times = (opgen.export(it, (torch.ones(()),)) for it in (model, Lambda(lambda m, x: m.it.total * x, it=model)))
    ops = saved(tmp_path, device, add=add, times=times)
    other = ops.new_state()
    assert [ops.programs["add"](np.float32(it)) for it in (2, 3, 4)] == [2, 5, 9]
    assert other.programs["add"](np.float32(1)) == 1 and ops.programs["times"](np.float32(2)) == 18
    ops.reset()
    assert ops.programs["add"](np.float32(7)) == 7 and other.programs["add"](np.float32(1)) == 2
    assert model.total == 0


@pytest.mark.slow
def test_threads_take_turns_at_state_and_it_stays_on_its_device(tmp_path, gpu):
    opgen.save({"add": opgen.export(accumulator(), (torch.ones(()),))}, tmp_path / "add.opgen", ["cpu", gpu])
    ops = opgen_runtime.load(tmp_path / "add.opgen")
    add = ops.programs["add"]
    threads = [threading.Thread(target=lambda: [add(np.float32(1)) for _ in range(200)]) for _ in range(4)]
    for action in ("start", "join"):
        [getattr(it, action)() for it in threads]
    assert add(np.float32(0)) == 800
    with pytest.raises(opgen.InvalidArgument, match="the state is on cpu"):
        add(np.float32(1), device=gpu)
    ops.reset()
    assert add(np.float32(1), device=gpu) == 1


@pytest.mark.slow_cases()
@pytest.mark.parametrize("dtype", [None, "bf16", "f16"])
def test_decoding_survives_bad_tokens_and_a_full_cache(tmp_path, device, dtype, command):
    model, tolerance = Decoder(), {None: 1e-5, "f16": 4e-3, "bf16": 3e-2}[dtype]
    step = saved(tmp_path, device, step=export_decoder(model, dtype=dtype)).programs["step"]
    for ids, bad in (([4, 5, 6, 7, 8], [3, 50]), ([9], [-1]), ([1] * 9, [1] * 11), ([2], [2, 2])):
        with pytest.raises(IndexError):
            step(np.array(bad))
        run_both(step, model, torch.tensor(ids), tolerance=tolerance)
    with pytest.raises(opgen.BadIndex):
        step(np.array([1]))
    status, output, _ = command(f"verify {tmp_path}/model.opgen --device {device}")
    assert status == 0 and " 0 failed, 0 unsupported" in output


def into_layers(m, x, at):
    m.cache[1].index_copy_(1, at, x)
    m.cache[0, :, 2:4] = x[:, :1] * 2
    m.cache[2, 0, at] = x[0] + 1
    return m.cache.sum(0)


def overhanging(m, x):
    return F.avg_pool1d(x[None], 4, 3, ceil_mode=True)


def branching(m, x):
    return x * 2 if x.shape[0] == 1 else x + x.shape[0] ** 0.5 if x.shape[0] > 5 else x[: x.shape[0] // 2].cumsum(0)


def through_views(m, x):
    y = x.clone()
    y[:, 1].mul_(3)
    y.t()[0] = 5
    return y, y.view(-1)[1:].relu_()


def attending(m, x):
    q = x.view(1, -1, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).reshape(-1, 4)


def image(m, x):
    return m.net(x.view(-1, 4, 1, 1) * m.pattern)


ROWS = {
    "branches": lambda: Lambda(branching),
    "writes through views": lambda: Lambda(through_views),
    "attention": lambda: Lambda(attending),
    "gate": lambda: Lambda(lambda m, x: F.silu(m.a(x)) * m.b(x) - m.c(x) / 3, **{it: nn.Linear(4, 6) for it in "abc"}),
    "ranges": lambda: Lambda(lambda m, x: x * torch.arange(0.5, x.shape[0], 1.0)[:, None] + x.sort(-1).values),
    "windows": lambda: Lambda(lambda m, x: x.unfold(1, 2, 1).sum(-1) + x.as_strided((x.shape[0], 3), (4, 1), 1)),
    "images": lambda: Lambda(
        image,
        pattern=torch.randn(4, 9, 10),
        net=nn.Sequential(
            *(nn.Conv2d(4, 8, (3, 2), padding="same"), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.GroupNorm(2, 8)),
            *(nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), nn.Upsample(scale_factor=1.5), nn.AdaptiveAvgPool2d(1)),
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_a_model_matches_torch_at_every_extent(name):
    torch.manual_seed(0)
    model = ROWS[name]().eval()
    program = opgen.export(model, (torch.randn(1, 4),), dynamic_shapes=({0: BATCH},))
    for rows in (1, 2, 5, 6, 8):
        run_both(program, model, torch.randn(rows, 4))


@pytest.mark.slow
def test_writes_into_parts_of_one_buffer():
    model = Lambda(into_layers, cache=torch.randn(3, 2, 8, 4))
    example = torch.randn(2, 3, 4), torch.arange(3)
    program = opgen.export(model, example, dynamic_shapes=({1: BATCH}, {0: BATCH}))
    assert all(it.formula.scatters for it in program.plans[0][1].plan.problems if it.shape in ((192,), (3, 64)))
    for positions in ([5, 0, 2], [7], [1, 6]):
        run_both(program, model, torch.randn(2, len(positions), 4), torch.tensor(positions))


@pytest.mark.slow
def test_the_contracts_cases():
    model = Lambda(lambda m, a, b, c: torch.addmm(a, b, c, beta=0))
    inputs = torch.tensor([np.nan, np.inf]), torch.tensor([[1.0, 2]]), torch.tensor([[3.0, 4], [5, 6]])
    assert opgen.export(model, inputs)(*inputs).tolist() == [[13, 16]]
    assert opgen.export(Lambda(overhanging), (x := torch.arange(1.0, 7),))(x).tolist() == [[2.5, 5]]


@pytest.mark.slow
def test_a_models_assertion_is_an_error():
    program = opgen.export(Lambda(lambda m, x: torch._assert_async((x > 0).all()) or x * 2), (torch.ones(3) * 5,))
    assert program(np.ones(3, np.float32)).tolist() == [2] * 3
    with pytest.raises(opgen.BadValue, match="assertion"):
        program(np.zeros(3, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("decomposed", [False, True])
def test_files_of_torch_export_share_their_state(tmp_path, command, decomposed):
    model = Decoder()
    shapes = {"prefill": (3, ({0: torch.export.Dim("n", max=12)},)), "decode step": (1, None)}
    for name, (count, dims) in shapes.items():
        program = torch.export.export(model, (torch.arange(count),), dynamic_shapes=dims)
        torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / f"{name}.pt2")
    files = shlex.join(f"{tmp_path}/{name}.pt2" for name in shapes)
    assert command(f"build {files} -o {tmp_path}/both.opgen --target cpu")[0] == 0
    programs = opgen_runtime.load(tmp_path / "both.opgen").programs
    for name, ids in (("prefill", [1, 2, 3, 4]), ("decode_step", [5]), ("prefill", [6])):
        run_both(programs[name], model, torch.tensor(ids))


@pytest.mark.slow
def test_an_exported_program_refuses_what_torch_did_not_trace():
    model, hint = Lambda(lambda m, x: x * 2 if x.shape[0] % 2 else x), torch.export.Dim.AUTO
    program = opgen.export(torch.export.export(model, (torch.ones(3),), dynamic_shapes={"inputs": ({0: hint},)}))
    assert program(np.ones(5, np.float32)).tolist() == [2] * 5
    with pytest.raises(opgen.InvalidArgument, match="only for shapes with"):
        program(np.ones(4, np.float32))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(it for _ in range(4) for it in (nn.Linear(32, 32), nn.Tanh())))


@pytest.mark.slow_cases(but="None")
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_verify_names_the_layer_that_is_wrong(tmp_path, command, dtype):
    model = layers()
    program = opgen.export(model, (torch.randn(16, 32),), dtype=dtype)
    opgen.save({"net": program}, tmp_path / "right.opgen", ["cpu"])
    assert command(f"verify {tmp_path}/right.opgen --only case0")[0] == 0
    third = model[4].weight[0, 0].to(torch.bfloat16 if dtype else torch.float32).item()
    name = next(name for name, it in program.captured.items() if it.size == 1024 and it[0] == third)
    program.captured[name] = program.captured[name] * program.captured[name].dtype.type(1.25 if dtype else 1.002)
    opgen.save({"net": program}, tmp_path / "wrong.opgen", ["cpu"])
    status, output, _ = command(f"verify {tmp_path}/wrong.opgen --only case0")
    step = 3 if dtype else 2  # The first step rounds the input.
    assert status == 1 and re.search(rf"first to differ is step {step} \(\w+\) in 4, \w+\.py line \d+", output), output


@pytest.mark.slow
def test_bench_gives_the_time_of_each_kind_of_step(tmp_path, command):
    saved(tmp_path, net=opgen.export(layers(), (torch.randn(16, 32),)))
    assert command(f"bench {tmp_path}/model.opgen --json {tmp_path}/times.json")[0] == 0
    (kinds,) = [it["steps"] for it in json.loads((tmp_path / "times.json").read_text())]
    # The first step reads the caller's array, for which it may have a kernel of its own.
    assert sorted(number for it in kinds for number in it["steps"]) == [0, 1, 2, 3]
    steps = next(it for it in kinds if 1 in it["steps"])
    assert (steps["steps"][-3:], steps["terms"]) == ([1, 2, 3], 16 * 32 * 32)
    assert steps["seconds"] > 0 and steps["limit_seconds"] > 0


@pytest.mark.slow
def test_a_model_too_large_for_the_device(tmp_path, gpu, monkeypatch):
    net = saved(tmp_path, gpu, net=opgen.export(layers(), (x := torch.randn(16, 32),))).programs["net"]
    with monkeypatch.context() as patch, pytest.raises(opgen.DeviceError, match=r"take 16\.9 kB.* has 10\.0 kB"):
        patch.setattr(get_device(gpu), "memory_bytes", 10_000)
        net(x.numpy())
    assert_matches(net(x.numpy()), layers()(x))
