"""Kinds of layer that move their elements about, in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from drawn import permutations
from torch.nn import functional

BF16, F16 = torch.bfloat16, torch.float16


class Kind(NamedTuple):
    """`arguments` makes the inputs from a function like `torch.randn`, and a scale that is 1 on a CPU and 8 on a GPU.

    If an input requires a gradient, a call includes the backward pass.
    """

    name: str
    function: Callable[..., Any]
    arguments: Callable[[Callable[..., torch.Tensor], int], tuple]


def _permuted(x: Any, order: list[int]) -> Any:
    return x.permute(order).contiguous()


def _quantised_columns(x: Any) -> Any:
    scale = x.float().abs().amax(0, keepdim=True) / 127
    return (x.float() / scale).round().to(torch.int8).t().contiguous(), scale


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.float()[..., 0::2], x.float()[..., 1::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2)


def _norm_rotate_transpose(x: Any, weights: Any, cos: Any, sin: Any) -> Any:
    normal = functional.rms_norm(x.float(), x.shape[-1:], weights, 1e-6)
    return _rotated(normal, cos, sin).to(x.dtype).transpose(1, 2).contiguous()


def _heads(new: Any, scale: int) -> tuple:
    return new(scale, 2048, 32, 128, dtype=BF16), new(2048, 1, 64), new(2048, 1, 64)


def _stencil(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def _indices(new: Any, count: int, end: int) -> torch.Tensor:
    return (new(count).abs() * 1e6).long() % end


def _last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last)


KINDS = [
    Kind("transpose", lambda x: x.t().contiguous(), lambda new, scale: (new(1024 * scale, 4096),)),
    Kind("transpose", lambda x: x.t().contiguous(), lambda new, scale: (new(2047 * scale + 2, 4099, dtype=BF16),)),
    Kind("add a transpose", lambda a, b: a + b.t(), lambda new, scale: (new(n := 1000 * scale, 3000), new(3000, n))),
    Kind(
        "pixel shuffle",
        lambda x: functional.pixel_shuffle(x, 2),
        lambda new, scale: (new(8 * scale, 64, 128, 128, dtype=F16),),
    ),
    Kind("channels first to last", _last, lambda new, scale: (new(32 * scale, 3, 224, 224),)),
    Kind("channels first to last", _last, lambda new, scale: (new(32 * scale, 96, 56, 56, dtype=F16),)),
    Kind(
        "quantise columns and transpose", _quantised_columns, lambda new, scale: (new(2048 * scale, 4096, dtype=BF16),)
    ),
    Kind(
        "layer norm to channels first",
        lambda x: functional.layer_norm(x, x.shape[-1:]).permute(0, 3, 1, 2).contiguous(),
        lambda new, scale: (new(16 * scale, 56, 56, 96),),
    ),
    Kind("interleaved rotary embedding", lambda x, *angles: _rotated(x, *angles).to(x.dtype), _heads),
    Kind(
        "norm, rotary embedding and transpose",
        _norm_rotate_transpose,
        lambda new, scale: ((given := _heads(new, scale))[0], new(128), *given[1:]),
    ),
    Kind(
        "index_add",
        lambda x, at, rows: x.index_add(0, at, rows),
        lambda new, scale: (new(2048 * scale, 512), _indices(new, 8192 * scale, 2048 * scale), new(8192 * scale, 512)),
    ),
    Kind(
        "embedding and its gradient",
        functional.embedding,
        lambda new, scale: (_indices(new, 4096 * scale, 4000 * scale), new(4000 * scale, 768).requires_grad_()),
    ),
    Kind(
        "max pooling and its gradient",
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda new, scale: (new(4 * scale, 64, 112, 112).requires_grad_(),),
    ),
    Kind(
        "bilinear upsampling",
        lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda new, scale: (new(4 * scale, 64, 64, 64),),
    ),
    Kind(
        "nearest of 16 vectors",
        lambda x, centres: ((x[:, None] - centres) ** 2).sum(-1).argmin(1),
        lambda new, scale: (new(2**18 * scale, 8), new(16, 8)),
    ),
    Kind("five-point stencil", _stencil, lambda new, scale: (new(1024 * scale, 4096),)),
    Kind(
        "batch norm, channels last, and its gradient",
        lambda x, weights, bias: functional.batch_norm(x, None, None, weights, bias, training=True),
        lambda new, scale: tuple(it.requires_grad_() for it in (_last(new(16 * scale, 64, 56, 56)), new(64), new(64))),
    ),
]


def drawn_kinds(seed: int, count: int, scale: int) -> list[Kind]:
    return [
        Kind(
            f"drawn order {''.join(map(str, order))}",
            functools.partial(_permuted, order=order),
            lambda new, _, shape=shape, dtype=dtype: (new(shape, dtype=getattr(torch, dtype)),),  # type: ignore[misc]
        )
        for shape, order, dtype in permutations(seed, count, 2**24 * scale)
    ]
