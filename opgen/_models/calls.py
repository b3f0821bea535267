"""Translating one call of an ATen graph, and listing those that cannot be."""

import collections
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import Node as Call
from torch.fx.node import map_arg

from opgen_runtime._errors import Unimplemented
from opgen_runtime._graph import (
    Trace,
    Traced,
    input_node,
    is_traced,
)
from opgen_runtime.torch._backend import (
    VIEWS,
    Declined,
    Site,
    element_type,
    hint,
    hints,
    is_supported,
    is_written,
    origin,
    tensors_of,
    value_of,
    why_overflows,
    working_type,
)

from .complex_numbers import has_complex, is_translatable, translated_complex
from .lowering import AtenGraph
from .numbers import SYMBOLS
from .translations import TRANSLATIONS

aten = torch.ops.aten

NO_EFFECT = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
_PLACES_SHOWN = 3


def is_number(call: Call) -> bool:
    return isinstance(value_of(call), (*SYMBOLS, int, float))


def translated(trace: Trace, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if has_complex(call):
        return translated_complex(trace, call, args, kwargs)
    types = [it.dtype for it in tensors_of(call)] or [torch.bool]
    if call.target not in TRANSLATIONS:
        is_random = torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ())
        raise Declined("random numbers; is eval() missing?" if is_random else "")
    for dtype in (it for it in types if not is_supported(it)):
        raise Declined(f"the type {dtype}")
    if call.target not in VIEWS and (
        reason := why_overflows(call.target, args, kwargs, working_type(call.target, args, types[0]))
    ):
        raise Declined(reason)
    site = Site(trace, element_type(types[0]), is_written(call), last_wins=call.meta.get("may_repeat", False))
    result = TRANSLATIONS[call.target](site, *args, **kwargs)
    if is_traced(result):
        return site.loose(result)
    return [site.loose(it, element_type(dtype)) for it, dtype in zip(result, types, strict=True)]


def _why_untranslatable(call: Call) -> str | None:
    """The call is tried alone, at the extents of its trace."""
    if call.op != "call_function" or call.target in (*NO_EFFECT, aten._assert_scalar.default):
        return None
    if isinstance(call.target, HigherOrderOperator):
        return "control flow, or another operator on functions"
    if has_complex(call) and call.target is not operator.getitem:
        return None if is_translatable(call) else "on complex numbers"
    values = [*map(value_of, call.all_input_nodes)]
    if is_number(call):
        is_source = hint(value_of(call)) is None and call.target is aten._local_scalar_dense.default
        return "a number that depends on data" if is_source else None
    tensors = [it for it in values if isinstance(it, torch.Tensor)]
    numbers = [it for it in values if isinstance(it, SYMBOLS)] + [extent for it in tensors for extent in it.shape]
    if call.target in TRANSLATIONS and (None in hints(numbers) or any(isinstance(it, tuple | list) for it in values)):
        return None  # The fault of an earlier call, if any.
    for tensor in (it for it in tensors if not is_supported(it.dtype)):
        return f"the type {tensor.dtype}"

    def stand_in(it: Call) -> Any:
        if not isinstance(value := value_of(it), torch.Tensor):
            return hint(value)
        return trace.wrap(input_node(call.all_input_nodes.index(it), element_type(value.dtype), hints(value.shape)))

    trace = Trace(Traced, [], len(values))
    try:
        translated(trace, call, *map_arg((call.args, call.kwargs), stand_in if call.target in TRANSLATIONS else str))
    except (Declined, Unimplemented) as reason:
        return str(reason)
    return None


def refusal(graph: AtenGraph, failed: Call, reason: str) -> Unimplemented:
    """It lists every operator that stands in the way, so that one attempt tells all."""
    places = collections.defaultdict(list)
    for call in graph.graph.nodes:
        if (own := _why_untranslatable(call)) is not None or call is failed:
            name = str(getattr(call.target, "overloadpacket", call.target))
            name += f" within {origin(call)}" * (not is_written(call))
            places[name, reason if own is None else own].append(call.meta.get("place") or "the model")
    lines = []
    for (name, why), found in places.items():
        first, rest = [*dict.fromkeys(found)][:_PLACES_SHOWN], len(set(found)) - _PLACES_SHOWN
        lines.append(f"\n  {name}{f' ({why})' * bool(why)}: in {'; '.join(first)}" + f"; and {rest} more" * (rest > 0))
    return Unimplemented(f"the model has operators that cannot be exported:{''.join(lines)}")
