"""A fused function for autograd, `torch.compile` and export. Every derivative is a Graph made from the one before.

An exported graph holds the text of the trace, for the shapes of that moment. A graph that `torch.compile` made names
the function itself, which therefore serves other extents, and sees new values of what it captures.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._arrays import dense, parse_dtype
from .._errors import InvalidArgument
from .._graph import Graph, Written, gradient_graph, is_traced, running, write
from .._ops import Fused, run_graph, split_arguments, stand_in
from .._revisions import planning_as
from .._tensors import NotShareable, as_array, as_output
from ._dispatch import needs_dispatcher, operators_of, refuse_forward_mode
from ._elementwise import saved
from ._extents import result_extents

Tracing = Callable[[Sequence[Any]], Graph]

# For each call that was compiled: its function, with the arguments that are no tensors.
_compiled: dict[str, Tracing] = {}
_instances: weakref.WeakValueDictionary[str, "FusedFunction"] = weakref.WeakValueDictionary()
_made_while_compiling: dict[tuple[Callable, str], "FusedFunction"] = {}
_serials = map(str, itertools.count())  # As text, which torch.compile never makes symbolic.
_TENSOR = object()


@functools.lru_cache(1024)
def _stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    return stand_in(dense(shape, parse_dtype(dtype)))


def _stand_ins(tensors: Sequence[Tensor]) -> list[Any]:
    """Reading a symbolic extent as a number makes torch compile anew for any other."""
    return [_stand_in(tuple(map(int, it.shape)), it.dtype) for it in tensors]


def _traced(fused: Fused, structure: Any, leaves: Sequence[Any], arrays: Sequence[Any]) -> Graph:
    remaining = iter(arrays)
    graph = fused._traced(structure, [next(remaining) if it is _TENSOR else it for it in leaves])[0]
    for result in graph.results:
        if result.dtype.names:
            raise InvalidArgument("a torch tensor cannot hold records; return their fields as a tuple")
    return graph


@functools.lru_cache(256)
def _read(text: str, source: str) -> Tracing:
    fused = Fused(operators_of(source), Written(text))
    return lambda arrays: fused._traced(len(arrays), arrays)[0]


def _run(source: str, graph: Graph, tensors: Sequence[Tensor], outs: Sequence[Any] = ()) -> list[Tensor]:
    arrays = [as_array("an argument", it) for it in (*tensors, *graph.captured)]
    given = [as_output(it) for it in outs] or [None] * len(graph.results)
    return run_graph(operators_of(source), graph, arrays, given, None)  # type: ignore[return-value]


def _mask(flags: Sequence[bool]) -> str:
    return "".join("01"[it] for it in flags)


def _derived(source: str, graph: Graph, wanted: str, seeded: str, tensors: Sequence[Any], order: int) -> Graph:
    """`tensors` are the cotangents and then the inputs of `graph`. The masks say which inputs and results take part."""
    dys, inputs = tensors[: seeded.count("1")], tensors[seeded.count("1") :]
    variables = tuple((n, it.dtype, it.shape) for n, it in enumerate(_stand_ins(inputs)) if wanted[n] == "1")
    results = (n for n, flag in enumerate(seeded) if flag == "1")
    with planning_as(operators_of(source)._revision):
        return gradient_graph(graph, variables, tuple(zip(results, (parse_dtype(it.dtype) for it in dys))), order)


def _spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if it else None for it in wanted]


def _seeded(dys: Sequence[Tensor | None]) -> list[bool]:
    return [it is not None and it.is_floating_point() for it in dys]


def _allocate(
    inputs: Sequence[Tensor], function: str, derivatives: str, results: str, extents: Sequence[int], source: str = ""
) -> list[Tensor]:
    """`results` has for each `dtype:rank`, which takes that many `extents`, or `dtype=n` for one like input n."""
    remaining, outputs = iter(extents), []
    for result in results.split():
        name, like, number = result.partition("=" if "=" in result else ":")
        dtype = getattr(torch, name)
        if like == "=":
            outputs.append(torch.empty_like(inputs[int(number)], dtype=dtype))
        else:
            outputs.append(inputs[0].new_empty([*itertools.islice(remaining, int(number))], dtype=dtype))
    return outputs


@torch.library.custom_op("opgen::fused", mutates_args=())
def _fused(
    inputs: Sequence[Tensor], function: str, derivatives: str, results: str, extents: Sequence[int], source: str = ""
) -> list[Tensor]:
    """`derivatives` has `wanted/seeded` for each time that the function was differentiated."""
    refuse_forward_mode()
    steps = [it.split("/") for it in derivatives.split()]
    first = sum(seeded.count("1") for _, seeded in steps)
    graph = (_compiled.get(function) or _read(function, source))(_stand_ins(inputs[first:]))
    for order, (wanted, seeded) in enumerate(steps, 1):
        first -= seeded.count("1")
        graph = _derived(source, graph, wanted, seeded, inputs[first:], order)
    outputs = _allocate(inputs, function, derivatives, results, extents)
    with torch.no_grad():
        _run(source, graph, inputs, outputs)
    return outputs


def _setup(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, ctx.function, ctx.derivatives, _, _, ctx.source = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dys: list[Tensor | None]) -> tuple:
    wanted, *others = ctx.needs_input_grad
    inputs, seeded, gradients = ctx.saved_tensors, _seeded(dys), list[Tensor | None]([None] * len(wanted))
    if given := list(itertools.compress(dys, seeded)):
        results = " ".join(f"{parse_dtype(it.dtype).name}={len(given) + n}" for n, it in enumerate(inputs) if wanted[n])
        derivatives = f"{ctx.derivatives} {_mask(wanted)}/{_mask(seeded)}"
        gradients = _spread(_fused([*given, *inputs], ctx.function, derivatives, results, [], ctx.source), wanted)
    return gradients, *([None] * len(it) if isinstance(it, list) else None for it in others)


_fused.register_fake(_allocate)
_fused.register_autograd(_backward, setup_context=_setup)


def _as_text(graph: Graph, tensors: Sequence[Tensor]) -> tuple[str, list[Tensor]]:
    """What the function captured becomes further inputs."""
    inputs = [*tensors, *(_as_tensor(it, tensors[0]) for it in graph.captured)]
    return write(graph.results, graph.scalars, ()), inputs


def _as_tensor(array: Any, like: Tensor) -> Tensor:
    if isinstance(array, Tensor):
        return array
    array = np.array(array)  # torch knows none of ml_dtypes' types.
    bits = torch.tensor(array.view(f"i{array.itemsize}"), device=like.device)
    return bits.view(getattr(torch, array.dtype.name))


def _dispatched(source: str, function: str, graph: Graph, inputs: Sequence[Tensor], shapes: Sequence) -> list[Tensor]:
    results: list[str] = []
    extents: list = []
    for result, shape in zip(graph.results, shapes):
        alike = (n for n, it in enumerate(inputs) if [*map(str, it.shape)] == [*map(str, shape)])
        like = next(alike, None)
        results.append(result.dtype.name + (f":{len(shape)}" if like is None else f"={like}"))
        extents += shape if like is None else ()
    return _fused(inputs, function, "", " ".join(results), extents, source)


class _Recorded(torch.autograd.Function):
    """The call for autograd alone, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, source: str, graph: Graph, order: int, *tensors: Tensor) -> tuple:
        ctx.call = source, graph, order
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(_run(source, graph, tensors))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple:
        source, graph, order = ctx.call
        return None, None, None, *_gradients(source, graph, order, ctx.saved_tensors, ctx.needs_input_grad[3:], dys)


