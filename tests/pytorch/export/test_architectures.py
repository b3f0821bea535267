"""transformers' architectures, small and with random weights, from export to `verify`."""

import pytest

import opgen

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from modules import BATCH  # noqa: E402
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache  # noqa: E402

pytestmark = pytest.mark.slow

TOKENS = opgen.Dim("tokens", max=160)
WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = WIDTHS | {"num_key_value_heads": 2}


def made(kind, auto=transformers.AutoModel, **settings):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    for it in model.parameters():
        it.data += (it.dim() < 2) * 0.1 * torch.randn_like(it)  # No bias stays 0.
    return model


def encoder(kind, auto=transformers.AutoModel, **settings):
    shapes, ids = {0: BATCH, 1: TOKENS}, torch.ones(2, 9, dtype=torch.int64)
    return made(kind, auto, vocab_size=99, **settings), (ids, ids), {}, (shapes, shapes)


def decoder(kind, **settings):
    model = made(kind, transformers.AutoModelForCausalLM, vocab_size=99, **settings)
    model.generation_config.update(use_cache=True, cache_implementation="static")
    example = {"input_ids": torch.ones(1, 3, dtype=torch.int64), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: TOKENS}, "cache_position": {0: TOKENS}}
    return TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=160), (), example, shapes


def on_floats(model, *shape):
    return model, (torch.randn(2, *shape),), {}, ({0: BATCH},)


def whisper():
    heads = {f"{it}coder_attention_heads": 4 for it in ("en", "de")}
    model = made("whisper", d_model=64, encoder_layers=2, decoder_layers=1, max_source_positions=50, **heads)
    return on_floats(model.encoder, 80, 100)


MODELS = {
    "bert": lambda: encoder("bert", **WIDTHS),
    "t5": lambda: encoder("t5", transformers.AutoModelForTextEncoding, d_model=64, d_kv=16, d_ff=96, num_layers=2),
    "llama": lambda: decoder("llama", **GROUPED),
    "gpt2": lambda: decoder("gpt2", n_embd=64, n_layer=2, n_head=4),
    "mistral": lambda: encoder("mistral", transformers.AutoModelForCausalLM, sliding_window=8, **GROUPED),
    "mixtral": lambda: decoder("mixtral", num_local_experts=4, **GROUPED),
    "dinov2": lambda: on_floats(made("dinov2", image_size=70, **WIDTHS), 3, 42, 56),
    "resnet": lambda: on_floats(made("resnet", embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1]), 3, 48, 48),
    "whisper": whisper,
}


def test_a_model_in_bf16_may_end_with_a_relu():
    model, (images,), _, shapes = MODELS["resnet"]()
    program = opgen.export(model.bfloat16(), (images.bfloat16(),), dynamic_shapes=shapes)
    assert program.source.cases and all(it.is_telling for it in program.source.cases)


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_it_verifies(tmp_path, command, name, dtype, device):
    model, arguments, keywords, shapes = MODELS[name]()
    program = opgen.export(model, arguments, keywords, dynamic_shapes=shapes, dtype=dtype)
    opgen.save({name: program}, tmp_path / "model.opgen", [device])
    status, output, _ = command(f"verify {tmp_path}/model.opgen --device {device} --quiet", "opgen_runtime")
    assert status == 0 and "/case" not in output, output
