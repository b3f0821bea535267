"""A fused function for autograd, `torch.compile` and export. Every derivative is a Graph made from the one before."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from .._arrays import dense, parse_dtype
from .._errors import InvalidArgument
from .._graph import Graph, Written, gradient_graph, is_traced, running, write
from .._ops import Fused, run_graph, split_arguments, stand_in
from .._revisions import planning_as
from .._tensors import as_array, as_output
from ._batches import by_rows
from ._dispatch import needs_dispatcher, operators_of, refuse_forward_mode
from ._extents import result_extents
from ._user_functions import UserFunction, applied, in_graph, name_for_graph, named, plain_number, saved

Tracing = Callable[[Sequence[Any]], Graph]

_made_while_compiling: dict[tuple[Callable, str], "FusedFunction"] = {}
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
    refuse_forward_mode()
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
    steps = [it.split("/") for it in derivatives.split()]
    first = sum(seeded.count("1") for _, seeded in steps)
    graph = (named.get(function) or _read(function, source))(_stand_ins(inputs[first:]))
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
        found = by_rows(lambda it: _fused(it, ctx.function, derivatives, results, [], ctx.source), [*given, *inputs])
        gradients = _spread(found, wanted)
    return gradients, *([None] * len(it) if isinstance(it, list) else None for it in others)


_fused.register_fake(_allocate)
_fused.register_autograd(_backward, setup_context=_setup)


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


class _Call(NamedTuple):
    """`order` counts the derivatives that made the graph."""

    source: str
    graph: Graph
    order: int = 0

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _run(self.source, self.graph, tensors)

    def dispatch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What the function captured becomes further inputs."""
        graph = self.graph
        inputs = [*tensors, *(_as_tensor(it, tensors[0]) for it in graph.captured)]
        text = write(graph.results, graph.scalars, ())
        return _dispatched(self.source, text, graph, inputs, [it.shape for it in graph.results])

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], dys: Sequence[Tensor | None]) -> list:
        if not any(seeded := _seeded(dys)):
            return [None] * len(inputs)
        tensors, order = [*itertools.compress(dys, seeded), *inputs], self.order + 1
        derived = _derived(self.source, self.graph, _mask(wanted), _mask(seeded), tensors, order)
        return _spread(applied(_Call(self.source, derived, order), tensors), wanted)


def gradients_of(
    function: Callable, source: str, arguments: Sequence[Any], wanted: Sequence[bool], dys: Sequence[Any]
) -> list[Tensor | None]:
    """Those of a NumPy function, for the tensors among its arguments, which come first."""
    tensors = [it for it in arguments if isinstance(it, Tensor)]
    leaves = [_TENSOR if isinstance(it, Tensor) else it for it in arguments]
    graph = _traced(Fused(operators_of(source), function), len(leaves), leaves, _stand_ins(tensors))
    return _Call(source, graph).gradients(tensors, wanted[: len(tensors)], dys)


@torch.compiler.assume_constant_result
def _pinned(function: Callable, source: str) -> str:
    if (function, source) not in _made_while_compiling:
        _made_while_compiling[function, source] = FusedFunction(function, source, None)
    return _made_while_compiling[function, source]._serial


def fuse(function: Callable, source: str, module: ModuleType) -> Callable[..., Any]:
    if not torch.compiler.is_dynamo_compiling():
        return FusedFunction(function, source, module)
    return function if isinstance(function, FusedFunction) else functools.partial(in_graph, _pinned(function, source))


class FusedFunction(UserFunction):
    """What `fuse` returns."""

    _is_traced_wrapper = True

    def __init__(self, function: Callable, source: str, module: Any) -> None:
        function = function._fused if isinstance(function, FusedFunction) else function
        self._fused: Fused = Fused(operators_of(source), function)
        functools.update_wrapper(self, self._fused.__wrapped__, updated=())
        super().__init__(source, module)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self._fused!r}"[:-1] + " for torch>"

    def __reduce__(self) -> tuple:
        return self._module._saved_fuse, (saved((self._fused._plain,)),)

    def _call(self, arguments: tuple, keywords: dict[str, Any], is_compiled: bool) -> Any:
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
            leaves.append(plain_number(value))
        if is_compiled and needs_dispatcher(tensors):
            tracing = functools.partial(_traced, self._fused, structure, leaves)
            apart = Fused(operators_of(self._source), self._fused)  # It keeps traces whose extents are open.
            graph, shapes = result_extents(
                lambda *pairs: _traced(apart, structure, leaves, [_stand_in.__wrapped__(*it) for it in pairs]), tensors
            )
            return graph.nest(_dispatched(self._source, name_for_graph(tracing), graph, tensors, shapes))
        graph = _traced(self._fused, structure, leaves, _stand_ins(tensors))
        return graph.nest(applied(_Call(self._source, graph), tensors))
