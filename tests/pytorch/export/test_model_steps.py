"""The steps that a GPU gets for a model: tensor cores, no work on weights, and few launches for a token."""

import math

import pytest

import opgen
import opgen_runtime
from opgen._jit import resolve_target
from opgen_runtime._extents import evaluator
from opgen_runtime._program.commands import best_among

torch = pytest.importorskip("torch")
from modules import BATCH, LENGTH, Lambda, run_both  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

WIDTH, HEAD, WORDS, PLACES = 128, 32, 300, 16
NORMS = {
    "rms": lambda x, gain: gain * (x.float() * x.float().pow(2).mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype),
    "length": lambda x, gain: x / x.norm(dim=-1, keepdim=True) * gain * 11,
    "centred": lambda x, gain: F.layer_norm(x, (WIDTH,), gain),
}


class Layer(nn.Module):
    def __init__(self, norm, key_heads):
        super().__init__()
        self.norm, self.gains = norm, nn.Parameter(torch.rand(2, WIDTH) + 0.5)
        widths = (WIDTH, key_heads * HEAD, key_heads * HEAD, WIDTH, 192, 192)
        self.q, self.k, self.v, self.out, self.gate, self.up = (nn.Linear(WIDTH, it) for it in widths)
        self.down = nn.Linear(192, WIDTH)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, key_heads, PLACES, HEAD))

    def forward(self, x, positions, cos, sin):
        normal = self.norm(x, self.gains[0])
        q, k, v = (it(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2) for it in (self.q, self.k, self.v))
        q, k = (it * cos + torch.cat((-it[..., HEAD // 2 :], it[..., : HEAD // 2]), -1) * sin for it in (q, k))
        self.keys.index_copy_(2, positions, k), self.values.index_copy_(2, positions, v)
        mask = torch.arange(PLACES) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normal = self.norm(x, self.gains[1])
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    def __init__(self, layers=2, norm="rms", key_heads=1):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Layer(NORMS[norm], key_heads) for _ in range(layers))

    def forward(self, ids, positions):
        x, angles = self.table(ids)[None], positions[:, None] * 0.7 ** (torch.arange(HEAD) % (HEAD // 2))
        turns = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, positions, *turns)
        return F.linear(x, self.table.weight)


def exported(model, tokens, **options):
    return opgen.export(model, (torch.arange(tokens), torch.arange(tokens)), **options)


def steps(program, target, **extents):
    """Each with its kernel."""
    value = evaluator(extents)
    variant = best_among(program.program_on(resolve_target(target)).variants, value)
    return [(it, best_among(it.alternatives, value).module[0]) for it in variant.steps]


@pytest.mark.no_compile
@pytest.mark.slow_cases(but="bfloat16")
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "bf16", "f16"])
def test_products_of_16_bits_are_on_tensor_cores_and_nothing_is_only_converted(kind):
    own = getattr(torch, kind, None)
    program = exported(Llama(1).to(own), PLACES, dtype=None if own else kind)
    found = steps(program, "cuda:sm_80")
    assert [kernel.tiling.fragment for _, kernel in found if kernel.formula.multiplies] == ["mma.sync"] * 6
    assert not any(step.name == "fused_cast" for step, _ in found)
    for _, planned in program.plans:
        assert all(it.size < WORDS * WIDTH for it in planned.plan.temporaries)
        assert not own or all(it.dtype.itemsize == 2 for it in planned.plan.temporaries if it.size >= PLACES * WIDTH)


@pytest.mark.no_compile
@pytest.mark.slow_cases(but="rms")
@pytest.mark.parametrize(("norm", "key_heads", "count"), [("rms", 1, 6), ("length", 4, 6), ("centred", 2, 8)])
def test_a_token_takes_a_gpu_few_steps_for_each_layer(norm, key_heads, count):
    program = exported(Llama(3, norm, key_heads), 1)
    on_gpu, on_cpu = ([it.name for it, _ in steps(program, target)] for target in ("vulkan:nvidia", "cpu:x86-64-v3"))
    first, second, _ = (place for place, name in enumerate(on_gpu) if name == "attention")
    assert second - first == count and len(on_cpu) >= len(on_gpu) + 3 * 2


@pytest.mark.no_compile
@pytest.mark.slow
def test_a_padding_mask_is_not_repeated_for_each_query():
    def attend(_, x, kept):
        everywhere = (torch.arange(x.shape[2]) + 0)[:, None] >= 0  # As transformers starts one.
        return F.scaled_dot_product_attention(x, x, x, everywhere & (kept > 0)[:, None, None])

    example, shapes = (torch.ones(2, 3, 5, HEAD), torch.ones(2, 5)), ({0: BATCH, 2: LENGTH}, {0: BATCH, 1: LENGTH})
    program = opgen.export(Lambda(attend), example, dynamic_shapes=shapes)
    _, kernel = steps(program, "cuda:sm_80", batch=2, length=9)[-1]
    assert kernel.accesses[-1].uniform


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "key_heads", "dtype"),
    [("rms", 1, torch.float32), ("length", 4, torch.float32), ("centred", 2, torch.float32), ("rms", 2, torch.float16)],
)
def test_tokens_in_few_steps_match_torch(tmp_path, command, gpu, norm, key_heads, dtype):
    model = Llama(2, norm, key_heads).to(dtype)
    path = opgen.save({"step": exported(model, 1)}, tmp_path / "step.opgen", [gpu])
    step = opgen_runtime.load(path, gpu).programs["step"]
    for position, word in enumerate([7, 299, 0, 41]):
        with pytest.raises(opgen.BadIndex):
            step(torch.tensor([WORDS]).numpy(), torch.tensor([0]).numpy())
        tolerance = math.sqrt(WIDTH) * max(torch.finfo(dtype).eps / 2, 1e-6)
        run_both(step, model, torch.tensor([word]), torch.tensor([position]), tolerance=tolerance)
    status, output, _ = command(f"verify {path} --device {gpu} --quiet", "opgen_runtime")
    assert status == 0, output
