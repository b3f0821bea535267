"""The models of `exported.py`, each with its example, its open extents and the calls to time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import opgen

CONTEXT, PROMPT_TOKENS = 1024, 128
NOISE_PERIOD = 1_048_573  # A prime, so that no two rows are equal.
BATCH = opgen.Dim("batch", max=256)
LLAMA = {"tie_word_embeddings": True, "max_position_embeddings": 8192}
# The name of the pretrained weights, and the settings that give the same architecture without a download.
ARCHITECTURES: dict[str, tuple[str | None, str, dict[str, Any]]] = {
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "bert",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    ),
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M",
        "llama",
        LLAMA
        | {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        | {"num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "gpt2": ("openai-community/gpt2", "gpt2", {}),
    "dinov2": (
        "facebook/dinov2-small",
        "dinov2",
        {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14},
    ),
    "resnet": ("microsoft/resnet-50", "resnet", {"num_labels": 1000}),
    "whisper": ("openai/whisper-tiny", "whisper", {}),
    "llama": (
        None,
        "llama",
        LLAMA
        | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
        | {"num_attention_heads": 32, "num_key_value_heads": 8},
    ),
}


class Case(NamedTuple):
    """`calls` has the inputs by a title. A language model has its `plain` form too, which takes a growing cache."""

    model: torch.nn.Module
    dynamic_shapes: tuple
    calls: dict[str, tuple[torch.Tensor, ...]]
    plain: torch.nn.Module | None = None


class Results(torch.nn.Module):
    """The first of a model's results."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


class NextToken(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CONTEXT)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.cached(input_ids=ids[None], cache_position=positions)[0, -1]


def _encoder(load: Callable[[Any], Any], dtype: torch.dtype, large: int) -> Case:
    def call(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        kept = torch.linspace(length, length // 2, batch)[:, None]
        return torch.randint(1000, 20_000, (batch, length)), (torch.arange(length) < kept).long()

    shapes = {0: BATCH, 1: opgen.Dim("length", max=512)}
    calls = {f"{batch}x{length}": call(batch, length) for batch, length in ((1, 16), (1, 128), (4 * large, 128))}
    return Case(Results(load(transformers.AutoModel)), (shapes, shapes), calls)


def _decoder(load: Callable[[Any], Any], dtype: torch.dtype, large: int) -> Case:
    model, tokens = load(transformers.AutoModelForCausalLM), {0: opgen.Dim("tokens", max=CONTEXT)}
    ids = torch.randint(1000, 20_000, (PROMPT_TOKENS + 1,))
    calls = {"prefill": (ids[:-1], torch.arange(PROMPT_TOKENS)), "decoding": (ids[-1:], torch.tensor([PROMPT_TOKENS]))}
    return Case(NextToken(model), (tokens, tokens), calls, model)


def _on_floats(model: torch.nn.Module, shape: tuple[int, ...], dtype: torch.dtype, large: int) -> Case:
    calls = {f"batch {it}": (torch.randn(it, *shape, dtype=dtype),) for it in (1, large)}
    return Case(Results(model), ({0: BATCH},), calls)


class _RepeatedNoise(TorchDispatchMode):
    """A large matrix repeats its random numbers, since drawing a billion takes torch minutes."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_drawn = operator in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if not is_drawn or arguments[0].numel() <= NOISE_PERIOD:
            return operator(*arguments, **keywords or {})
        period = operator(arguments[0].new_empty(NOISE_PERIOD), *arguments[1:], **keywords or {})
        for piece in arguments[0].detach().view(-1).split(NOISE_PERIOD):
            piece.copy_(period[: len(piece)])
        return arguments[0]


def model_of(name: str, auto: Any, is_random: bool, dtype: torch.dtype) -> torch.nn.Module:
    """Its random weights are the same in every process."""
    weights, kind, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    if weights and not is_random:
        return auto.from_pretrained(weights, dtype=dtype).eval()
    with _RepeatedNoise():
        return auto.from_config(transformers.AutoConfig.for_model(kind, **settings), dtype=dtype).eval()


def case_of(name: str, is_random: bool, dtype: torch.dtype, large: int, device: str = "cpu") -> Case:
    """`large` is the size of the large batch."""
    kind = ARCHITECTURES[name][1]

    def load(auto: Any) -> torch.nn.Module:
        return model_of(name, auto, is_random, dtype).to(device)

    if kind in ("bert", "llama", "gpt2"):
        return (_encoder if kind == "bert" else _decoder)(load, dtype, large)
    if kind == "whisper":
        return _on_floats(load(transformers.AutoModel).encoder, (80, 3000), dtype, max(2, large // 4))
    auto = transformers.AutoModelForImageClassification if kind == "resnet" else transformers.AutoModel
    return _on_floats(load(auto), (3, 224, 224), dtype, large)
