"""Small models from transformers and timm, with random weights. Each gives (model, a function of it, to a loss)."""

import pytest
import torch


def language_model(name, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, vocab_size=203, pad_token_id=0, use_cache=False, **sizes)
    for key in config.to_dict():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(getattr(config, key), float):
            setattr(config, key, 0.0)
    kind = transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM
    tokens = torch.randint(1, 203, (2, 24))

    def run(model, device, dtype):
        result = model(input_ids=tokens.to(device), labels=tokens.to(device))
        return result.loss, result.logits

    return kind.from_config(config), run


def timm_model(name, side=32, **sizes):
    return image_model(pytest.importorskip("timm").create_model(name, num_classes=10, **sizes), side)


def classifier(name, side=32, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, num_labels=10, **sizes)
    return image_model(transformers.AutoModelForImageClassification.from_config(config), side)


def image_model(model, side):
    images, labels = torch.randn(8, 3, side, side).bfloat16(), torch.randint(10, (8,))

    def run(model, device, dtype):
        logits = model(images.to(device, dtype))
        logits = getattr(logits, "logits", logits)
        # This runs in eager, whose rounding of a bf16 loss would hide the compiled model's error.
        return torch.nn.functional.cross_entropy(logits.double(), labels.to(device)), logits

    return model, run


SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = SIZES | {"intermediate_size": 128}
MODELS = {
    "llama": lambda: language_model("llama", num_key_value_heads=2, **WIDE),
    "gpt2": lambda: language_model("gpt2", **SIZES),
    "bert": lambda: language_model("bert", **WIDE),
    "gemma2": lambda: language_model("gemma2", num_key_value_heads=2, head_dim=16, **WIDE),
    "vit": lambda: classifier("vit", image_size=32, patch_size=8, **WIDE),
    "resnet": lambda: classifier("resnet", 64, embedding_size=16, hidden_sizes=[16, 48], depths=[1, 1]),
    "convnext": lambda: classifier(
        "convnext", num_stages=2, hidden_sizes=[16, 48], depths=[1, 1], layer_scale_init_value=0.5
    ),
    "timm_vit": lambda: timm_model("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=48, depth=2),
    "timm_resnet": lambda: timm_model("resnet10t", channels=(16, 16, 32, 32), zero_init_last=False, side=64),
    "timm_convnext": lambda: timm_model("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32), ls_init_value=0.5),
}
