"""The values of a model that are stored in any case, where the partitioner alone would compute them again."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node as Call

from opgen_runtime._graph import OPERATIONS, PRODUCTS, REDUCERS, Node, is_narrow_float, postorder, shapes
from opgen_runtime.torch._backend import VIEWS, value_of

from .lowering import AtenGraph
from .whole_operators import FACTORS

aten = torch.ops.aten

_MAPS = {*OPERATIONS, "astype", "reshape", "transpose"}


def outlasting_products(graph: AtenGraph) -> set[Call]:
    """The floats that are read both before and after some product, as a residual stream is.

    Each is stored, or every layer would compute it again from the start.
    """
    calls = [*graph.graph.nodes]
    stages = dict(zip(calls, itertools.accumulate(it.target in FACTORS for it in calls)))
    readers: dict[Call, set[int]] = {}
    for call in reversed(calls):
        own = (readers[it] if _only_moves(it) else {stages[it] - (it.target in FACTORS)} for it in call.users)
        readers[call] = set().union(*own)
    floats = (it for it in calls if isinstance(value_of(it), torch.Tensor) and value_of(it).is_floating_point())
    return {it for it in floats if len(readers[it]) > 1 and not _only_moves(it)}


def _only_moves(call: Call) -> bool:
    return call.target in VIEWS or call.target is aten.clone.default


def shared_factors(call: Call) -> list[Call]:
    """With `dtype=`, later calls read these rounded too, so that each is stored only once. Leaves are stored anyway."""
    factors: Any = [call.args[place] for place in FACTORS.get(call.target, ())]
    computed = (it for it in factors if it.op == "call_function" and it.target not in VIEWS)
    return [it for it in computed if value_of(it).is_floating_point()]


def computed_factors(results: Sequence[Node], variable: Collection[Node]) -> list[Node]:
    """Those of the products that depend on the `variable` inputs. Each then is the end of the kernel before it."""
    order, varying = [*postorder(results)], set(variable)
    for it in order:
        varying.update([it] * (not varying.isdisjoint(it.args)))
    factors = (shapes.before_widening(arg) for it in order if it.op in PRODUCTS for arg in it.args)
    skipped = {*map(shapes.viewed, results), *shapes.beneath_windows(results)}
    return [it for it in factors if it in varying and it not in skipped]


def _following_maps(order: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each product, the maps that its kernel could work out: those that wait for no later reduction."""
    ranks = {it: (it.depth, place) for place, it in enumerate(order)}
    latest: dict[Node, Node] = {}
    maps = collections.defaultdict(list)
    for it in order:
        awaited = [it] if it.op in (*REDUCERS, "attention") else [latest[arg] for arg in it.args if arg in latest]
        if awaited:
            last = latest[it] = max(awaited, key=ranks.__getitem__)
            follows = any(arg is last or arg in maps.get(last, ()) for arg in it.args)
            if last.op in PRODUCTS and follows and it.size == last.size and it.op in _MAPS:
                maps[last].append(it)
    return maps


def rounded_sums(results: Sequence[Node], kept: Collection[Node | None]) -> list[Node]:
    """Of each product that would be stored in f32, the last value in 16 bits on which all that follows depends."""
    order, ends = [*postorder(results)], {*kept, *results}
    uses, found = collections.Counter(arg for it in order for arg in set(it.args)), []
    for product, maps in _following_maps(order).items():
        if not ends.isdisjoint(maps):
            continue
        unread, last = {product: uses[product]}, None
        for it in maps:
            for arg in unread.keys() & it.args:
                unread[arg] -= 1
            unread = {arg: count for arg, count in unread.items() if count} | {it: uses[it]}
            last = it if len(unread) == 1 and it.op == "astype" and is_narrow_float(it.dtype) else last
        found += [last] if last else []
    return found
