"""The architectures that `models.py` measures, with random bf16 weights, no dropout and few layers.

A third of them is set aside, so that figures on those say how the back end does on a model that it was not fitted to.
Whoever studies how one of them is compiled must add it to `STUDIED`.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

DTYPE = torch.bfloat16
SEED = 0
# The back end, or the export of models, was developed on these. No seed sets them aside.
STUDIED = {"llama", "gpt2", "bert", "dinov2", "resnet", "swin", "mobilenetv3", "whisper"}
STUDIED |= {"qwen3", "gemma2", "deberta", "bart", "mixtral", "beit", "regnet", "segformer", "poolformer"}
STUDIED |= {"conformer", "vae_decoder", "phi", "t5"}


class Case(NamedTuple):
    """`inputs` gives a call's keywords for a batch, which in inference is twice `batch`. Labels are for training."""

    field: str
    model: Callable[[], nn.Module]
    inputs: Callable[[int], dict[str, Any]]
    batch: int


def _from_config(kind: str, auto: str = "AutoModel", **settings: Any) -> Callable[[], nn.Module]:
    def model() -> nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(kind, **settings)
        for name, value in config.to_dict().items():
            if ("drop" in name or "jitter" in name) and isinstance(value, float):
                setattr(config, name, 0.0)
        config.use_cache = False
        return getattr(transformers, auto).from_config(config, dtype=DTYPE)

    return model


def _noise(**shapes: tuple[int, ...]) -> Callable[[int], dict[str, Any]]:
    return lambda batch: {name: torch.randn(batch, *shape, dtype=DTYPE) for name, shape in shapes.items()}


def _text(kind: str, auto: str, batch: int, length: int, field: str = "text", **settings: Any) -> Case:
    def inputs(batch: int) -> dict[str, Any]:
        tokens = torch.randint(4, 30000, (batch, length))
        return {"input_ids": tokens, "labels": tokens} | ({"decoder_input_ids": tokens} if "Seq2Seq" in auto else {})

    return Case(field, _from_config(kind, auto, **settings), inputs, batch)


def _decoder(kind: str, field: str = "text", batch: int = 8, length: int = 1024, **settings: Any) -> Case:
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 2, "vocab_size": 32000}
    return _text(kind, "AutoModelForCausalLM", batch, length, field, **sizes | {"pad_token_id": 0} | settings)


def _experts(kind: str, **settings: Any) -> Case:
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
    return _decoder(kind, "experts", **sizes | {"num_experts_per_tok": 2} | settings)


def _encoder(kind: str, **settings: Any) -> Case:
    return _text(kind, "AutoModelForMaskedLM", 16, 512, **{"num_hidden_layers": 3} | settings)


def _vision(kind: str, auto: str = "AutoModel", side: int = 224, batch: int = 64, **settings: Any) -> Case:
    return Case("vision", _from_config(kind, auto, **settings), _noise(pixel_values=(3, side, side)), batch)


def _timm(name: str, **settings: Any) -> Case:
    def model() -> nn.Module:
        import timm

        return timm.create_model(name, **settings).to(DTYPE)

    return Case("vision", model, _noise(x=(3, 224, 224)), 64)


def _audio(kind: str, batch: int, shapes: dict[str, tuple[int, ...]], **settings: Any) -> Case:
    return Case("audio", _from_config(kind, **settings), _noise(**shapes), batch)


def _whisper_encoder() -> nn.Module:
    sizes = {"d_model": 768, "encoder_attention_heads": 12, "decoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    return _from_config("whisper", encoder_layers=3, decoder_layers=1, **sizes)().encoder


def _latent_coder(part: str) -> nn.Module:
    """One half of latent diffusion's autoencoder."""
    from transformers.models.janus import configuration_janus, modeling_janus

    config = configuration_janus.JanusVQVAEConfig(channel_multiplier=[1, 2, 4], num_res_blocks=1, latent_channels=16)
    return getattr(modeling_janus, f"JanusVQVAE{part}")(config).to(DTYPE)


class DiffusionTransformer(nn.Module):
    """Of timm's layers. The step of the diffusion shifts, scales and gates each branch."""

    def __init__(self, width: int = 1152, depth: int = 3, patch: int = 2, channels: int = 4) -> None:
        from timm.models.vision_transformer import Attention, Mlp

        super().__init__()
        self.patch, self.patches = patch, nn.Conv2d(channels, width, patch, patch)
        self.step = Mlp(256, width, width, nn.SiLU)
        pairs = ((Attention(width, 16, True), Mlp(width, 4 * width)) for _ in range(depth))
        self.branches = nn.ModuleList(it for pair in pairs for it in pair)
        self.modulations = nn.ModuleList(nn.Linear(width, 3 * width) for _ in self.branches)
        self.norm, self.pixels = nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, channels * patch**2)

    def forward(self, latents: Tensor, step: Tensor) -> Tensor:
        angles = step.float() * torch.exp(torch.arange(128, device=step.device) / -14)
        condition = nn.functional.silu(self.step(torch.cat([angles.cos(), angles.sin()], 1).to(step.dtype)))
        image = self.patches(latents)
        x = image.flatten(2).transpose(1, 2)
        for branch, modulation in zip(self.branches, self.modulations):
            shift, scale, gate = modulation(condition)[:, None].chunk(3, -1)
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        pixels = self.pixels(self.norm(x)).transpose(1, 2).unflatten(2, image.shape[2:])
        return nn.functional.pixel_shuffle(pixels, self.patch)


