"""Matching what a function returns with `dtype=` and `out=`."""

from typing import Any

import numpy as np

from .._arrays import DTYPES, check_dtype, dtype_name, parse_dtype
from .._errors import InvalidArgument
from .._tensors import as_output
from .nodes import Node, node
from .tracing import Results, discard

REDUCTIONS = ("sum", "min", "max", "any", "all")


def _is_several(dtype: Any) -> bool:
    """A list of (name, type) pairs is NumPy's spelling of one record."""
    return type(dtype) is tuple or (type(dtype) is list and not any(isinstance(it, tuple) for it in dtype))


def _one_each(name: str, values: Any, count: int) -> list:
    if not isinstance(values, tuple | list) or len(values) != count:
        raise InvalidArgument(f"the function has {count} result{'s' * (count > 1)}, so {name} needs as many entries")
    return list(values)


def grouped(returned: Results, dtype: Any, out: Any) -> tuple[list[Node], list, list, bool]:
    """For each output its node, its type or None, and its array, None or `discard`; and whether they are a tuple.

    A tuple of results fills the fields of one record, if that is the type asked for.
    """
    single = None if dtype is None or _is_several(dtype) else parse_dtype(dtype)
    asked = single if single is not None else getattr(out, "dtype", None)
    if isinstance(returned, tuple) and getattr(asked, "names", None) and all(it.op != "record" for it in returned):
        returned = node("record", np.dtype([("", it.dtype) for it in returned]), *returned)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    count, several = len(results), isinstance(returned, tuple)
    dtypes = _one_each("dtype", dtype, count) if _is_several(dtype) else [single] * count
    alike = out is None or out is discard or (count == 1 and not isinstance(out, tuple | list))
    outs = [it if it is discard else as_output(it) for it in ([out] * count if alike else _one_each("out", out, count))]
    return results, [it if it is None else parse_dtype(it) for it in dtypes], outs, several


def stored_nodes(result: Node, dtype: np.dtype) -> list[Node]:
    """What goes into each field of an output. A number goes into all of a record's."""
    count = len(dtype.names or ())
    if result.op != "record":
        return [result] * (count or 1)
    if len(result.args) != count:
        raise InvalidArgument(f"a record of {len(result.args)} fields cannot become {dtype_name(dtype)}")
    return list(result.args)


def reduced_type(result: Node, op: str, dtype: np.dtype | None) -> np.dtype:
    """As in NumPy, integers are summed in 64 bits."""
    if op in ("any", "all"):
        if dtype is not None and dtype != DTYPES["bool"]:
            raise InvalidArgument(f"{op} gives bool, not {dtype_name(dtype)}")
        return DTYPES["bool"]
    if dtype is not None:
        return DTYPES[check_dtype("the result", dtype, DTYPES)]
    widened = {"b": "s64", "i": "s64", "u": "u64"}.get(result.dtype.kind) if op == "sum" else None
    return DTYPES[widened] if widened else result.dtype
