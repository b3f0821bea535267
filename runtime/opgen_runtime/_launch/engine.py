"""The one call path: plan a call, ask a source for its kernels, launch them."""

import abc
import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import LARGE_BYTES, View, fresh_bytes, host_bytes, never_free, strided_array
from .._devices import Device, Memory, Runner, Target, get_device
from .._errors import InvalidArgument
from .._plan import (
    Geometry,
    Kernel,
    Plan,
    Problem,
    Spread,
    check_reach,
    fill,
    geometry_of,
    is_worth_the_pool,
    launch_for,
    scalar_encoder,
    uses_table,
)
from .._tensors import Array, Foreign, Tensor, check_distinct_elements, check_overlap, to_device, view_of_array, view_on
from .foreign_call import ForeignCall

# An operator's rules: from its options, its inputs' views and those of any given outputs, to a plan.
Rule = Callable[[Any, tuple[View, ...], tuple[View | None, ...]], Plan]

MAX_REMEMBERED_CALLS = 1024  # About 7 KB each.


class Choice(NamedTuple):
    kernel: Kernel
    spread: Spread
    target: Target


class KernelSource(abc.ABC):
    """The compiler with its cache, or a bundle."""

    @abc.abstractmethod
    def choose(self, problem: Problem, geometry: Geometry, targets: Sequence[Target]) -> Choice:
        """Pick a kernel that fits, for one of the targets, which come best first. Compiles nothing."""

    @abc.abstractmethod
    def module(self, kernel: Kernel, target: Target) -> bytes: ...


