"""A user's function, as `opgen.transform` runs it, for autograd and `torch.compile`.

A graph cannot hold a function, so it holds the text of its trace, which means the same in any process.
"""

import base64
import functools
import itertools
import pickle
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._errors import InvalidArgument, OpgenError, Unimplemented
from .._graph import Written
from .._ops import Operators, write_expression
from .._revisions import planning_as
from .._tensors import NotShareable
from ._dispatch import needs_dispatcher, operators_of, refuse_forward_mode


class _Call(NamedTuple):
    """A function and then its gradients, and the inputs that are numbers by their places."""

    functions: Sequence[Callable | None]
    numbers: Sequence[tuple[int, Any]] = ()

    def inputs(self, part: int, arrays: Sequence[Any]) -> list:
        """All the inputs of the function (part 0), or of the gradient for the tensor `part`, counted from 1."""
        inputs = [*arrays]
        for place, number in self.numbers:
            inputs.insert(place + bool(part), number)
        return inputs

    def function(self, part: int) -> Callable:
        for place, _ in self.numbers:
            part += part > place
        if part >= len(self.functions) or (function := self.functions[part]) is None:
            raise InvalidArgument(f"input {part - 1} requires grad, but elementwise was given no gradient for it")
        return function

    def run(self, operators: Operators, part: int, arrays: Sequence[Any], **keywords: Any) -> Any:
        result = operators.transform(self.function(part), *self.inputs(part, arrays), **keywords)
        if not isinstance(result, Tensor | np.ndarray) or getattr(result.dtype, "names", None):
            raise InvalidArgument("an elementwise function must return one number, not a tuple or a record")
        return result

    def line(self, part: int, arrays: Sequence[np.ndarray]) -> str:
        """The text of a part. A gradient may never be needed, so its failure is only noted."""
        try:
            function = self.function(part)
            return write_expression(lambda *values: function(*self.inputs(part, values)), arrays)
        except OpgenError as error:
            if not part:
                raise
            return f"# {' '.join(str(error).split())}"


_instances: weakref.WeakValueDictionary[str, "Elementwise"] = weakref.WeakValueDictionary()
_serials = map(str, itertools.count())  # As text, which torch.compile never makes symbolic.
# What this process compiled goes on running the function itself, and so sees new values of what that captures.
_compiled: dict[tuple[str, str], _Call] = {}


def _refusal(message: str, *inputs: Any) -> None:
    raise InvalidArgument(message)


@functools.lru_cache(256)
def _read(text: str) -> _Call:
    return _Call([functools.partial(_refusal, it[2:]) if it[0] == "#" else Written(it) for it in text.split("\n")])


@torch.compiler.assume_constant_result
def _described(serial: str, by_dynamo: bool, *kinds: Any) -> tuple[str, torch.dtype, str]:
    """The text, the result's type and the serial for a graph. A kind is a tensor's type, or a number."""
    instance, numbers = _instances[serial], [it for it in enumerate(kinds) if not isinstance(it[1], torch.dtype)]
    call = _Call(instance._functions, numbers)
    arrays = [np.empty(0, str(it).removeprefix("torch.")) for it in kinds if isinstance(it, torch.dtype)]
    result = call.run(operators_of(instance._source), 0, arrays, device="cpu")  # Empty, so it compiles nothing.
    with planning_as(operators_of(instance._source)._revision):
        gradients = [call.line(part + 1, [result, *arrays]) for part in range(len(arrays))]
        text = "\n".join([call.line(0, arrays), *gradients])
    if by_dynamo and not torch.compiler.is_exporting():
        _compiled[serial, text] = call
    else:
        serial = ""
    return text, getattr(torch, result.dtype.name), serial


def _allocate(inputs: Sequence[Tensor], text: str, part: int, dtype: torch.dtype, *others: Any) -> Tensor:
    shape = torch.broadcast_shapes(*(it.shape for it in inputs))
    first = inputs[0]
    return torch.empty_like(first, dtype=dtype) if first.shape == shape else first.new_empty(shape, dtype=dtype)


