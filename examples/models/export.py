"""Export a pretrained model to one file, for the other examples in this folder.

    pip install ".[torch]" transformers
    python examples/models/export.py embed     # or generate, or classify

It writes KIND.opgen for every vendor's devices, which takes some minutes, and beside it the tokenizer or the labels.
The other examples need only those files, opgen's runtime and the package `tokenizers` or `pillow`.
"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import opgen

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M",
    "classify": "microsoft/resnet-50",
}
BATCH = opgen.Dim("batch", max=256)


class SentenceEncoder(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.model(ids, mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1), dim=-1)


class NextToken(torch.nn.Module):
    """The logits that follow some tokens. Its key-value cache is in buffers, and so becomes the program's state."""

    def __init__(self, model: torch.nn.Module, context: int) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=context)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.cached(input_ids=ids[None], cache_position=positions)[0, -1]


def export_encoder(name: str, dtype: str | None):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    shapes = {0: BATCH, 1: opgen.Dim("length", max=model.config.max_position_embeddings)}
    example = torch.ones(2, 16, dtype=torch.int64), torch.ones(2, 16, dtype=torch.int64)
    return opgen.export(SentenceEncoder(model), example, dynamic_shapes=(shapes, shapes), dtype=dtype)


def export_generator(name: str, dtype: str | None, context: int = 1024):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = {0: opgen.Dim("tokens", max=context)}
    example = torch.ones(8, dtype=torch.int64), torch.arange(8)
    return opgen.export(NextToken(model, context), example, dynamic_shapes=(tokens, tokens), dtype=dtype)


def export_classifier(name: str, dtype: str | None):
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    return opgen.export(model, (torch.randn(2, 3, 224, 224),), dynamic_shapes=({0: BATCH},), dtype=dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("--model", help="another model's name, or its folder")
    parser.add_argument("--dtype", choices=["f16", "bf16"])
    parser.add_argument("--target", action="append", help="such as cpu or cuda:sm_90; may be repeated")
    parser.add_argument("--folder", type=Path, default=Path())
    options = parser.parse_args()
    name, bundle = options.model or MODELS[options.kind], options.folder / f"{options.kind}.opgen"
    export = {"embed": export_encoder, "generate": export_generator, "classify": export_classifier}[options.kind]
    opgen.save({options.kind: export(name, options.dtype)}, bundle, options.target, progress=True)
    if options.kind == "classify":
        labels = transformers.AutoConfig.from_pretrained(name).id2label
        bundle.with_suffix(".txt").write_text("\n".join(labels[it] for it in sorted(labels)), encoding="utf-8")
    else:
        transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.save(str(bundle.with_suffix(".json")))
    print(f"wrote {bundle}")


if __name__ == "__main__":
    main()
