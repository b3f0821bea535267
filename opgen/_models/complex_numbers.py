"""Complex tensors as pairs of real ones, with the few operators that rotary embeddings need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node as Call

from opgen_runtime._graph import Trace
from opgen_runtime.torch._backend import LOOKUPS, VIEWS, Declined, Site, element_type, tensors_of

from .translations import TRANSLATIONS

aten = torch.ops.aten


class Complex(NamedTuple):
    real: Any
    imaginary: Any


def _product(site: Site, a: Any, b: Any) -> Complex:
    if isinstance(a, Complex) and isinstance(b, Complex):
        return Complex(a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real)
    parts, factor = (a, b) if isinstance(a, Complex) else (b, a)
    if isinstance(factor, complex) or not isinstance(parts, Complex):
        raise Declined("a complex number")
    return Complex(*(it * site.wide(factor) for it in parts))


_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex.default: lambda site, x: Complex(x[..., 0], x[..., 1]),
    aten.view_as_real.default: lambda site, x: np.stack([*x], -1),
    aten.complex.default: lambda site, *parts: Complex(*np.broadcast_arrays(*parts)),
    aten.polar.default: lambda site, size, angle: Complex(size * np.cos(angle), size * np.sin(angle)),
    aten.mul.Tensor: _product,
}
_MOVEMENTS = {*VIEWS, *LOOKUPS, aten.clone.default} - {aten.view.dtype}


def has_complex(call: Call) -> bool:
    return any(it.is_complex() for each in (call, *call.all_input_nodes) for it in tensors_of(each))


def is_translatable(call: Call) -> bool:
    types = [it.dtype for it in tensors_of(call)]
    return len(types) == 1 and types[0] is not torch.complex32 and call.target in {*_OPERATORS, *_MOVEMENTS}


def translated_complex(trace: Trace, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not is_translatable(call):
        raise Declined("on complex numbers")
    site = Site(trace, element_type(tensors_of(call)[0].dtype.to_real()), is_written=True)
    if call.target in _OPERATORS:
        return _OPERATORS[call.target](site, *args, **kwargs)
    return Complex(*(TRANSLATIONS[call.target](site, it, *args[1:], **kwargs) for it in args[0]))
