"""Running a plain form on the arrays of a call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgen_runtime._arrays import DTYPES
from opgen_runtime._devices import Device, Memory, Run, Runner
from opgen_runtime._problems import Plan

from .._codegen import Port


def _buffer(port: Port, device: Device, memories: list[Memory], scalars: Sequence[Any]) -> Memory:
    if port.role == "scalar":
        return device.constant(np.array([DTYPES[port.dtype].type(scalars[port.source])]).view(np.uint8))
    if port.role == "output" and port.view is not None:
        return memories[port.source]
    buffer = device.allocate(port.nbytes)
    if port.role == "input":
        device.copy(memories[port.source], port.start, buffer, 0, port.nbytes)
    return buffer


class PlainStep:
    """IREE takes tensors to be aligned and distinct, so their bytes go through buffers of their own."""

    def __init__(self, ports: Sequence[Port], runner: Runner) -> None:
        self._ports, self._runner = ports, runner
        self._starts = [port.start for port in ports if port.role == "output" and port.view is not None]

    def run(self, device: Device, memories: list[Memory], scalars: Sequence[Any]) -> None:
        buffers = [_buffer(port, device, memories, scalars) for port in self._ports]
        self._runner(buffers, self._starts)
        for port, buffer in zip(self._ports, buffers):
            if not port.is_argument:
                device.copy(buffer, 0, memories[port.source], port.start, port.nbytes)


def in_turn(plan: Plan, steps: Sequence[PlainStep], device: Device) -> Run:
    """A function that runs the steps on the memories of the plan's inputs and outputs."""
    first = len(plan.inputs) + len(plan.outputs)

    def run(memories: list[Memory], scalars: Sequence[Any]) -> None:
        memories[first:first] = [device.allocate(it.nbytes) for it in plan.temporaries]  # A status stays last.
        for step in steps:
            step.run(device, memories, scalars)

    return device.watching(run, len(plan.inputs), len(plan.outputs), plan.checks)