def _applied(source: str, graph: Graph, order: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not needs_dispatcher(tensors):
        try:
            if torch.is_grad_enabled() and any(it.requires_grad for it in tensors):
                return _Recorded.apply(source, graph, order, *tensors)
            return _run(source, graph, tensors)
        except NotShareable:  # Such as a tensor on the meta device.
            pass
    text, inputs = _as_text(graph, tensors)
    return _dispatched(source, text, graph, inputs, [it.shape for it in graph.results])


def _gradients(
    source: str, graph: Graph, order: int, inputs: Sequence[Tensor], wanted: Sequence[bool], dys: Sequence[Any]
) -> list[Tensor | None]:
    seeded = _seeded(dys)
    if not any(seeded):
        return [None] * len(inputs)
    tensors = [*itertools.compress(dys, seeded), *inputs]
    derived = _derived(source, graph, _mask(wanted), _mask(seeded), tensors, order + 1)
    return _spread(_applied(source, derived, order + 1, tensors), wanted)


def gradients_of(
    function: Callable, source: str, arguments: Sequence[Any], wanted: Sequence[bool], dys: Sequence[Any]
) -> list[Tensor | None]:
    """Those of a NumPy function, for the tensors among its arguments, which come first."""
    tensors = [it for it in arguments if isinstance(it, Tensor)]
    leaves = [_TENSOR if isinstance(it, Tensor) else it for it in arguments]
    graph = _traced(Fused(operators_of(source), function), len(leaves), leaves, _stand_ins(tensors))
    return _gradients(source, graph, 0, tensors, wanted[: len(tensors)], dys)


@torch.compiler.allow_in_graph
def _in_graph(serial: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Dynamo records this call without looking inside. AOTAutograd then finds the custom op in it."""
    return _instances[serial]._call(arguments, keywords, is_compiled=not torch.compiler.is_exporting())


@torch.compiler.assume_constant_result
def _pinned(function: Callable, source: str) -> str:
    if (function, source) not in _made_while_compiling:
        _made_while_compiling[function, source] = FusedFunction(function, source, None)
    return _made_while_compiling[function, source]._serial


def fuse(function: Callable, source: str, module: ModuleType) -> Callable[..., Any]:
    if not torch.compiler.is_dynamo_compiling():
        return FusedFunction(function, source, module)
    return function if isinstance(function, FusedFunction) else functools.partial(_in_graph, _pinned(function, source))


class FusedFunction:
    """What `fuse` returns. A pickle holds its function by value, a lambda too."""

    _is_traced_wrapper = True

    def __init__(self, function: Callable, source: str, module: Any) -> None:
        function = function._fused if isinstance(function, FusedFunction) else function
        self._fused: Fused = Fused(operators_of(source), function)
        functools.update_wrapper(self, self._fused.__wrapped__, updated=())
        self._source, self._module, self._serial = source, module, next(_serials)
        _instances[self._serial] = self

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self._fused!r}"[:-1] + " for torch>"

    def __reduce__(self) -> tuple:
        return self._module._saved_fuse, (saved((self._fused._plain,)),)

    def __deepcopy__(self, memo: dict) -> "FusedFunction":
        return self

    def _call(self, arguments: tuple, keywords: dict[str, Any], is_compiled: bool = False) -> Any:
        structure, given = split_arguments(arguments, keywords)
        like = next((it for it in given if isinstance(it, Tensor)), None)
        if like is None:
            if running and any(map(is_traced, given)):
                return self._fused(*arguments, **keywords)
            if any(isinstance(it, Proxy) for it in given):
                return self._module._call_fuse(saved((self._fused._plain,)), *arguments, **keywords)
            raise InvalidArgument("a fused function of opgen.torch needs at least one tensor among its arguments")
        tensors, leaves = [], []
        for value in given:
            if isinstance(value, Tensor | np.ndarray):
                tensors.append(_as_tensor(value, like))
                value = _TENSOR
            elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                value = guard_scalar(value)  # The function gets a plain number, so it cannot be symbolic.
            leaves.append(value)
        if is_compiled and needs_dispatcher(tensors):
            tracing = functools.partial(_traced, self._fused, structure, leaves)
            graph, shapes = result_extents(lambda *pairs: tracing([_stand_in(*it) for it in pairs]), tensors)
            _compiled[name := f"#{next(_serials)}"] = tracing
            return graph.nest(_dispatched(self._source, name, graph, tensors, shapes))
        graph = _traced(self._fused, structure, leaves, _stand_ins(tensors))
        return graph.nest(_applied(self._source, graph, 0, tensors))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _in_graph(self._serial, *arguments, **keywords)
        return self._call(arguments, keywords)
