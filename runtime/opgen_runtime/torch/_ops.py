"""The custom ops. Each is written as the function that allocates its outputs.

That function is the op's shape function and also supplies `out=` to the real call, so the two agree on strides.
Its last argument names the source of its kernels.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._devices import get_device
from .._errors import CompileError, DeviceError, OpgenError
from .._launch import Caller
from .._ops import OPERATORS, Operators, Planner, check_axis, observers
from .._tensors import NotShareable, library_named
from ._dispatch import needs_dispatcher, operators_of, refuse_forward_mode

_library = library_named("torch")


class Op:
    """A custom op, and a shorter way to its kernels for calls that do not need the dispatcher."""

    def __init__(self, allocate: Callable[..., Any]) -> None:
        self._allocate, self._name = allocate, allocate.__name__
        parameters = inspect.signature(allocate).parameters.values()
        self._tensors = sum(it.annotation in (Tensor, Tensor | None) for it in parameters)
        self._defaults = tuple(it.default for it in parameters)
        self.arity = len(parameters)
        self._names = [it.name for it in parameters][:-1]
        self._recorded: Any = None
        self._casts = False
        schema = torch.library.infer_schema(allocate, mutates_args=())
        self._custom = torch.library.custom_op(f"opgen::{self._name}", self._dispatched, mutates_args=(), schema=schema)
        self._custom.register_fake(self._fake)

    def _fake(self, *arguments: Any) -> Any:
        refuse_forward_mode()
        return self._allocate(*arguments)

    def register_autocast(self, device: str) -> None:
        self._custom.register_autocast(device, torch.float32)
        self._casts = True

    def register_autograd(self, backward: Callable[..., tuple], setup: Callable[[Any, tuple, Any], None]) -> None:
        def forward(ctx: Any, *arguments: Any) -> Any:
            setup(ctx, arguments, output := self._run(arguments))
            return output

        self._custom.register_autograd(backward, setup_context=setup)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._recorded = type(f"opgen_{self._name}", (torch.autograd.Function,), methods)

    def _dispatched(self, *arguments: Any) -> Any:
        refuse_forward_mode()
        arguments += self._defaults[len(arguments) :]
        with torch.no_grad():
            return self._run(arguments)

    def _given(self, arguments: tuple) -> tuple[Tensor, ...]:
        """The last tensor may be optional."""
        return arguments[: self._tensors - (arguments[self._tensors - 1] is None)]

    def _checked(self, caller: Caller, arguments: tuple) -> Any:
        """The operator's own call, with the outputs that the op declares."""
        operator, out = OPERATORS[self._name], self._allocate(*arguments)
        operator(caller, **dict(zip(self._names, arguments)), out=out)
        return out

    def _bound(self, operators: Operators, arguments: tuple) -> Callable[..., list]:
        self._checked(planner := Planner(), arguments)
        (device,) = {get_device(_library.device_name(it.device)) for it in self._given(arguments)}
        plan = planner.plan
        if plan.fallback is not None:  # A bundle may have the kernels of another plan.
            plan = operators.plan_for(planner.rule, planner.options, plan.inputs, plan.outputs, device)
        call = operators.library_call(plan, _library, device)
        return lambda addresses: call.on_memories(addresses, planner.scalars)

    def _run(self, arguments: tuple) -> Any:
        """The key is the op and its arguments, with a placement for each tensor."""
        operators, key, owners = operators_of(arguments[-1]), [self, *arguments], []
        addresses: list[int] = []
        try:
            for tensor in self._given(arguments):
                key[len(addresses) + 1], address, owner = _library.locate("", tensor)
                addresses.append(address)
                owners.append(owner)
            call = None if observers else operators._remembered(tuple(key), self._bound, arguments)
        except (CompileError, DeviceError):
            raise
        except (OpgenError, BufferError, RuntimeError, TypeError, ValueError):
            call = None  # The checked call says what is wrong.
        if call is None:
            return self._checked(operators, arguments)
        results = call(addresses)
        return tuple(results) if len(results) > 1 else results[0]

    def __call__(self, *arguments: Any) -> Any:
        """Takes every argument, by position."""
        tensors = self._given(arguments)
        if needs_dispatcher(tensors) or (self._casts and torch._C._is_any_autocast_enabled()):
            return self._custom(*arguments)
        try:
            for tensor in tensors:
                if tensor.requires_grad and torch.is_grad_enabled():
                    if self._recorded:
                        return self._recorded.apply(*arguments)
                    with torch.no_grad():
                        return self._run(arguments)
            return self._run(arguments)
        except NotShareable:  # Such as a tensor on the meta device.
            return self._custom(*arguments)


@Op
def softmax(x: Tensor, axis: int = -1, source: str = "") -> Tensor:
    return torch.empty_like(x)


@Op
def log_softmax(x: Tensor, axis: int = -1, source: str = "") -> Tensor:
    return torch.empty_like(x)


@Op
def softmax_backward(y: Tensor, dy: Tensor, axis: int = -1, source: str = "") -> Tensor:
    return torch.empty_like(y)


@Op
def log_softmax_backward(y: Tensor, dy: Tensor, axis: int = -1, source: str = "") -> Tensor:
    return torch.empty_like(y)


@Op
def prelu(x: Tensor, weights: Tensor, source: str = "") -> Tensor:
    return torch.empty_like(x)


@Op
def prelu_backward(x: Tensor, weights: Tensor, dy: Tensor, source: str = "") -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(weights)


@Op
def soft_margin_loss(x: Tensor, target: Tensor, reduction: str = "mean", source: str = "") -> Tensor:
    return torch.empty_like(x) if reduction == "none" else x.new_empty(())


@Op
def soft_margin_loss_backward(
    x: Tensor, target: Tensor, dy: Tensor, reduction: str = "mean", source: str = ""
) -> Tensor:
    return torch.empty_like(x)


def _one_per_row(x: Tensor, axis: int, keepdims: bool, dtype: torch.dtype) -> Tensor:
    axis = check_axis(axis, x.shape)
    return x.new_empty((*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :]), dtype=dtype)


@Op
def max(x: Tensor, axis: int = -1, keepdims: bool = False, source: str = "") -> tuple[Tensor, Tensor]:
    return _one_per_row(x, axis, keepdims, x.dtype), _one_per_row(x, axis, keepdims, torch.int64)


@Op
def min(x: Tensor, axis: int = -1, keepdims: bool = False, source: str = "") -> tuple[Tensor, Tensor]:
    return _one_per_row(x, axis, keepdims, x.dtype), _one_per_row(x, axis, keepdims, torch.int64)


@Op
def argmax(x: Tensor, axis: int = -1, keepdims: bool = False, source: str = "") -> Tensor:
    return _one_per_row(x, axis, keepdims, torch.int64)


@Op
def argmin(x: Tensor, axis: int = -1, keepdims: bool = False, source: str = "") -> Tensor:
    return _one_per_row(x, axis, keepdims, torch.int64)


# Where autocast runs torch's own versions in f32.
for _op, _device in ((softmax, "cuda"), (log_softmax, "cuda"), (soft_margin_loss, "cuda"), (soft_margin_loss, "cpu")):
    _op.register_autocast(_device)
