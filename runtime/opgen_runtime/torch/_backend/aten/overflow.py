"""Numbers that do not fit the type of the tensors that they meet.

torch wraps such a number, saturates it or raises an error, depending on the operator, the device and its own version.
So the call stays with torch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...._revisions import in_force

aten = torch.ops.aten

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
# The types of the parameters that take an element's value. The others take extents, axes and choices.
_VALUE_TYPES = {it for name in ("Tensor", "number", "float") for it in (name, f"Optional[{name}]")}
# These treat their operand `other` alike everywhere: an integer wraps, and a float is read as f32 or f64.
_WRAPPING = {aten.add, aten.sub, aten.mul, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor}
_WIDENING = {aten.mul, aten.div, aten.floor_divide}


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """A symbolic integer gets a guard, so that torch compiles anew once it stops fitting."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if isinstance(number, torch.SymInt | torch.SymFloat) and number.node.hint is None:
        return dtype.itemsize >= 4
    if isinstance(number, torch.SymInt):
        return limits.max >= 2**63 - 1 or (bool(int(limits.min) <= number) and bool(number <= int(limits.max)))
    number = number.node.hint if isinstance(number, torch.SymFloat) else number
    return limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))


def why_overflows(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> str | None:
    """`dtype` is the type that the operator works in."""
    if dtype is torch.bool or dtype.is_complex or not in_force("numbers that do not fit stay with torch"):
        return None
    for place, parameter in enumerate(target._schema.arguments):
        number, needed = args[place] if place < len(args) else kwargs.get(parameter.name), dtype
        if not isinstance(number, _NUMBERS) or str(parameter.type) not in _VALUE_TYPES:
            continue
        if parameter.name == "other" and dtype.is_floating_point and target.overloadpacket in _WIDENING:
            needed = torch.promote_types(dtype, torch.float32)
        elif parameter.name == "other" and not dtype.is_floating_point and target.overloadpacket in _WRAPPING:
            continue
        if not _fits(number, needed):
            return f"a number that does not fit {needed}"
    return None
