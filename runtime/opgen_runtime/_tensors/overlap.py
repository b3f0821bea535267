"""Refusing outputs that would be overwritten, or overwrite an input, while they are still needed."""

from collections.abc import Sequence

import numpy as np

from .._arrays import View, strided_array
from .._errors import InvalidArgument
from .foreign import Foreign
from .tensor import Array, Tensor, phantom

# How hard NumPy may try to show that interleaved arrays share no byte.
_EFFORT = 10_000


def check_distinct_elements(view: View) -> None:
    """Each stride must clear all that the smaller ones reach; NumPy's slices and transposes do."""
    reach = view.dtype.itemsize
    plain = view.unblocked()
    for stride, extent in sorted((abs(step), extent) for step, extent in zip(plain.strides, plain.shape)):
        if extent > 1 and view.size:
            if stride < reach:
                raise InvalidArgument(f"the elements of out overlap each other: its strides are {view.strides}")
            reach += (extent - 1) * stride


def _located(array: Array) -> tuple[object, np.ndarray]:
    """The address space that the array is in, and a NumPy array with its addresses."""
    if not isinstance(array, Tensor):
        return "cpu", array
    if array._device == "cpu":
        return "cpu", strided_array(array._view.unblocked(), array._memory)
    if (address := array._address()) is None:
        return array._memory, phantom(array._view)
    return array._device, phantom(array._view, address)


def _signature(array: np.ndarray) -> tuple:
    steps = tuple(stride for stride, extent in zip(array.strides, array.shape) if extent > 1)
    return array.ctypes.data, array.shape, steps, array.itemsize


def _may_meet(one: Array, other: Array) -> bool:
    """A quick test that clears most pairs."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and one._device == other._device:
        if (first := one._address()) is None or (second := other._address()) is None:
            return one._memory is other._memory
        return -one._reach() < first - second < other._reach()
    return not (type(one) is type(other) is np.ndarray) or np.may_share_memory(one, other)


def _are_the_same(one: Array, other: Array) -> bool:
    return (
        type(one) is Foreign
        and type(other) is Foreign
        and one._base == other._base
        and one._placement is other._placement
    )


def _overlap(one: Array, other: Array, identical_is_fine: bool) -> bool:
    if one is other or _are_the_same(one, other):
        return not identical_is_fine and one.size > 0
    if not _may_meet(one, other):
        return False
    (space, first), (other_space, second) = _located(one), _located(other)
    if space != other_space or (identical_is_fine and _signature(first) == _signature(second)):
        return False
    try:
        return np.shares_memory(first, second, max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_same_array(out: Array, array: Array) -> bool:
    """For an output that `check_overlap` lets through, any shared byte means so."""
    return _overlap(out, array, identical_is_fine=False)


def check_overlap(inputs: Sequence[Array], outs: Sequence[Array | None]) -> None:
    given = [out for out in outs if out is not None]
    for place, out in enumerate(given):
        for array in inputs:
            if _overlap(out, array, identical_is_fine=True):
                raise InvalidArgument("out overlaps an input; it must be that very input, or apart from it")
        for other in given[:place]:
            if _overlap(out, other, identical_is_fine=False):
                raise InvalidArgument("two arrays of out overlap")
