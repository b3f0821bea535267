"""The values of a model that are stored in any case, where the partitioner alone would compute them again."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node as Call

from opgen_runtime._extents import is_symbolic
from opgen_runtime._graph import OPERATIONS, PRODUCTS, REDUCERS, Node, is_narrow_float, postorder, shapes
from opgen_runtime.torch._backend import VIEWS, value_of

from .lowering import AtenGraph
from .whole_operators import FACTORS

aten = torch.ops.aten

_RESHAPING = ("reshape", "transpose")
_MAPS = {*OPERATIONS, "astype", *_RESHAPING}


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


def of_weights_alone(results: Sequence[Node], variable: Collection[Node]) -> set[Node]:
    """What unpacks or widens weights, the same in every call. Storing that would undo their packing."""
    varying, weights = set(variable), set[Node]()
    for it in postorder(results):
        if it in varying or any(map(is_symbolic, it.shape)) or not varying.isdisjoint(it.args):
            varying.add(it)
        elif it.op == "input" or not weights.isdisjoint(it.args):
            weights.add(it)
    return weights


def _chooses_matrices(it: Node) -> bool:
    """As a mixture of experts does among its weights, which are read where they lie."""
    source = shapes.before_widening(it.args[0]) if it.op in ("gather", "pick") else it
    return source is not it and source.op == "input" and len(source.shape) > 2


def computed_factors(results: Sequence[Node]) -> list[Node]:
    """Each then is the end of the kernel before its product."""
    factors = (shapes.before_widening(arg) for it in postorder(results) if it.op in PRODUCTS for arg in it.args)
    skipped = {*map(shapes.viewed, results), *shapes.beneath_windows(results)}
    return [it for it in factors if it not in skipped and not _chooses_matrices(it)]


def _following_maps(order: Sequence[Node], scaled: Collection[Node]) -> dict[Node, list[Node]]:
    """For each product, the maps that its kernel could work out: those that wait for no later reduction."""
    ranks = {it: (it.depth, place) for place, it in enumerate(order)}
    latest: dict[Node, Node] = {}
    maps = collections.defaultdict[Node, list[Node]](list)
    for it in order:
        is_waited_for = it.op in (*REDUCERS, "attention") or it in scaled
        awaited = [it] if is_waited_for else [latest[arg] for arg in it.args if arg in latest]
        if awaited:
            last = latest[it] = max(awaited, key=ranks.__getitem__)
            follows = any(arg is last or arg in maps.get(last, ()) for arg in it.args)
            if (last.op in PRODUCTS or last in scaled) and follows and it.size == last.size and it.op in _MAPS:
                maps[last].append(it)
    return maps


def finished_sums(results: Sequence[Node], kept: Collection[Node | None], scaled: Collection[Node]) -> list[Node]:
    """Of each product whose bare sums would be stored, the last value on which all that follows depends.

    That gains something if the value has 16 bits, or if the sums are among the `scaled`, whose scales take room.
    """
    order, ends = [*postorder(results)], {*kept, *results}
    uses, found = collections.Counter(arg for it in order for arg in set(it.args)), []
    for product, maps in _following_maps(order, scaled).items():
        if not ends.isdisjoint(maps):
            continue
        unread, last = {product: uses[product]}, product if product in scaled else None
        for it in maps:
            for arg in unread.keys() & it.args:
                unread[arg] -= 1
            unread = {arg: count for arg, count in unread.items() if count} | {it: uses[it]}
            is_rounded = it.op == "astype" and is_narrow_float(it.dtype)
            last = it if len(unread) == 1 and (is_rounded or (product in scaled and it.op not in _RESHAPING)) else last
        found += [last] if last else []
    return found
