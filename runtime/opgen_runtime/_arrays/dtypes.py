"""Element types and their names."""

import functools
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, unquote

import ml_dtypes
import numpy as np

from .._errors import InvalidArgument, Unimplemented, suggestion

DTYPES: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f64": np.dtype(np.float64),
    "f8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "bool": np.dtype(np.bool_),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}

FLOATS = ("f32", "f16", "bf16", "f64")
FLOAT8S = ("f8_e5m2", "f8_e4m3")
INTEGERS = ("s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64")

# NumPy counts these in bytes, everyone else in bits.
_AMBIGUOUS = {"f8": "f8_e5m2, f8_e4m3 or f64", "i8": "s8 or s64"}


def _parse_record(spec: str) -> np.dtype | None:
    """`x:s16,y:f32`; with gaps, the offsets and then the size in bytes: `x:s16@0,y:f32@4,@8`."""
    listed, _, size = spec.partition(",@")
    parts = [re.fullmatch(r"\s*([^:]+):\s*(\w+)(?:@([0-9]{1,9}))?\s*", part) for part in listed.split(",")]
    if not all(parts):
        return None
    names, types, offsets = zip(*(part.groups() for part in parts if part))
    table: Any = {"names": [*map(unquote, names)], "formats": [*map(parse_dtype, types)]}
    try:
        table |= {"offsets": [*map(int, offsets)]} if any(offsets) else {}
        return np.dtype(table | ({"itemsize": int(size)} if size else {}))
    except (TypeError, ValueError, OverflowError):
        return None


def _record_name(dtype: Any) -> str:
    packed = dtype == np.dtype([(name, dtype[name]) for name in dtype.names])
    parts = [f"{quote(it)}:{dtype_name(dtype[it])}" + f"@{dtype.fields[it][1]}" * (not packed) for it in dtype.names]
    return ",".join(parts + [f"@{dtype.itemsize}"] * (not packed))


def parse_dtype(spec: Any) -> np.dtype:
    """Read one of our names, a NumPy name, or a dtype of NumPy or PyTorch. Ours win: `u8` is one byte."""
    if isinstance(spec, str):
        if spec.lower() in DTYPES:
            return DTYPES[spec.lower()]
        if ":" in spec and (record := _parse_record(spec)) is not None:
            return record
        if spec in _AMBIGUOUS:
            raise InvalidArgument(f"the type name {spec!r} is ambiguous; write {_AMBIGUOUS[spec]}")
    if spec is not None:
        try:
            # PyTorch's types print with the names that NumPy and ml_dtypes give them.
            is_torchs = type(spec).__module__ == "torch"
            return np.dtype(str(spec).removeprefix("torch.") if is_torchs else spec).newbyteorder("=")
        except (TypeError, ValueError, SyntaxError):
            pass
    raise InvalidArgument(f"unknown type {spec!r}; {suggestion(spec, DTYPES)}")


def dtype_name(dtype: np.dtype) -> str:
    """Our name for a type, or NumPy's where we have none."""
    return _NAMES.get(dtype) or (_record_name(dtype) if dtype.names else str(dtype))


def check_dtype(what: str, dtype: np.dtype, allowed: Collection[str]) -> str:
    """Return the type's name if the argument `what` may have it."""
    name = dtype_name(dtype)
    if name in allowed:
        return name
    error = Unimplemented if name in DTYPES or dtype.kind in "fc" else InvalidArgument
    raise error(f"{what} has type {name}, but must be one of {', '.join(allowed)}")


def is_float(dtype: np.dtype) -> bool:
    return dtype_name(dtype) in FLOATS + FLOAT8S


@functools.cache
def computing_dtype(*dtypes: np.dtype) -> np.dtype:
    """The type in which an operator works on data of these types."""
    return DTYPES["f64" if DTYPES["f64"] in dtypes else "f32"]


def bits_dtype(dtype: np.dtype) -> np.dtype:
    """The unsigned type of the same size."""
    return DTYPES[f"u{dtype.itemsize * 8}"]