def make_plan(rule: Rule, options: Any, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    """Apply an operator's rules, drop empty problems and add those that zero the outputs' padding."""
    plan = rule(options, inputs, outs)
    for view in filter(None, outs):
        check_distinct_elements(view)
    padding = (fill(box, array, 0) for array, view in enumerate(plan.outputs, len(inputs)) for box in view.padding())
    return plan._replace(problems=(*(it for it in plan.problems if 0 not in it.shape), *padding), inputs=inputs)


class Step:
    """One problem, ready to launch."""

    def __init__(self, problem: Problem, source: KernelSource, targets: Sequence[Target]) -> None:
        geometry = geometry_of(problem)
        check_reach(problem.formula, geometry, targets[0])
        self.problem, self.choice = problem, source.choose(problem, geometry, targets)
        kernel, spread, target = self.choice
        self.launch = launch_for(problem, geometry, kernel, spread, target)
        self.workspace_bytes = self.launch.workspace_bytes + sum(it.packed_bytes for it in problem.bindings)
        self.runner: Runner
        self._encode = scalar_encoder([scalar.dtype for scalar in problem.scalars])
        self._table = uses_table(kernel, target)
        self._arrays: list[Any] = [binding.array for binding in problem.bindings]
        self._in_order = len(self._arrays) if self._arrays == list(range(len(self._arrays))) else None
        self._latest: tuple[Sequence[Any] | None, tuple[int, ...]] = None, ()
        self._plain = not self.workspace_bytes and not self._table

    def words(self, scalars: Sequence[Any]) -> tuple[int, ...]:
        values = [it.value if it.argument is None else scalars[it.argument] for it in self.problem.scalars]
        return self.launch.words + self._encode(values)

    def run(self, device: Device, memories: list[Memory], scalars: Sequence[Any]) -> None:
        latest, numbers = self._latest
        if scalars != latest:
            numbers = self.launch.counts + self.words(scalars)
            if all(scalars):  # 0.0 equals -0.0.
                self._latest = scalars, numbers
        if self._plain:
            self.runner(
                memories if self._in_order == len(memories) else map(memories.__getitem__, self._arrays), numbers
            )
            return
        bound = []
        for binding in self.problem.bindings:
            bound.append(device.allocate(binding.packed_bytes) if binding.array is None else memories[binding.array])
            for array, start, at, nbytes in binding.packed:
                device.copy(memories[array], start, bound[-1], at, nbytes)
        if self.launch.workspace_bytes:
            bound.append(device.allocate(self.launch.workspace_bytes))
        if self._table:
            bound.append(device.constant(np.array(numbers[len(self.launch.counts) :], np.int32).view(np.uint8)))
            numbers = self.launch.counts
        self.runner(bound, numbers)


def workspace_bytes(plan: Plan, steps: Sequence[Step]) -> int:
    """The memory that a call needs beside its inputs and outputs."""
    return sum(view.nbytes for view in plan.temporaries) + max((it.workspace_bytes for it in steps), default=0)


class _Call:
    """What is remembered of a call, so that the next one like it only allocates and launches."""

    def __init__(
        self, plan: Plan, steps: list[Step], device: Device, inputs: Sequence[Array], outs: Sequence[Array | None]
    ) -> None:
        self.steps, self.device = steps, device
        self.outputs = [(view, view.nbytes, view.is_row_major() and view.nbytes < LARGE_BYTES) for view in plan.outputs]
        self.temporaries = [view.nbytes for view in plan.temporaries]
        blocked = any(view.blocks for view in plan.outputs)  # NumPy has no such layout.
        self.gives_tensors = blocked or any(isinstance(array, Tensor) for array in (*inputs, *outs))
        on_host = not device.is_gpu and not self.gives_tensors
        self.run = self._run_on_host if on_host else self._run_on_device
        if on_host and len(steps) == len(self.outputs) == 1 and self.outputs[0][2] and not self.temporaries:
            self.run, self._result = self._run_small, (plan.outputs[0].shape, plan.outputs[0].dtype)
        at_home = all(type(it) is Tensor and it._device == device.name for it in inputs)
        if self.gives_tensors and at_home and all(out is None for out in outs):
            self.run = self._run_at_home

    def _run_at_home(self, inputs: Sequence[Any], outs: Sequence[Array | None], scalars: Sequence) -> list:
        """`_run_on_device` for fresh results of tensors that are there already."""
        device, results, memories = self.device, [], [array._memory for array in inputs]
        for view, nbytes, _ in self.outputs:
            memories.append(device.allocate(nbytes))
            results.append(Tensor(view, memories[-1], device.name))
        self._launch(memories, scalars)
        return results

    def _run_small(self, inputs: Sequence[Array], outs: Sequence[Array | None], scalars: Sequence) -> list:
        """`_run_on_host` for one small result of one kernel, where each Python step counts."""
        result = np.empty(*self._result) if outs[0] is None else outs[0]
        self.steps[0].run(self.device, [*inputs, result], scalars)
        return [result]

    def _run_on_host(self, inputs: Sequence[Array], outs: Sequence[Array | None], scalars: Sequence) -> list:
        results = []
        for out, (view, nbytes, plain) in zip(outs, self.outputs):
            if out is None:
                out = np.empty(view.shape, view.dtype) if plain else strided_array(view, fresh_bytes(nbytes))
            results.append(out)
        self._launch([*inputs, *results], scalars)
        return results

    def _launch(self, memories: list[Memory], scalars: Sequence) -> None:
        for nbytes in self.temporaries:
            memories.append(self.device.allocate(nbytes))
        for step in self.steps:
            step.run(self.device, memories, scalars)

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
            if out is None or (device.is_gpu and isinstance(out, np.ndarray))
            else to_device(out, device)
            for out, (view, nbytes, _) in zip(outs, self.outputs)
        ]
        memories = [
            to_device(array, device)._memory if isinstance(array, Tensor) else device.constant(host_bytes(array))
            for array in inputs
        ]
        self._launch(memories + [result._memory for result in results], scalars)
        return [self._deliver(result, out) for result, out in zip(results, outs)]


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

    def _missed(self, miss: Exception, op: str, positional: tuple, keywords: dict[str, Any]) -> None:  # noqa: B027
        """A chance to add to the message of a `KernelNotFound` that this call raised."""

    @abc.abstractmethod
    def _call(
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

    def __init__(self, source: KernelSource, device: str = "cpu") -> None:
        self._source, self._device = source, device
        self._calls: dict[tuple, _Call | ForeignCall] = {}
        self._runners: dict[tuple, Runner] = {}
        self._process = _process

    def _forget(self) -> None:
        """Choose kernels afresh from the next call on."""
        self._calls = {}

    def _steps(self, plan: Plan, device: Device) -> list[Step]:
        """Choose and load the kernels of a plan."""
        if self._process is not _process:
            never_free((self._calls, self._runners))
            self._calls, self._runners, self._process = {}, {}, _process
        steps = [Step(problem, self._source, device.targets) for problem in plan.problems]
        for step in steps:
            kernel, _, target = step.choice
            parallel = is_worth_the_pool(step.problem, device.threads)
            key = (kernel, target, device, parallel)
            if key not in self._runners:
                self._runners[key] = device.load(self._source.module(kernel, target), parallel)
            step.runner = self._runners[key]
        return steps

    def _call(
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
            if isinstance(array, np.ndarray):
                facts += (array.shape, array.dtype, array.strides)
            elif array is None:
                facts.append(None)
            else:
                facts += (array._view, array._device, type(array))
        key = tuple(facts)
        call = self._calls.get(key)
        if call is None:
            views = tuple(None if out is None else view_of_array(out) for out in outs)
            home = _home(inputs, outs, device, self._device)
            plan = make_plan(rule, options, tuple(view_on(it, home) for it in inputs), views)
            check_overlap(inputs, outs)
            call = _Call(plan, self._steps(plan, home), home, inputs, outs)
            if Foreign in map(type, (*inputs, *outs)):
                call = ForeignCall(call.run, plan.outputs, home)
            with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # Another thread is making room.
                while len(self._calls) >= MAX_REMEMBERED_CALLS:
                    del self._calls[next(iter(self._calls))]
            self._calls[key] = call
        elif outs[0] is not None or (len(outs) > 1 and any(out is not None for out in outs)):
            check_overlap(inputs, outs)
        return call.run(inputs, outs, scalars)


# Stands for this process: what an engine loaded before a fork is of no use after it.
_process = object()


def _after_fork() -> None:
    global _process
    _process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
