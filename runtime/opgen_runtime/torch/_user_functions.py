"""What `fuse` and `elementwise` share: how a user's function reaches autograd, `torch.compile` and a pickle.

A graph cannot hold a function. An exported one holds the text of its trace, which means the same in any process. One
that `torch.compile` made holds a name for the function itself, and so sees new values of what that captures.
"""

import abc
import base64
import functools
import itertools
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._tensors import NotShareable
from ._batches import by_rows, is_batched
from ._dispatch import needs_dispatcher

named: dict[str, Any] = {}
_instances: weakref.WeakValueDictionary[str, "UserFunction"] = weakref.WeakValueDictionary()
_serials = map(str, itertools.count())  # As text, which torch.compile never makes symbolic.


def name_for_graph(value: Any) -> str:
    named[name := f"#{next(_serials)}"] = value
    return name


def plain_number(value: Any) -> Any:
    """A function gets no symbolic number, so torch compiles anew for each value."""
    return guard_scalar(value) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


class TensorCall(Protocol):
    """A function, or one of its derivatives, with all of its arguments but the tensors."""

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Straight on the kernels."""

    def dispatch(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """As a custom op."""

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], dys: Sequence[Tensor | None]) -> list:
        """One for each input, or None."""


class _Recorded(torch.autograd.Function):
    """The call for autograd alone, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, call: TensorCall, *tensors: Tensor) -> tuple:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(call.run(tensors))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple:
        return None, *ctx.call.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], dys)


def applied(call: TensorCall, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """By the shortest way that these tensors allow."""
    if any(map(is_batched, tensors)):
        return by_rows(functools.partial(applied, call), tensors)
    if not needs_dispatcher(tensors):
        try:
            if torch.is_grad_enabled() and any(it.requires_grad for it in tensors):
                return _Recorded.apply(call, *tensors)
            return call.run(tensors)
        except NotShareable:  # Such as a tensor on the meta device.
            pass
    return call.dispatch(tensors)


@torch.compiler.disable
def _hidden_call(function: "UserFunction", arguments: tuple, keywords: dict[str, Any], is_compiled: bool) -> Any:
    """Where Dynamo gives up a frame, it still compiles those that it calls. It must not meet opgen's tracer."""
    return function._call(arguments, keywords, is_compiled)


@torch.compiler.allow_in_graph
def in_graph(serial: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Dynamo records this call without looking inside. AOTAutograd then finds the custom op in it."""
    return _hidden_call(_instances[serial], arguments, keywords, not torch.compiler.is_exporting())


def saved(functions: tuple) -> str:
    """By value, lambdas too."""
    import cloudpickle

    return base64.b64encode(cloudpickle.dumps(functions)).decode()


@functools.lru_cache(256)
def restored(text: str) -> tuple:
    return pickle.loads(base64.b64decode(text))


class UserFunction(abc.ABC):
    """`module` is the `opgen.torch`, or the bundle's `torch`, that made it."""

    def __init__(self, source: str, module: Any) -> None:
        self._source, self._module, self._serial = source, module, next(_serials)
        _instances[self._serial] = self

    def __deepcopy__(self, memo: dict) -> "UserFunction":
        return self

    @abc.abstractmethod
    def _call(self, arguments: tuple, keywords: dict[str, Any], is_compiled: bool) -> Any: ...

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return in_graph(self._serial, *arguments, **keywords)
        if get_eval_frame_callback() is None:  # Dynamo is not watching, and hiding from it takes microseconds.
            return self._call(arguments, keywords, False)
        return _hidden_call(self, arguments, keywords, False)
