"""Exports a language model with its key-value cache, for main.c to write text with.

    pip install torch transformers
    python export.py [--tiny] [--target cpu --target cuda:sm_90]
    opgen emit-c model.opgen -o out
    cc -O2 main.c out/*.c -Iout -ldl -lm -lpthread -o generate
    ./generate auto 40 "The capital of France is"

It writes model.opgen and vocabulary.bin. With --tiny the model is small, with random weights, and its tokens are bytes.
"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import opgen

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONTEXT = 1024  # As in main.c.


class NextToken(torch.nn.Module):
    """The cache is made of buffers, so it becomes the bundle's state."""

    def __init__(self, model):
        super().__init__()
        model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
        self.cached = TorchExportableModuleWithStaticCache(model.eval(), batch_size=1, max_cache_len=CONTEXT)

    def forward(self, tokens, positions):
        return {"next": self.cached(input_ids=tokens[None], cache_position=positions)[0, -1].argmax()}


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config), [bytes([it]) for it in range(256)]


def pretrained_model():
    """Its tokenizer spells each byte as a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted({*range(256)} - {*printable})
    byte_of = {chr(it): it for it in printable} | {chr(256 + place): it for place, it in enumerate(others)}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).convert_ids_to_tokens(range(model.config.vocab_size))
    return model, [bytes(byte_of[it] for it in token) for token in tokens]


def save(model, path, targets):
    count = opgen.Dim("count", min=1, max=CONTEXT - 1)
    example = torch.tensor([5, 6, 7]), torch.arange(3)
    program = opgen.export(NextToken(model), example, dynamic_shapes=({0: count}, {0: count}))
    return opgen.save({"step": program}, path, targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--target", action="append")
    options = parser.parse_args()
    model, vocabulary = tiny_model() if options.tiny else pretrained_model()
    Path("vocabulary.bin").write_bytes(b"".join(bytes([len(it)]) + it for it in vocabulary))
    save(model, "model.opgen", options.target or ["cpu"])


if __name__ == "__main__":
    main()
