"""The one call path: plan a call, ask a source for its kernels, launch them."""

import abc
import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .._arrays import View, can_share, never_free, view_of
from .._devices import Device, Launcher, Runner, get_device
from .._errors import InvalidArgument, Unimplemented
from .._problems import Plan
from .._revisions import NEWEST, at_own_revision
from .._schedule import is_worth_the_pool
from .._tensors import Array, Foreign, OpenLibrary, Tensor, check_overlap, library_named, view_of_array, view_on
from .device_call import DeviceCall
from .foreign_call import ForeignCall
from .library_call import BoundCall, LibraryCall, launcher_for, open_library
from .steps import KernelSource, Rule, Step, make_plan

MAX_REMEMBERED_CALLS = 1024  # About 7 KB each.


def _home(inputs: Sequence[Array], outs: Sequence[Array | None], asked: str | None, default: str) -> Device:
    homes = sorted({array._device for array in (*inputs, *outs) if isinstance(array, Tensor)})
    if len(homes) > 1:
        raise InvalidArgument(f"the arrays are on different devices, {' and '.join(homes)}; move them with asarray")
    device = get_device(asked if asked is not None else homes[0] if homes else default)
    if homes and homes[0] != device.name and any(isinstance(out, Tensor) for out in outs):
        raise InvalidArgument(f"out is on {homes[0]}, but the call runs on {device.name}")
    return device


class Caller(abc.ABC):
    """Whoever an operator hands its checked arguments to."""

    # Whether `opgen.record()` hears of its calls.
    _observed = False
    _revision = NEWEST

    def _inlined(self, op: str, positional: tuple, keywords: dict[str, Any]) -> Any:  # noqa: B027
        """The result of a call that a traced function makes on its own values; for any other call, None."""

    def _missed(self, miss: Exception, op: str, positional: tuple, keywords: dict[str, Any]) -> None:  # noqa: B027
        """A chance to add to the message of a `KernelNotFound` that this call raised."""

    @abc.abstractmethod
    def call(
        self,
        rule: Rule,
        options: Hashable,
        inputs: Sequence[Array],
        outs: Sequence[Array | None],
        device: str | None,
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
        """Carry out the plan that `rule` makes, and return an array for each entry of `outs`."""


class Engine(Caller):
    """Runs operators with the kernels of one source."""

    _observed = True
    # Whether its modules are scheduled ones, whose kernels can be launched without IREE's runtime.
    is_scheduled = True

    def __init__(self, source: KernelSource, device: str = "cpu") -> None:
        self._source, self._device, self._revision = source, device, source.revision
        self._calls: dict[tuple, Callable[..., list]] = {}
        self._runners: dict[tuple, Runner] = {}
        self._process = _process

    def _forget(self) -> None:
        """Choose kernels afresh from the next call on."""
        self._calls = {}

    @at_own_revision
    def plan_for(
        self, rule: Rule, options: Any, inputs: tuple[View, ...], outs: tuple[View | None, ...], device: Device
    ) -> Plan:
        """The first of the rule's plans that the source has kernels for; failing that, the first."""
        first = plan = make_plan(rule, options, inputs, outs)
        while first.fallback is not None and not self._source.serves(plan.problems, device.targets):
            if plan.fallback is None:
                return first
            plan = make_plan(rule, plan.fallback, inputs, outs)
        return plan

    def _steps(self, plan: Plan, device: Device, launcher: Launcher | None = None) -> list[Step]:
        """Choose the kernels of a plan, and load them on the device or on another launcher for it."""
        if self._process is not _process:
            never_free((self._calls, self._runners))
            self._calls, self._runners, self._process = {}, {}, _process
        steps = [Step(problem, self._source, device.targets) for problem in plan.problems]
        launcher = launcher or device
        self._source.prefetch({(step.choice.kernel, step.choice.target) for step in steps})
        for step in steps:
            kernel, _, target = step.choice
            parallel = is_worth_the_pool(step.problem, device.threads)
            key = (kernel, target, launcher, parallel)
            if key not in self._runners:
                self._runners[key] = launcher.load(self._source.module(kernel, target), parallel)
            step.runner = self._runners[key]
        return steps

    def _library_call(self, plan: Plan, library: OpenLibrary, device: Device) -> LibraryCall:
        launcher = launcher_for(library, device)
        return LibraryCall(plan, self._steps(plan, device, launcher), library, device, launcher)

    def bind(
        self,
        rule: Rule,
        options: Hashable,
        inputs: Sequence[View | np.ndarray],
        outputs: Sequence[View | None],
        device: Any,
        scalars: Sequence[Any] = (),
    ) -> BoundCall:
        """Plan a call on torch tensors and load its kernels, before there is any data.

        An input is the view that a tensor will have, at offset 0, or a NumPy array that stays the same. An output
        is the view to allocate it with, or None for the rule's choice. `device` is a `torch.device`.
        """
        library = library_named("torch")
        home = get_device(library.device_name(device))

        def for_offsets(offsets: Sequence[int]) -> LibraryCall:
            remaining = iter(offsets)
            views = [it._replace(offset=next(remaining)) if isinstance(it, View) else view_of(it) for it in inputs]
            plan = self.plan_for(rule, options, tuple(views), tuple(outputs), home)
            if not all(map(can_share, plan.outputs)):
                raise Unimplemented("a torch tensor cannot hold records or a blocked layout")
            return self._library_call(plan, library, home)

        return BoundCall(for_offsets, inputs, home.alignment, scalars)

    def _remember(self, key: tuple, call: Callable[..., list]) -> None:
        with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # Another thread is making room.
            while len(self._calls) >= MAX_REMEMBERED_CALLS:
                del self._calls[next(iter(self._calls))]
        self._calls[key] = call

    def _remembered(self, key: tuple, make: Callable[..., Callable[..., list]], *arguments: Any) -> Callable[..., list]:
        """What `make(self, *arguments)` gave for this key, for as long as the engine's own plans are good."""
        if (call := self._calls.get(key := (key, _process))) is None:
            self._remember(key, call := make(self, *arguments))
        return call

    def _first_call(
        self, rule: Rule, options: Hashable, inputs: Sequence[Array], outs: Sequence[Array | None], device: str | None
    ) -> Callable[..., list]:
        views = tuple(None if out is None else view_of_array(out) for out in outs)
        home = _home(inputs, outs, device, self._device)
        plan = self.plan_for(rule, options, tuple(view_on(it, home) for it in inputs), views, home)
        check_overlap(inputs, outs)
        if self.is_scheduled and (library := open_library(plan, inputs, outs, home)):
            return self._library_call(plan, library, home).run
        run = DeviceCall(plan, self._steps(plan, home), home, inputs, outs).run
        return ForeignCall(run, plan.outputs, home).run if Foreign in map(type, (*inputs, *outs)) else run

    def call(
        self,
        rule: Rule,
        options: Hashable,
        inputs: Sequence[Array],
        outs: Sequence[Array | None],
        device: str | None,
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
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
        elif outs[0] is not None or (len(outs) > 1 and any(out is not None for out in outs)):
            check_overlap(inputs, outs)
        return call(inputs, outs, scalars)


# Stands for this process: what an engine loaded before a fork is of no use after it.
_process = object()


def _after_fork() -> None:
    global _process
    _process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
