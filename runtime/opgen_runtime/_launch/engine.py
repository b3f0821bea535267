"""Calls that are planned when they are first made, with kernels from a source."""

import abc
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from .._arrays import View, can_share, view_of
from .._devices import Device, Launcher, Run, get_device
from .._errors import Unimplemented
from .._problems import Plan
from .._program import BoundCall, Commands, LibraryCall, Player, fixed_commands, launcher_for, unrolled_call
from .._revisions import NEWEST, at_own_revision
from .._tensors import Array, library_named
from .steps import KernelSource, Rule, Scheduled, make_plan
from .variants import variant_of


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


class Engine(Player, Caller):
    """Runs operators with the kernels of one source."""

    _observed = True

    def __init__(self, source: KernelSource, device: str = "cpu") -> None:
        super().__init__(device)
        self._source, self._revision = source, source.revision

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
            plan = make_plan(*plan.fallback, inputs, outs)
        return plan

    def commands(self, plan: Plan, device: Device) -> Commands:
        """Choose the kernels of a plan, which becomes a program with nothing left open."""
        variant = variant_of(plan, lambda it: (Scheduled(it, self._source, device.targets).alternative(),))
        return fixed_commands(variant, len(plan.inputs), device)

    def ready(self, planned: Plan, device: Device, launcher: Launcher) -> Run:
        return self._play(self.commands(planned, device), device, launcher)

    def _modules(self, keys: Collection[Any]) -> dict[Hashable, bytes]:
        self._source.prefetch(keys)
        return {key: self._source.module(*key) for key in keys}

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
        launcher, aligned = launcher_for(library, home), list[Commands]()

        def unrolled(general: Callable[..., list], updates: Sequence[tuple[int, int]] = ()) -> Callable[..., list]:
            modules = self._load(aligned[0].wanted, launcher)
            return unrolled_call(aligned[0], modules, launcher, library, home, scalars, general, updates)

        def for_offsets(offsets: Sequence[int]) -> LibraryCall:
            remaining = iter(offsets)
            views = [it._replace(offset=next(remaining)) if isinstance(it, View) else view_of(it) for it in inputs]
            plan = self.plan_for(rule, options, tuple(views), tuple(outputs), home)
            if not all(map(can_share, plan.outputs)):
                raise Unimplemented("a torch tensor cannot hold records or a blocked layout")
            commands = self.commands(plan, home)
            if not any(offsets):
                aligned.append(commands)
            return LibraryCall(plan.outputs, self._play(commands, home, launcher), library, home, launcher)

        return BoundCall(for_offsets, inputs, home.alignment, scalars, unrolled)