@torch.library.custom_op("opgen::transform", mutates_args=())
def _transform(
    inputs: Sequence[Tensor], text: str, part: int, dtype: torch.dtype, serial: str = "", source: str = ""
) -> Tensor:
    refuse_forward_mode()
    call = _compiled.get((serial, text)) or _read(text)
    with torch.no_grad():
        return call.run(operators_of(source), part, inputs, out=_allocate(inputs, text, part, dtype))


def _gradients(ctx: Any, needed: Sequence[bool], dy: Tensor, run: Callable[[list, int, Any], Tensor]) -> list:
    def gradient(part: int, x: Tensor) -> Tensor:
        if ctx.part:
            raise Unimplemented("an elementwise function has no second derivative")
        # The gradient of a broadcast input is summed before it is rounded.
        if x.shape == dy.shape:
            return run([dy, *inputs], part, x.dtype)
        return run([dy, *inputs], part, torch.promote_types(x.dtype, torch.float32)).sum_to_size(x.shape)

    inputs = ctx.saved_tensors
    return [gradient(place + 1, x) if needed[place] else None for place, x in enumerate(inputs)]


def _setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    tensors, ctx.text, ctx.part, _, *ctx.others = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, dy: Tensor) -> tuple:
    def run(tensors: list, part: int, dtype: torch.dtype) -> Tensor:
        return _transform(tensors, ctx.text, part, dtype, *ctx.others)

    return _gradients(ctx, ctx.needs_input_grad[0], dy, run), *[None] * (len(ctx.needs_input_grad) - 1)


_transform.register_fake(_allocate)
_transform.register_autograd(_backward, setup_context=_setup)


class _Recorded(torch.autograd.Function):
    """The call for autograd alone, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, owner: "Elementwise", call: _Call, part: int, dtype: Any, *tensors: Tensor) -> Tensor:
        ctx.owner, ctx.call, ctx.part = owner, call, part
        ctx.save_for_backward(*tensors)
        return call.run(operators_of(owner._source), part, tensors, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        run = functools.partial(ctx.owner._run, ctx.call)
        return None, None, None, None, *_gradients(ctx, ctx.needs_input_grad[4:], dy, run)


def saved(functions: tuple) -> str:
    import cloudpickle

    return base64.b64encode(cloudpickle.dumps(functions)).decode()


@functools.lru_cache(256)
def restored(text: str) -> tuple:
    return pickle.loads(base64.b64decode(text))


class Elementwise:
    """What `elementwise` returns. A pickle holds its functions by value, lambdas too."""

    def __init__(self, functions: tuple, source: str, module: ModuleType) -> None:
        self._functions, self._source, self._module, self._serial = functions, source, module, next(_serials)
        _instances[self._serial] = self

    def __reduce__(self) -> tuple:
        return self._module._saved_elementwise, (saved(self._functions),)

    def __deepcopy__(self, memo: dict) -> "Elementwise":
        return self

    def _run(self, call: _Call, tensors: Sequence[Tensor], part: int = 0, dtype: Any = None) -> Tensor:
        if not needs_dispatcher(tensors):
            try:
                if torch.is_grad_enabled() and any(it.requires_grad for it in tensors):
                    return _Recorded.apply(self, call, part, dtype, *tensors)
                return call.run(operators_of(self._source), part, tensors, dtype=dtype)
            except NotShareable:  # Such as a tensor on the meta device.
                pass
        kinds = call.inputs(0, [it.dtype for it in tensors[bool(part) :]])
        text, result_type, serial = _described(self._serial, torch.compiler.is_dynamo_compiling(), *kinds)
        return _transform(tensors, text, part, result_type if dtype is None else dtype, serial, self._source)

    def __call__(self, *inputs: Any) -> Tensor:
        tensors, numbers = [], []
        for place, value in enumerate(inputs):
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, Proxy):
                return self._module._call_elementwise(saved(self._functions), *inputs)
            elif isinstance(value, int | float | torch.SymInt | torch.SymFloat):
                numbers.append((place, guard_scalar(value)))  # A graph holds it as text, so it cannot be symbolic.
            elif isinstance(value, np.number | np.bool_):
                numbers.append((place, value))
            else:
                raise InvalidArgument(f"input {place} must be a torch tensor or a number, not {type(value).__name__}")
        if numbers and not tensors:
            tensors.append(torch.as_tensor(numbers.pop(0)[1]))
        return self._run(_Call(self._functions, numbers), tensors)
