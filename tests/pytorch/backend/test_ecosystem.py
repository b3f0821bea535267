"""The ways to generate and to train that the manual shows."""

import copy
import os

import pytest
from compiling import compiled, torch

pytestmark = pytest.mark.slow


def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    torch.compiler.reset()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))


def compiled_in_place(model):
    model, reports = copy.deepcopy(model), []
    model.compile(backend="opgen", options={"report": reports.append})
    return model, reports


def test_generate_runs_a_model_that_was_compiled_in_place():
    model, prompt = llama().eval(), torch.tensor([[5, 6, 7]])
    ours, reports = compiled_in_place(model)
    assert torch.equal(*(it.generate(prompt, max_new_tokens=6, do_sample=False) for it in (ours, model)))
    assert reports and all(it.regions for it in reports)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_transformers_trainer(checkpointing, tmp_path):
    pytest.importorskip("accelerate")
    transformers, model = pytest.importorskip("transformers"), llama()
    if checkpointing:
        model.activation_checkpointing_enable()
    ours, reports = compiled_in_place(model)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (8, 8))]
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "use_cpu": True, "report_to": [], "save_steps": 3}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    losses = [transformers.Trainer(it, arguments, train_dataset=data).train().training_loss for it in (model, ours)]
    assert losses[1] == pytest.approx(losses[0], 1e-5) and "backward" in {it.kind for it in reports}
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "checkpoint-3").state_dict(), ours.state_dict())


class Block(torch.nn.Sequential):
    """Dynamo starts no graph within torch's own modules."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def layers():
    torch.manual_seed(0)
    return Block(*(Block(torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.LayerNorm(512)) for _ in range(3)))


def train_on_two_ranks(rank, store):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model, batches = layers(), torch.randn(2, 4, 512)
    wanted = torch.autograd.grad(model(batches).sin().mean(), [*model.parameters()])

    replicated, reports = compiled(torch.nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=1), "cpu")
    sharded, sharded_reports = layers(), []
    for block in sharded:
        block.compile(backend="opgen", options={"report": sharded_reports.append})
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for it in (*sharded, sharded):
        fully_shard(it, mesh=mesh)
    for it in (replicated, sharded):
        for _ in range(2):
            it.zero_grad()
            it(batches[rank]).sin().mean().backward()
    torch.testing.assert_close([it.grad for it in replicated.parameters()], wanted)
    torch.testing.assert_close([it.grad.full_tensor() for it in sharded.parameters()], wanted)
    assert [it.kind for it in reports].count("backward") > 1  # A graph for each of DDP's buckets.
    assert any(it.kind == "backward" and it.regions for it in sharded_reports)
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp2_average_the_gradients(tmp_path):
    if not (torch.distributed.is_available() and os.path.exists("/sys/class/net/lo")):
        pytest.skip("it needs gloo on Linux's loopback")
    torch.multiprocessing.spawn(train_on_two_ranks, (tmp_path / "store",), 2)
