"""torch's tensors as NumPy's arrays, and back."""

from typing import Any

import numpy as np
import torch

from opgen_runtime._arrays import DTYPES
from opgen_runtime._tensors import Tensor


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """It shares the memory of a tensor on the CPU."""
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(DTYPES["bf16"]) if tensor.dtype is torch.bfloat16 else tensor.numpy()


def as_torch(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach()
    if not isinstance(array, np.ndarray | Tensor):
        return torch.from_dlpack(array)
    array = array.numpy() if isinstance(array, Tensor) else array
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.dtype == DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def memory_of(tensor: torch.Tensor) -> tuple:
    """Equal for tensors that are the same elements."""
    return tensor.data_ptr() or id(tensor), tensor.device, tensor.dtype, tuple(tensor.shape), tensor.stride()


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(it: torch.Tensor) -> int:
        last = sum((extent - 1) * stride for extent, stride in zip(it.shape, it.stride()))
        return it.data_ptr() + (last + 1) * it.element_size() * bool(it.numel())

    return a.device == b.device and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """In row-major order without gaps. An axis along which it repeats itself still takes no memory."""
    own = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return own.contiguous().expand(tensor.shape)
