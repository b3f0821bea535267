"""A function of single elements with the user's own gradients, on the kernels of `opgen.transform`."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from .._errors import InvalidArgument, OpgenError, Unimplemented
from .._graph import Written
from .._ops import write_expression
from .._revisions import planning_as
from ._dispatch import needs_dispatcher, operators_of, refuse_forward_mode
from ._user_functions import UserFunction, applied, name_for_graph, named, plain_number, saved


class _Call(NamedTuple):
    """`functions` has the function and then its gradients, and `numbers` the inputs that are numbers by their places.

    `part` is 0 for the function, and n for the gradient of the nth tensor. A graph holds the call by its `text`, which
    has a line for each part, or by its `name`.
    """

    source: str
    functions: Sequence[Callable | None]
    numbers: Sequence[tuple[int, Any]] = ()
    part: int = 0
    dtype: torch.dtype | None = None
    text: str = ""
    name: str = ""

    def _inputs(self, arrays: Sequence[Any]) -> list:
        inputs = [*arrays]
        for place, number in self.numbers:
            inputs.insert(place + bool(self.part), number)
        return inputs

    def _function(self) -> Callable:
        part = self.part
        for place, _ in self.numbers:
            part += part > place
        if part >= len(self.functions) or (function := self.functions[part]) is None:
            raise InvalidArgument(f"input {part - 1} requires grad, but elementwise was given no gradient for it")
        return function

    def run(self, tensors: Sequence[Any], **keywords: Any) -> list:
        transform = operators_of(self.source).transform
        result = transform(self._function(), *self._inputs(tensors), dtype=self.dtype, **keywords)
        if not isinstance(result, Tensor | np.ndarray) or getattr(result.dtype, "names", None):
            raise InvalidArgument("an elementwise function must return one number, not a tuple or a record")
        return [result]

    def _line(self, part: int, arrays: Sequence[np.ndarray]) -> str:
        """A gradient may never be needed, so its failure is only noted."""
        try:
            call = self._replace(part=part)
            function = call._function()
            with planning_as(operators_of(self.source)._revision):
                return write_expression(lambda *values: function(*call._inputs(values)), arrays)
        except OpgenError as error:
            if not part:
                raise
            return f"# {' '.join(str(error).split())}"

    def dispatch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays = [np.empty(0, str(it.dtype).removeprefix("torch.")) for it in tensors[bool(self.part) :]]
        (result,) = self._replace(part=0, dtype=None).run(arrays, device="cpu")  # Empty, so it compiles nothing.
        text, dtype = self.text, self.dtype or getattr(torch, result.dtype.name)
        if not (text or self.name):
            gradients = (self._line(place + 1, [result, *arrays]) for place in range(len(arrays)))
            text = "\n".join([self._line(0, arrays), *gradients])
        return [_transform(tensors, text, self.part, dtype, self.name, self.source)]

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], dys: Sequence[Tensor | None]) -> list:
        def gradient(part: int, x: Tensor, dy: Tensor) -> Tensor:
            if self.part:
                raise Unimplemented("an elementwise function has no second derivative")
            if x.shape == dy.shape:
                return applied(self._replace(part=part, dtype=x.dtype), [dy, *inputs])[0]
            # The gradient of a broadcast input is summed before it is rounded.
            wide = self._replace(part=part, dtype=torch.promote_types(x.dtype, torch.float32))
            return applied(wide, [dy, *inputs])[0].sum_to_size(x.shape)

        (dy,) = dys
        return [gradient(n + 1, x, dy) if wanted[n] and dy is not None else None for n, x in enumerate(inputs)]


def _refusal(message: str, *inputs: Any) -> None:
    raise InvalidArgument(message)


@functools.lru_cache(256)
def _read(text: str) -> list[Callable]:
    return [functools.partial(_refusal, it[2:]) if it[0] == "#" else Written(it) for it in text.split("\n")]


def _call_of(text: str, part: int, dtype: torch.dtype, serial: str, source: str) -> _Call:
    functions, numbers = named.get(serial) or (_read(text), ())
    return _Call(source, functions, numbers, part, dtype, text, serial)


def _allocate(inputs: Sequence[Tensor], text: str, part: int, dtype: torch.dtype, *others: Any) -> Tensor:
    refuse_forward_mode()
    shape = torch.broadcast_shapes(*(it.shape for it in inputs))
    first = inputs[0]
    return torch.empty_like(first, dtype=dtype) if first.shape == shape else first.new_empty(shape, dtype=dtype)


@torch.library.custom_op("opgen::transform", mutates_args=())
def _transform(
    inputs: Sequence[Tensor], text: str, part: int, dtype: torch.dtype, serial: str = "", source: str = ""
) -> Tensor:
    with torch.no_grad():
        return _call_of(text, part, dtype, serial, source).run(inputs, out=_allocate(inputs, text, part, dtype))[0]


def _setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.call = _call_of(*inputs[1:])


def _backward(ctx: Any, dy: Tensor) -> tuple:
    wanted, *others = ctx.needs_input_grad
    return ctx.call.gradients(ctx.saved_tensors, wanted, [dy]), *[None] * len(others)


_transform.register_fake(_allocate)
_transform.register_autograd(_backward, setup_context=_setup)


class Elementwise(UserFunction):
    """What `elementwise` returns."""

    def __init__(self, functions: tuple, source: str, module: ModuleType) -> None:
        super().__init__(source, module)
        self._functions = functions

    def __reduce__(self) -> tuple:
        return self._module._saved_elementwise, (saved(self._functions),)

    def _call(self, arguments: tuple, keywords: dict[str, Any], is_compiled: bool) -> Tensor:
        if keywords:
            raise TypeError(f"an elementwise function takes its inputs by position, not as {', '.join(keywords)}")
        tensors, numbers = [], []
        for place, value in enumerate(arguments):
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, Proxy):
                return self._module._call_elementwise(saved(self._functions), *arguments)
            elif isinstance(number := plain_number(value), int | float | np.number | np.bool_):
                numbers.append((place, number))
            else:
                raise InvalidArgument(f"input {place} must be a torch tensor or a number, not {type(value).__name__}")
        if numbers and not tensors:
            tensors.append(torch.as_tensor(numbers.pop(0)[1]))
        name = name_for_graph((self._functions, numbers)) if is_compiled and needs_dispatcher(tensors) else ""
        return applied(_Call(self._source, self._functions, numbers, name=name), tensors)[0]
