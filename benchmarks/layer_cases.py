"""Sixteen fused layers at the sizes of real models: the NumPy function of the examples, and the same in PyTorch."""

import runpy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import opgen

numpy = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fused_layers.py")))
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


class Layer(NamedTuple):
    """`arguments` makes the inputs from a function like `torch.randn`, and the first axis's extent."""

    name: str
    rows: int
    arguments: Callable[[Callable[..., torch.Tensor], int], tuple]
    ours: Any
    theirs: Callable[..., Any]


def _norm_arguments(length: int, dtype: torch.dtype, arrays: int, vectors: int) -> Callable[..., tuple]:
    return lambda new, rows: (
        *(new(rows, length, dtype=dtype) for _ in range(arrays)),
        *(new(length, dtype=dtype) for _ in range(vectors)),
    )


def _logits(classes: int) -> Callable[..., tuple]:
    return lambda new, rows: (new(rows, classes, dtype=BF16), (new(rows).abs() * 1e6).long() % classes)


def _layer_norm(x: Any, weights: Any, bias: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], weights, bias)


def _rms_norm(x: Any, weights: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], weights, 1e-6)


def _gradients(function: Callable) -> Callable:
    return lambda dy, *arguments: torch.func.vjp(function, *arguments)[1](dy)


def _add_and_rms_norm(x: Any, residual: Any, weights: Any) -> Any:
    return (total := x + residual), _rms_norm(total, weights)


def _to_float8(x: Any) -> Any:
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def _loss_and_gradient(logits: Any, labels: Any) -> Any:
    return torch.func.grad_and_value(lambda x: functional.cross_entropy(x.float(), labels))(logits)[::-1]


def _entropy(logits: Any) -> Any:
    logs = torch.log_softmax(logits.float(), -1)
    return -(logs.exp() * logs).sum(-1)


def _rotary_embedding(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _adamw(p: Any, grad: Any, m: Any, v: Any) -> Any:
    m, v = 0.9 * m + (1 - 0.9) * grad, 0.999 * v + (1 - 0.999) * grad**2
    return p * (1 - 1e-5) - 1e-3 * (m / (1 - 0.9) / ((v / (1 - 0.999)).sqrt() + 1e-8)), m, v


LAYERS = [
    Layer("layer norm", 32768, _norm_arguments(4096, BF16, 1, 2), opgen.fuse(numpy.layer_norm), _layer_norm),
    Layer("layer norm", 131072, _norm_arguments(768, F16, 1, 2), opgen.fuse(numpy.layer_norm), _layer_norm),
    Layer(
        "layer norm's gradients",
        32768,
        _norm_arguments(4096, BF16, 2, 2),
        opgen.vjp(numpy.layer_norm),
        _gradients(_layer_norm),
    ),
    Layer(
        "RMSNorm's gradients",
        16384,
        _norm_arguments(8192, BF16, 2, 1),
        opgen.vjp(numpy.rms_norm),
        _gradients(_rms_norm),
    ),
    Layer(
        "add and RMSNorm",
        16384,
        _norm_arguments(5120, BF16, 2, 1),
        opgen.fuse(numpy.add_and_rms_norm),
        _add_and_rms_norm,
    ),
    Layer(
        "RMSNorm to f8",
        16384,
        _norm_arguments(7168, BF16, 1, 1),
        opgen.fuse(numpy.rms_norm_to_float8),
        lambda x, weights: _to_float8(_rms_norm(x.float(), weights.float())),
    ),
    Layer(
        "f8 by blocks of 128",
        16384,
        _norm_arguments(7168, BF16, 1, 0),
        opgen.fuse(numpy.to_float8_by_blocks),
        lambda x: _to_float8(x.unflatten(-1, (-1, 128))),
    ),
    Layer(
        "cross-entropy",
        8192,
        _logits(128256),
        opgen.fuse(numpy.cross_entropy),
        lambda x, labels: functional.cross_entropy(x.float(), labels, reduction="none"),
    ),
    Layer(
        "cross-entropy and its gradient",
        8192,
        _logits(50257),
        opgen.value_and_grad(numpy.mean_cross_entropy),
        _loss_and_gradient,
    ),
    Layer("entropy", 4096, _norm_arguments(151936, BF16, 1, 0), opgen.fuse(numpy.entropy), _entropy),
    Layer(
        "masked softmax",
        16,
        lambda new, rows: (new(rows, 16, 1024, 1024, dtype=F16), new(1024, 1024) > 0),
        opgen.fuse(numpy.masked_softmax),
        lambda x, mask: torch.softmax(torch.where(mask, x / 8, -torch.inf), -1),
    ),
    Layer(
        "rotary embedding",
        8,
        lambda new, rows: (new(rows, 4096, 32, 128, dtype=BF16), *new(2, 4096, 1, 128, dtype=BF16)),
        opgen.fuse(numpy.rotary_embedding),
        _rotary_embedding,
    ),
    Layer(
        "SwiGLU",
        8192,
        _norm_arguments(28672, BF16, 1, 0),
        opgen.fuse(numpy.swiglu),
        lambda x: functional.silu(x[:, :14336]) * x[:, 14336:],
    ),
    Layer(
        "group norm and SiLU",
        64,
        lambda new, rows: (new(rows, 320, 64, 64, dtype=F16), *new(2, 320, dtype=F16)),
        opgen.fuse(numpy.group_norm_and_silu),
        lambda x, weights, bias: functional.silu(functional.group_norm(x, 32, weights, bias)),
    ),
    Layer(
        "variance and mean by channel",
        256,
        lambda new, rows: (new(rows, 56, 56, 64).permute(0, 3, 1, 2),),
        opgen.fuse(numpy.channel_statistics),
        lambda x: torch.var_mean(x, (0, 2, 3), correction=0),
    ),
    Layer("AdamW step", 2**25, lambda new, rows: (*new(3, rows), new(rows).abs()), opgen.fuse(numpy.adamw), _adamw),
]
