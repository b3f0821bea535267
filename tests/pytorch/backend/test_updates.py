"""Graphs that change their inputs: optimisers and caches."""

import functools

import numpy as np
import pytest
from compiling import CUDA, HOMES, compiled, device_of, torch

from opgen_runtime._ops import Case
from opgen_runtime._program import LibraryCall

OPTIMISERS = {
    "AdamW": functools.partial(torch.optim.AdamW, foreach=True),
    "Adam, one by one": functools.partial(torch.optim.Adam, amsgrad=True, foreach=False),
    "Adam, a tensor rate": lambda it: torch.optim.Adam(it, torch.tensor(0.01), foreach=False),
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True, foreach=True),
    **{it: functools.partial(getattr(torch.optim, it), foreach=True) for it in ("RMSprop", "Adamax", "RAdam")},
}
SHAPES = [(3, 40), (17,), (2, 3, 4)]


def stepped(name, home, compile):
    torch.manual_seed(0)
    weights = [torch.randn(it, device=device_of(home), requires_grad=True) for it in SHAPES]
    optimiser, addresses = OPTIMISERS[name](weights), [it.data_ptr() for it in weights]
    step = compile(optimiser.step)
    for number in range(3):
        for it in weights:
            it.grad = torch.randn_like(it)
        (step if number else optimiser.step)()
    assert addresses == [it.data_ptr() for it in weights]
    return weights, [optimiser.state[it] for it in weights]


@pytest.mark.slow
@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_steps_as_in_eager(name, home):
    graphs = []

    def compile(step):
        step, reports = compiled(step, home)
        graphs.append(reports)
        return step

    torch.testing.assert_close(stepped(name, home, compile), stepped(name, home, lambda it: it), check_device=False)
    report = graphs[0][-1]
    # One kernel for each tensor, and a few for the steps' counts and what follows from them.
    assert not report.left and report.kernels <= len(SHAPES) + 2 and report.regions == 1


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [True, False])
def test_a_step_of_many_tensors_is_one_submission_that_allocates_no_tensor(foreach, monkeypatch):
    """Even if the gradients are unaligned parts of one bucket, as DDP may make them."""
    outcomes, fresh, run = [], [], LibraryCall.on_memories

    def counting(self, memories, scalars, given=None):
        fresh.append(len(self._allocators) - len(given or ()))
        return run(self, memories, scalars, given)

    monkeypatch.setattr(LibraryCall, "on_memories", counting)
    for compile in (lambda it: compiled(it, "cpu")[0], lambda it: it):
        torch.manual_seed(0)
        weights = [torch.randn(9 + it, requires_grad=True) for it in range(30)]
        for it, gradient in zip(weights, torch.randn(705).split([len(it) for it in weights])):
            it.grad = gradient
        optimiser = torch.optim.AdamW(weights, foreach=foreach)
        for step in (optimiser.step, *[compile(optimiser.step)] * 2):
            step()
        outcomes.append([weights, [optimiser.state[it] for it in weights]])
    torch.testing.assert_close(*outcomes)
    assert fresh == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch._foreach_add_([a, b], other=[b, a], alpha=2),
        lambda a, b: torch._foreach_add_([a, a], 1.0),
        lambda a, b: torch._foreach_mul_([a[0], b], a[0]),
        lambda a, b: torch._foreach_addcmul_([a, b], [b, a], [a, a], [2.0, 3.0]),
        lambda a, b: torch._foreach_neg_((a, a[:1], b)),
    ],
)
def test_a_foreach_operator_sees_its_own_earlier_writes(function):
    outcomes = []
    for each in (compiled(function, "cpu")[0], function):
        a, b = torch.tensor([2.0, 3.0]), torch.tensor([10.0, 20.0])
        outcomes.append([each(a, b), a, b])
    torch.testing.assert_close(*outcomes)


@pytest.mark.no_compile
def test_what_follows_from_a_count_is_stored_by_the_kernel_that_counts():
    def step(x, count):
        return x / (1 - 0.9 ** (count + 1)), count + 1

    first, second = Case.from_call("fuse", (step, np.ones(99, "f4"), np.ones((), "f4")), {}).planned()[0].problems
    assert (first.shape, second.shape) == ((1,), (99,))
    assert "power" not in [it[0] for it in second.formula.options.steps]


def decode(keys, values, position, token):
    keys.index_copy_(2, position, token * 2)
    values[:, :, position] = token + 1
    position += 1
    return (keys @ token.mT).softmax(2).mT @ values


def read_late(keys, values, position, token):
    new = keys * 2
    result = (new @ token.mT) + keys[..., :1]
    keys.copy_(new)
    return result


def returned_too(keys, values, position, token):
    new, old = keys + values, values.clone()
    keys.copy_(new)
    values.mul_(3)
    return new, old, values


@pytest.mark.slow_cases(".", but="decode-0-cpu")
@pytest.mark.parametrize("home", ["cpu", CUDA])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("function", [decode, read_late, returned_too])
def test_inputs_end_up_as_in_eager(function, offset, home):
    (ours, reports), outcomes = compiled(function, home), []
    for each in (ours, function):
        torch.manual_seed(0)
        keys, values = (torch.randn(2 * 3 * 50 * 16 + 1, device=home)[offset:][:4800].view(2, 3, 50, 16) for _ in "kv")
        arguments = keys, values, torch.tensor([4], device=home), torch.randn(2, 3, 1, 16, device=home)
        versions = keys._version
        outcomes.append([each(*arguments), each(*arguments), *arguments])
        assert keys._version > versions
    torch.testing.assert_close(*outcomes)
    assert function is not decode or reports[0].bytes_moved < keys.nbytes


@pytest.mark.slow
def test_a_language_model_decodes_into_a_static_cache():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 6))
    (ours, reports), outcomes = compiled(model, "cpu", check=True), []
    for each in (ours, model):
        cache = transformers.StaticCache(config, max_cache_len=16)
        with torch.no_grad():
            model(tokens[:, :3], past_key_values=cache)
            outcomes.append([each(tokens[:, it, None], past_key_values=cache).logits for it in range(3, 6)])
        outcomes[-1] += [it.keys for it in cache.layers]
    torch.testing.assert_close(*outcomes)
    assert reports[-1].fused["index_copy"] == 4


@pytest.mark.slow
def test_a_position_past_the_cache_is_an_error():
    caches = torch.zeros(2, 2, 3, 50, 16).clone().unbind()
    with pytest.raises(IndexError):
        compiled(decode, "cpu")[0](*(it.clone() for it in caches), torch.tensor([50]), torch.ones(2, 3, 1, 16))
