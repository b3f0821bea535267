"""Arrays with known bytes around and between their elements, to catch stray writes."""

import numpy as np

from .._devices.base import Device
from .._host import logical_array, strided_array
from .._tensor import Tensor
from .._views import View

GUARD_BYTES = 256
# A NaN in every float type, so that reading a gap spoils the result too.
FILLER = 0xFF


def _padded(values: np.ndarray, view: View) -> np.ndarray:
    """The values with zero padding, in the shape of the unblocked view."""
    if view.blocks:
        values = np.pad(values, [(0, -extent % view.block(axis)) for axis, extent in enumerate(view.shape)])
    return values.reshape(view.unblocked().shape)


class Guarded:
    """A tensor inside a larger buffer. An output (`poison_padding`) must zero its padding itself."""

    def __init__(self, view: View, values: np.ndarray, device: Device, poison_padding: bool = False) -> None:
        self.view = view._replace(offset=view.offset + GUARD_BYTES)
        self._device = device
        self._before = np.full(self.view.bounds()[1] + GUARD_BYTES, FILLER, np.uint8)
        strided_array(self.view.unblocked(), self._before)[...] = _padded(values, view)
        if poison_padding:
            for box in self.view.padding():
                strided_array(box._replace(dtype=np.dtype(np.uint8)), self._before)[...] = FILLER
        memory = device.upload(self._before) if device.is_gpu else self._before.copy()
        self.tensor = Tensor(self.view, memory, device.name)

    def values_before(self) -> np.ndarray:
        """As stored: where elements overlap, as in a broadcast, the last one written."""
        return logical_array(self.view, self._before)

    def _now(self) -> np.ndarray:
        if not self._device.is_gpu:
            return self.tensor._memory
        data = np.empty_like(self._before)
        self._device.download(self.tensor._memory, 0, data)
        return data

    def is_unchanged(self) -> bool:
        return np.array_equal(self._now(), self._before)

    def read_output(self) -> tuple[np.ndarray, str | None]:
        """The values, and what is wrong with the bytes that are not values."""
        now = self._now()
        values = logical_array(self.view, now)
        allowed = self._before.copy()
        raw = np.dtype((np.void, self.view.dtype.itemsize))
        plain = self.view.unblocked()._replace(dtype=raw)
        strided_array(plain, allowed)[...] = strided_array(plain, now)
        if not np.array_equal(now, allowed):
            at = int(np.argmax(now != allowed))
            low, high = self.view.bounds()
            place = "before the start" if at < low else "past the end" if at >= high else "in a gap"
            return values, f"a byte {place} of the output was written"
        if any(strided_array(box._replace(dtype=raw), now).tobytes().strip(b"\0") for box in self.view.padding()):
            return values, "the padding of the output is not zero"
        return values, None