_GATED = {"intermediate_size": 5632, "num_key_value_heads": 4}
_SPEECH = {"num_hidden_layers": 2, "apply_spec_augment": False}
_SEQ2SEQ = "AutoModelForSeq2SeqLM"
_SEGMENTING = "AutoModelForSemanticSegmentation"

CASES = {
    "llama": _decoder("llama", **_GATED),
    "qwen3": _decoder("qwen3", **_GATED),
    "gemma2": _decoder("gemma2", head_dim=128, sliding_window=512, **_GATED),
    "olmo2": _decoder("olmo2", **_GATED),
    "cohere": _decoder("cohere", **_GATED),
    "phi": _decoder("phi"),
    "gpt_neox": _decoder("gpt_neox", intermediate_size=8192),
    "bloom": _decoder("bloom", length=512),
    "gpt2": _text("gpt2", "AutoModelForCausalLM", 8, 1024, n_layer=3),
    "bert": _encoder("bert"),
    "deberta": _encoder("deberta-v2", hidden_size=768, num_attention_heads=12, intermediate_size=3072,
                        vocab_size=32000, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"]),
    "modernbert": _encoder("modernbert"),
    "t5": _text("t5", _SEQ2SEQ, 16, 512, num_layers=2, num_decoder_layers=2, decoder_start_token_id=0),
    "bart": _text("bart", _SEQ2SEQ, 8, 512, encoder_layers=2, decoder_layers=2),
    "mixtral": _experts("mixtral", num_local_experts=8),
    "qwen3_moe": _experts("qwen3_moe", num_experts=16, moe_intermediate_size=512, num_experts_per_tok=4),
    "olmoe": _experts("olmoe", num_experts=16),
    "granitemoe": _experts("granitemoe", num_local_experts=8),
    "dinov2": _vision("dinov2", num_hidden_layers=3),
    "beit": _vision("beit", num_hidden_layers=3, use_relative_position_bias=True),
    "swin": _vision("swin", depths=[2, 2, 2, 1]),
    "resnet": _vision("resnet", depths=[1, 2, 2, 1]),
    "segformer": _vision("segformer", _SEGMENTING, 512, 8, depths=[1, 1, 1, 1]),
    "pvt": _vision("pvt_v2", depths=[1, 1, 1, 1]),
    "focalnet": _vision("focalnet", depths=[1, 1, 1, 1]),
    "convnext": _timm("convnext_tiny", depths=(1, 1, 2, 1)),
    "mobilenetv3": _timm("mobilenetv3_small_100"),
    "efficientnet": _timm("efficientnet_b0"),
    "regnet": _timm("regnety_002"),
    "mixer": _timm("mixer_s16_224"),
    "poolformer": _timm("poolformer_s12"),
    "whisper": Case("audio", _whisper_encoder, _noise(input_features=(80, 3000)), 8),
    "wav2vec2": _audio("wav2vec2", 8, {"input_values": (80000,)}, **_SPEECH),
    "conformer": _audio("wav2vec2-bert", 8, {"input_features": (500, 160)}, **_SPEECH),
    "ast": _audio("audio-spectrogram-transformer", 8, {"input_values": (1024, 128)}, num_hidden_layers=3),
    "dit": Case("diffusion", lambda: DiffusionTransformer().to(DTYPE), _noise(latents=(4, 32, 32), step=(1,)), 32),
    "vae_encoder": Case("diffusion", lambda: _latent_coder("Encoder"), _noise(pixel_values=(3, 128, 128)), 8),
    "vae_decoder": Case("diffusion", lambda: _latent_coder("Decoder"), _noise(hidden_state=(16, 32, 32)), 8),
}  # fmt: skip


def set_aside(seed: int = SEED) -> set[str]:
    """A third of each field, as nearly as whole numbers allow."""
    drawn = sorted(CASES.keys() - STUDIED, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    fields = [it.field for it in CASES.values()]
    by_field = {field: [name for name in drawn if CASES[name].field == field] for field in fields}
    return {name for field, names in by_field.items() for name in names[: round(fields.count(field) / 3)]}


def made(name: str, trains: bool, device: str, batch: int | None = None) -> tuple[nn.Module, dict[str, Any]]:
    """The model and its keywords, which are the same in every process."""
    case = CASES[name]
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = case.model().train(trains), case.inputs(batch or case.batch * (1 if trains else 2))
    return model.to(device), {key: it for key, it in inputs.items() if trains or key != "labels"}
