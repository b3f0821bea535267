"""Calls that run through a device's own queue: on NumPy's arrays and on tensors."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from .._arrays import LARGE_BYTES, View, fresh_bytes, host_bytes, strided_array
from .._devices import Device, Run
from .._tensors import Array, Tensor, to_device


class DeviceCall:
    """What is remembered of a call, so that the next one like it only allocates and launches.

    One that `updates` its outputs needs their contents on the device.
    """

    def __init__(
        self,
        outputs: Sequence[View],
        launch: Run,
        device: Device,
        inputs: Sequence[Array],
        outs: Sequence[Array | None],
        updates: bool = False,
    ) -> None:
        self._launch, self.device, self._updates = launch, device, updates
        self.outputs = [(view, view.nbytes, view.is_row_major() and view.nbytes < LARGE_BYTES) for view in outputs]
        blocked = any(view.blocks for view in outputs)  # NumPy has no such layout.
        self.gives_tensors = blocked or any(isinstance(array, Tensor) for array in (*inputs, *outs))
        on_host = not device.is_gpu and not self.gives_tensors
        # Not bound yet: a cycle would keep a forgotten call until the next full collection.
        self._run: Callable[..., list] = DeviceCall._run_on_host if on_host else DeviceCall._run_on_device
        if on_host and len(outputs) == 1 and self.outputs[0][2]:
            self._run, self._result = DeviceCall._run_small, (outputs[0].shape, outputs[0].dtype)
        at_home = all(isinstance(it, Tensor) and it._device == device.name for it in inputs)
        if self.gives_tensors and at_home and all(out is None for out in outs):
            self._run = DeviceCall._run_at_home

    @property
    def run(self) -> Callable[..., list]:
        return MethodType(self._run, self)

    def _run_at_home(self, inputs: Sequence[Any], outs: Sequence[Array | None], scalars: Sequence) -> list:
        """`_run_on_device` for fresh results of tensors that are there already."""
        device, results, memories = self.device, [], [array._memory for array in inputs]
        for view, nbytes, _ in self.outputs:
            memories.append(device.allocate(nbytes))
            results.append(Tensor(view, memories[-1], device.name))
        self._launch(memories, scalars)
        return results

    def _run_small(self, inputs: Sequence[Array], outs: Sequence[Array | None], scalars: Sequence) -> list:
        """`_run_on_host` for one small result, where each Python step counts."""
        result = np.empty(*self._result) if outs[0] is None else outs[0]
        self._launch([*inputs, result], scalars)
        return [result]

    def _run_on_host(self, inputs: Sequence[Array], outs: Sequence[Array | None], scalars: Sequence) -> list:
        results = []
        for out, (view, nbytes, plain) in zip(outs, self.outputs):
            if out is None:
                out = np.empty(view.shape, view.dtype) if plain else strided_array(view, fresh_bytes(nbytes))
            results.append(out)
        self._launch([*inputs, *results], scalars)
        return results

    def _deliver(self, result: Tensor, out: Array | None) -> Array:
        if out is None:
            return result if self.gives_tensors else result.numpy()
        if isinstance(out, np.ndarray) and self.device.is_gpu:
            if (out.flags.c_contiguous or out.flags.f_contiguous) and not out.dtype.names:
                self.device.download(result._memory, 0, host_bytes(out))
            else:
                values = result.numpy()
                for part in out.dtype.names or [...]:  # Assigning whole records would write their gaps.
                    out[part] = values[part]
        return out

    def _run_on_device(self, inputs: Sequence[Array], outs: Sequence[Array | None], scalars: Sequence) -> list:
        device = self.device
        results = [
            Tensor(view, device.allocate(nbytes), device.name)
            if out is None or (device.is_gpu and isinstance(out, np.ndarray) and not self._updates)
            else to_device(out, device)
            for out, (view, nbytes, _) in zip(outs, self.outputs)
        ]
        memories = [
            to_device(array, device)._memory if isinstance(array, Tensor) else device.constant(array)
            for array in inputs
        ]
        self._launch(memories + [result._memory for result in results], scalars)
        return [self._deliver(result, out) for result, out in zip(results, outs)]
