"""What torch gives for a model, and how far from that a right implementation may be.

torch runs the folded graph twice, side by side. The plain run keeps all values in f32 or f64. The noisy one rounds
where the program may, and disturbs each sum by more than another order of its terms would.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from opgen_runtime._extents import Point
from opgen_runtime.torch._backend import VIEWS, value_of

from .close_calls import lost_if_close
from .folding import call
from .isolating import restoring
from .lowering import AtenGraph
from .numbers import SYMBOLS, evaluated
from .sources import Source
from .storing import shared_factors
from .whole_operators import FACTORS

aten = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16)
_SUMS = (aten.sum, aten.mean, aten.var, aten.var_mean, aten.cumsum)
_DISTURBANCE = 16  # In units of the computing type's epsilon.
_SAME_SHARE = 1e-4


class Pair(NamedTuple):
    plain: Any
    noisy: Any


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _rounded(value: Any, dtype: Any) -> Any:
    return value.to(dtype).to(value.dtype) if dtype in _NARROW and value.is_floating_point() else value


def _disturbed(value: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """Terms that cancel leave an error of the size of their neighbours' sums. Sums of squares do not cancel."""
    if not value.is_floating_point() or not value.numel():
        return value
    sizes = value.nan_to_num(0, 0, 0).abs()
    sizes = sizes + sizes.median() * (value < 0).any()
    return value + torch.randn(value.shape, generator=random) * (_DISTURBANCE * torch.finfo(value.dtype).eps) * sizes


class Runs:
    """Calls that follow each other, from the state that `buffers` has. With `dtype`, products round their factors."""

    def __init__(self, buffers: Mapping[str, torch.Tensor], dtype: torch.dtype | None) -> None:
        self._state = {name: Pair(*[_widened(it.cpu().clone())] * 2) for name, it in buffers.items()}
        self._dtype, self._random = dtype, torch.Generator().manual_seed(0)

    def _noisy(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        factors = FACTORS.get(node.target, ())
        args = [_rounded(it, self._dtype) if place in factors else it for place, it in enumerate(args)]
        result = call(node.target, args, kwargs)
        if node.target in VIEWS or result is None:
            return result
        is_sum = factors or getattr(node.target, "overloadpacket", None) in _SUMS
        is_narrowed = factors or node.target is aten.embedding.default

        def finished(value: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
            value = _disturbed(value, self._random) if is_sum else value
            return _rounded(value, self._dtype if self._dtype and is_narrowed else fake.dtype)

        return (
            [*map(finished, result, value_of(node))]
            if isinstance(result, tuple | list)
            else finished(result, value_of(node))
        )

    def run(
        self, graph: AtenGraph, inputs: Sequence[torch.Tensor], point: Point, observe: Callable[[int, Pair], None]
    ) -> list[Pair]:
        """`observe` is shown the values of each call, with its number."""
        values = {node: Pair(*[_widened(it)] * 2) for node, it in zip(graph.inputs, inputs)}
        values |= {node: self._state[name] for node, (name, _) in graph.buffers.items()}
        symbols = {symbol: point[name] for name, symbol in graph.symbols.items()}
        *nodes, output = graph.graph.nodes
        last_users = {arg: it for it in (*nodes, output) for arg in it.all_input_nodes}

        def pair_of(it: Node) -> Pair:
            if it in graph.constants:
                values[it] = Pair(*[_widened(graph.constants[it])] * 2)
            return values[it]

        for number, node in enumerate(nodes):
            if isinstance(own := value_of(node), SYMBOLS):
                values[node] = Pair(*[evaluated(own.node.expr, symbols)] * 2)
            elif node.op == "call_function":
                given = {it: pair_of(it) for it in node.all_input_nodes}
                arguments = map_aggregate((node.args, node.kwargs), _widened)
                plain, noisy = (map_arg(arguments, lambda it, at=lane, given=given: given[it][at]) for lane in (0, 1))  # type: ignore[misc]
                exact = call(node.target, *plain)
                values[node] = Pair(exact, lost_if_close(node, plain[0], noisy[0], exact, self._noisy(node, *noisy)))
                observe(number, values[node])
                for it in shared_factors(node) if self._dtype else ():
                    values[it] = values[it]._replace(noisy=_rounded(values[it].noisy, self._dtype))
                for it in given:
                    if last_users[it] is node:
                        del values[it]
        self._state |= {graph.buffers[old][0]: pair_of(new) for old, new in graph.updates.items()}
        return [*map(pair_of, graph.results)]


def _results(source: Source, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    arguments, keywords = source.arguments(inputs)
    # No trace takes the fast path of torch's own encoders, which gives zeros for padding.
    with mock.patch("torch.backends.mha._is_fastpath_enabled", False):
        leaves = pytree.tree_leaves(model(*arguments, **keywords))
    return [_widened(torch.as_tensor(it).cpu().clone()) for it in leaves if it is not None]


def results_of_source(source: Source, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with source.instance() as model:
        return _results(source, model, inputs)


def keeps_hidden_state(source: Source, buffers: Collection[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    """Whether a call's results depend on more than its inputs and the buffers, which is all that a program keeps."""
    with restoring(buffers):
        with source.instance() as model:
            _results(source, model, inputs)
            with restoring(buffers):
                repeated = _results(source, model, inputs)
        fresh = results_of_source(source, inputs)
    return not all(map(_is_close, repeated, fresh))


def _is_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (it.float().nan_to_num(0, 0, 0) for it in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= _SAME_SHARE * b.norm())
