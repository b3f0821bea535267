"""Calls on other libraries' arrays that cannot run on their streams: ordered by waiting, and answered in kind."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arrays import View, can_share
from .._devices import Device, get_device
from .._tensors import Array, Foreign, OpenLibrary, Tensor, to_device

# XLA copies host memory that is aligned less well.
_HOST_ALIGNMENT = 64


class ForeignCall:
    """Wraps the `run` of a call. A device's queue is private, so the order is kept by blocking before and after."""

    def __init__(self, run: Callable[..., list], outputs: Sequence[View], device: Device) -> None:
        self._run, self._outputs, self._device = run, outputs, device

    def _allocate(self, view: View, model: Tensor) -> Tensor | None:
        if not isinstance(model, Foreign) or not can_share(view) or model._device != self._device.name:
            return None
        if isinstance(model._library, OpenLibrary):
            return Foreign("out", model._library.allocator(view, model._device)(), model._library)
        if self._device.is_gpu:
            return None
        memory = self._device.allocate(view.nbytes + _HOST_ALIGNMENT)
        return Tensor(view, memory[-memory.ctypes.data % _HOST_ALIGNMENT :], model._device)

    def run(self, inputs: Sequence[Array], outs: Sequence[Array | None], scalars: Sequence) -> list:
        tensors = [array for array in (*inputs, *outs) if isinstance(array, Tensor)]
        model = tensors[0]
        # Allocated before the wait: work on the library's stream may still be using the memory that it hands out.
        targets = [self._allocate(view, model) if out is None else out for out, view in zip(outs, self._outputs)]
        for out in outs:
            if isinstance(out, Foreign):
                out._library.will_write(out._array)
        if model._device != "cpu":
            for library in {tensor._library for tensor in tensors if isinstance(tensor, Foreign)}:
                library.wait(model._device)
        results = self._run(inputs, targets, scalars)
        self._device.finish()
        return [answer(result, out, model) for result, out in zip(results, outs)]


def answer(result: Any, out: Array | None, model: Tensor) -> Any:
    """`out` as the user gave it, or else the result as an array of the model's library."""
    if isinstance(result, Foreign):
        return result._array
    if (
        out is not None
        or not isinstance(result, Tensor)
        or not isinstance(model, Foreign)
        or not can_share(result._view)
    ):
        return result
    return model._library.adopt(to_device(result, get_device(model._device)), model._array)
