"""The one call path: find what was prepared for arrays like these, or prepare it, and play it."""

import abc
import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from .._arrays import View, never_free
from .._devices import Device, Launcher, Memory, Run, get_device
from .._errors import InvalidArgument
from .._tensors import Array, Foreign, OpenLibrary, Tensor, check_overlap, view_of_array, view_on
from .commands import Commands, Wanted
from .device_call import DeviceCall
from .foreign_call import ForeignCall
from .library_call import LibraryCall, launcher_for, open_library

MAX_REMEMBERED_CALLS = 1024  # About 7 KB each, for a call of one step.


class Planned(Protocol):
    @property
    def outputs(self) -> tuple[View, ...]: ...


def _home(inputs: Sequence[Array], outs: Sequence[Array | None], asked: str | None, default: str) -> Device:
    homes = sorted({array._device for array in (*inputs, *outs) if isinstance(array, Tensor)})
    if len(homes) > 1:
        raise InvalidArgument(f"the arrays are on different devices, {' and '.join(homes)}; move them with asarray")
    device = get_device(asked if asked is not None else homes[0] if homes else default)
    if homes and homes[0] != device.name and any(isinstance(out, Tensor) for out in outs):
        raise InvalidArgument(f"out is on {homes[0]}, but the call runs on {device.name}")
    return device


class Player(abc.ABC):
    """`device` is where calls on NumPy's arrays run."""

    # Whether its modules are scheduled ones, whose kernels can be launched without IREE's runtime.
    is_scheduled = True

    def __init__(self, device: str) -> None:
        self._device, self._process = device, _process
        self._calls: dict[tuple, Callable[..., list]] = {}
        self._loaded: dict[Launcher, dict[Wanted, Any]] = {}

    @abc.abstractmethod
    def plan_for(
        self, rule: Any, options: Any, inputs: tuple[View, ...], outs: tuple[View | None, ...], device: Device
    ) -> Planned:
        """Check a call, and decide how it is carried out."""

    @abc.abstractmethod
    def ready(self, planned: Any, device: Device, launcher: Launcher) -> Run:
        """Load what the call needs on the device, or on another launcher for it."""

    @abc.abstractmethod
    def _modules(self, keys: Collection[Hashable]) -> dict[Hashable, bytes]: ...

    def _weight(self, name: str, device: Device, launcher: Launcher) -> Memory:
        raise NotImplementedError

    def _load(self, wanted: set[Wanted], launcher: Launcher) -> dict[Wanted, Any]:
        if self._process is not _process:
            never_free((self._calls, self._loaded))
            self._calls, self._loaded, self._process = {}, {}, _process
        loaded = self._loaded.setdefault(launcher, {})
        if missing := [it for it in wanted if it not in loaded]:
            modules = self._modules({key for key, _ in missing})
            loaded.update(zip(missing, launcher.load_all([(modules[key], parallel) for key, parallel in missing])))
        return loaded

    def _play(self, commands: Commands, device: Device, launcher: Launcher) -> Run:
        modules = self._load(commands.wanted, launcher)
        return commands.on(launcher, modules, lambda name: self._weight(name, device, launcher))

    def library_call(self, planned: Planned, library: OpenLibrary, device: Device) -> LibraryCall:
        launcher = launcher_for(library, device)
        return LibraryCall(planned.outputs, self.ready(planned, device, launcher), library, device, launcher)

    def _remember(self, key: tuple, call: Callable[..., list]) -> None:
        with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # Another thread is making room.
            while len(self._calls) >= MAX_REMEMBERED_CALLS:
                del self._calls[next(iter(self._calls))]
        self._calls[key] = call

    def _remembered(self, key: tuple, make: Callable[..., Callable[..., list]], *arguments: Any) -> Callable[..., list]:
        """What `make(self, *arguments)` gave for this key, for as long as the player's own calls are good."""
        if (call := self._calls.get(key := (key, _process))) is None:
            self._remember(key, call := make(self, *arguments))
        return call

    def _first_call(
        self, rule: Any, options: Hashable, inputs: Sequence[Array], outs: Sequence[Array | None], device: str | None
    ) -> Callable[..., list]:
        views = tuple(None if out is None else view_of_array(out) for out in outs)
        home = _home(inputs, outs, device, self._device)
        planned = self.plan_for(rule, options, tuple(view_on(it, home) for it in inputs), views, home)
        check_overlap(inputs, outs)
        if self.is_scheduled and (library := open_library(planned.outputs, inputs, outs, home)):
            return self.library_call(planned, library, home).run
        updates = getattr(planned, "scatters", False)
        run = DeviceCall(planned.outputs, self.ready(planned, home, home), home, inputs, outs, updates).run
        return ForeignCall(run, planned.outputs, home).run if Foreign in map(type, (*inputs, *outs)) else run

    def call(
        self,
        rule: Any,
        options: Hashable,
        inputs: Sequence[Array],
        outs: Sequence[Array | None],
        device: str | None,
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
        """Gives an array for each entry of `outs`."""
        facts: list[Any] = [rule, options, device, _process]
        for array in (*inputs, *outs):
            if array is None:
                facts.append(None)
            elif type(array) is Foreign:
                facts.append(array._placement)
            elif isinstance(array, np.ndarray):
                facts += (array.shape, array.dtype, array.strides)
            else:
                facts += (array._view, array._device)
        key = tuple(facts)
        call = self._calls.get(key)
        if call is None:
            call = self._first_call(rule, options, inputs, outs, device)
            self._remember(key, call)
        elif outs and (outs[0] is not None or (len(outs) > 1 and any(out is not None for out in outs))):
            check_overlap(inputs, outs)
        return call(inputs, outs, scalars)


# Stands for this process: what a player loaded before a fork is of no use after it.
_process = object()


def _after_fork() -> None:
    global _process
    _process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
