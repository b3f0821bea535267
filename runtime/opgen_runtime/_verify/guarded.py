"""Arrays with known bytes around and between their elements, to catch stray writes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import View, logical_array, padded, strided_array
from .._devices import Device
from .._tensors import Tensor
from .host_buffers import host_buffer
from .pieces import for_each, raw, spans

GUARD_BYTES = 256
# A NaN in every float type, so that reading a gap spoils the result too.
FILLER = 0xFF


def _copy(memory: np.ndarray) -> np.ndarray:
    copy = host_buffer(memory.size)
    for_each(lambda span: np.copyto(copy[span], memory[span]), spans(memory.size))
    return copy


def _same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    words = one.size // 8 * 8
    return np.array_equal(one[:words].view("u8"), other[:words].view("u8")) and np.array_equal(
        one[words:], other[words:]
    )


class Guarded:
    """A tensor inside a larger buffer. An output (`poison_padding`) must zero its padding itself.

    For a view without blocks, `values` may be a function that fills the array. One that `starts_buffer` has no guard
    before it, since a program would copy an array that has an offset.
    """

    def __init__(
        self,
        view: View,
        values: np.ndarray | Callable[[np.ndarray], Any],
        device: Device,
        poison_padding: bool = False,
        starts_buffer: bool = False,
    ) -> None:
        self.view = view._replace(offset=view.offset + GUARD_BYTES * (not starts_buffer))
        self._device = device
        low, high = self.view.bounds()
        self._before = host_buffer(high + GUARD_BYTES)
        self._has_gaps = view.nbytes != view.like().nbytes or view.like().placement() != view.placement()
        guards = spans(self._before.size) if self._has_gaps else [slice(0, low), slice(high, None)]
        for_each(lambda span: self._before[span].fill(FILLER), guards)
        elements = strided_array(self.view.unblocked(), self._before)
        if callable(values):
            values(elements)
        else:
            elements[...] = padded(values, view)
        if poison_padding:
            for box in self.view.padding():
                strided_array(box._replace(dtype=np.dtype(np.uint8)), self._before)[...] = FILLER
        memory = device.upload(self._before) if device.is_gpu else _copy(self._before)
        self.tensor = Tensor(self.view, memory, device.name)

    def values_before(self) -> np.ndarray:
        """As stored: where elements overlap, as in a broadcast, the last one written."""
        return logical_array(self.view, self._before)

    def _now(self, span: slice) -> np.ndarray:
        if not self._device.is_gpu:
            return self.tensor._memory[span]
        data = host_buffer(span.stop - span.start)
        # The device is locked while it copies, so the pages are better mapped first.
        for_each(lambda piece: data[piece][::4096].fill(0), spans(data.size))
        self._device.download(self.tensor._memory, span.start, data)
        return data

    def is_unchanged(self) -> bool:
        return all(for_each(lambda span: _same_bytes(self._now(span), self._before[span]), spans(self._before.size)))

    def _stray_write(self, now: np.ndarray) -> str | None:
        low, high = self.view.bounds()
        if not np.array_equal(now[:low], self._before[:low]):
            return "before the start"
        if not np.array_equal(now[high:], self._before[high:]):
            return "past the end"
        if not self._has_gaps:
            return None
        allowed, plain = _copy(self._before), self.view.unblocked()
        raw(strided_array(plain, allowed))[...] = raw(strided_array(plain, now))
        return None if all(for_each(lambda it: _same_bytes(now[it], allowed[it]), spans(now.size))) else "in a gap"

    def read_output(self) -> tuple[np.ndarray, str | None]:
        """The values, and what is wrong with the bytes that are not values."""
        now = self._now(slice(0, self._before.size))
        values = logical_array(self.view, now)
        if place := self._stray_write(now):
            return values, f"a byte {place} of the output was written"
        if any(raw(strided_array(box, now)).tobytes().strip(b"\0") for box in self.view.padding()):
            return values, "the padding of the output is not zero"
        return values, None
