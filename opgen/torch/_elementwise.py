"""A user's function, as `opgen.transform` runs it, for autograd and `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import opgen

from ._ops import TAGS, refuse_forward_mode

# A graph cannot hold a function, so it holds a place here. Each entry is a function and then its gradients.
_functions: list[tuple[Any, ...]] = []


def _allocate(inputs: Sequence[Tensor], key: int, part: int, dtype: torch.dtype) -> Tensor:
    shape = torch.broadcast_shapes(*(it.shape for it in inputs))
    first = inputs[0]
    return torch.empty_like(first, dtype=dtype) if first.shape == shape else first.new_empty(shape, dtype=dtype)


@torch.library.custom_op("opgen::transform", mutates_args=(), tags=TAGS)
def _transform(inputs: Sequence[Tensor], key: int, part: int, dtype: torch.dtype) -> Tensor:
    refuse_forward_mode()
    with torch.no_grad():
        return opgen.transform(_functions[key][part], *inputs, out=_allocate(inputs, key, part, dtype))


def _setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    tensors, ctx.key, ctx.part, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, dy: Tensor) -> tuple:
    def gradient(part: int, x: Tensor) -> Tensor:
        if ctx.part:
            raise opgen.Unimplemented("an elementwise function has no second derivative")
        if part >= len(_functions[ctx.key]) or _functions[ctx.key][part] is None:
            raise opgen.InvalidArgument(f"input {part - 1} requires grad, but elementwise was given no gradient for it")
        # The gradient of a broadcast input is summed before it is rounded.
        dtype = x.dtype if x.shape == dy.shape else torch.promote_types(x.dtype, torch.float32)
        return _transform([dy, *inputs], ctx.key, part, dtype).sum_to_size(x.shape)

    inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[0]
    return [gradient(place + 1, x) if needed[place] else None for place, x in enumerate(inputs)], None, None, None


_transform.register_fake(_allocate)
_transform.register_autograd(_backward, setup_context=_setup)


@torch.compiler.assume_constant_result
def _result_type(key: int, *dtypes: torch.dtype) -> torch.dtype:
    """A call on empty arrays compiles nothing."""
    result = opgen.transform(_functions[key][0], *(np.empty(0, str(it).removeprefix("torch.")) for it in dtypes))
    if not isinstance(result, np.ndarray) or result.dtype.names:
        raise opgen.InvalidArgument("an elementwise function must return one number, not a tuple or a record")
    return getattr(torch, result.dtype.name)


def elementwise(function: Callable, *gradients: Callable | None) -> Callable[..., Tensor]:
    """A function of tensors that runs `opgen.transform(function, ...)`. Make it once, outside `torch.compile`.

    There is a gradient, or None, for each input. It takes the result's gradient and then the inputs.
    """
    entry = (function, *gradients)
    _functions.append(entry)
    key = _functions.index(entry)

    def apply(*inputs: Tensor) -> Tensor:
        return _transform(inputs, key, 0, _result_type(key, *(it.dtype for it in inputs)))

    return apply
