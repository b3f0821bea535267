"""From a call that NumPy hands to a traced value, to the code that traces it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .composites import COMPOSITE_UFUNCS, COMPOSITES
from .indexing import GATHERS
from .products import MATRIX_PRODUCTS, matmul
from .promotion import name_of, not_elementwise, numpy_dtype, unsupported
from .rearranging import REARRANGEMENTS
from .recorder import Trace
from .reductions import REDUCTIONS, accumulate, reduce
from .shorthands import SHORTHANDS, outer, vecdot
from .tables import writable

ON_ARRAYS = REDUCTIONS | REARRANGEMENTS | GATHERS | SHORTHANDS | MATRIX_PRODUCTS
FUNCTIONS = COMPOSITES | ON_ARRAYS

# Python's operators, by the names of their special methods.
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
RELATIONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}

_UFUNC_METHODS: dict[str, Callable] = {"reduce": reduce, "accumulate": accumulate, "outer": outer}

_signature = functools.cache(inspect.signature)


def _spread(function: Callable) -> Callable:
    """As methods, these take the parts of a tuple one by one too."""
    return lambda x, *parts, **options: function(x, *([parts] if len(parts) > 1 else parts), **options)


_ALIKE = "all any argmax argmin cumsum dot max mean min prod ravel repeat round squeeze std sum swapaxes take var"
METHODS: dict[str, Callable] = {
    **{name: getattr(np, name) for name in _ALIKE.split()},
    "reshape": _spread(np.reshape),
    "transpose": _spread(np.transpose),
    "flatten": lambda x, order="C": np.ravel(x, order).copy(),
    "clip": lambda x, min=None, max=None, out=None: np.clip(x, min, max, out=out),
    "conj": lambda x: x if issubclass(x.dtype.type, np.number | np.bool) else x.trace.value(x),
}


def _into(out: Any, result: Any) -> Any:
    return result if out is None else writable(out, result.trace).assign(result)


def _invoke(name: str, implementation: Callable, trace: Trace, arguments: tuple, options: dict) -> Any:
    try:
        return implementation(trace, *arguments, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        allowed = ", ".join(list(_signature(implementation).parameters)[1:])
        raise unsupported(f"{name} with arguments other than {allowed}") from None


def call_function(trace: Trace, function: Callable, arguments: tuple, options: dict) -> Any:
    name = name_of(function)
    if function not in FUNCTIONS:
        raise unsupported(name)
    if trace.is_elementwise and function in ON_ARRAYS:
        raise not_elementwise(name)
    options = {key: it for key, it in options.items() if it is not np._NoValue}  # type: ignore[attr-defined]
    out = options.pop("out", None)
    return _into(out, _invoke(name, FUNCTIONS[function], trace, arguments, options))


def call_ufunc(trace: Trace, ufunc: np.ufunc, method: str, operands: tuple, options: dict) -> Any:
    if ufunc is np.vecdot and not trace.is_elementwise:
        return _invoke("np.vecdot", vecdot, trace, operands, options)
    if ufunc is np.matmul and method == "__call__":
        if trace.is_elementwise:
            raise not_elementwise("the matrix product")
        (out,) = options.pop("out", [None])
        return _into(out, _invoke("np.matmul", matmul, trace, operands, options))
    if method == "__call__" and not options and ufunc not in COMPOSITE_UFUNCS:
        return trace.apply(ufunc, *operands)
    name, (out, *more) = name_of(ufunc), options.pop("out", [None])
    if method != "__call__":
        if trace.is_elementwise:
            raise not_elementwise(f"{name}.{method}")
        if method not in _UFUNC_METHODS:
            raise unsupported(f"{name}.{method}")
        return _into(out, _invoke(f"{name}.{method}", _UFUNC_METHODS[method], trace, (ufunc, *operands), options))
    mask, dtype = options.pop("where", True), options.pop("dtype", None)
    is_composite = ufunc in COMPOSITE_UFUNCS
    if options or more or (out is None and mask is not True) or (is_composite and dtype is not None):
        raise unsupported(f"{name} with {', '.join(options) or 'such an out, where or dtype'}=")
    if is_composite:
        result = COMPOSITE_UFUNCS[ufunc](trace, *operands)
    else:
        result = trace.apply(ufunc, *operands, dtype=None if dtype is None else numpy_dtype("dtype", dtype))
    return _into(out, result if mask is True else trace.where(mask, _into(trace.value(out), result), out))
