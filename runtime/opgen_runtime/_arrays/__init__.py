"""Element types, and where an array's elements lie in memory."""

from .dlpack import VERSION, BareCapsules, Region, can_share, device_code, make_capsule, read_capsule
from .dtypes import (
    DTYPES,
    FLOAT8S,
    FLOATS,
    INTEGERS,
    bits_dtype,
    check_dtype,
    computing_dtype,
    dtype_name,
    is_float,
    parse_dtype,
)
from .host import CACHE_LINE, LARGE_BYTES, bytes_at, fresh_bytes, host_bytes, logical_array, never_free, strided_array
from .layouts import LETTERS, Descriptor, make_view, parse_tag, tag_of, whole_numbers
from .views import Shape, View, ceil_div, dense, round_up, shape_text, view_of

__all__ = [
    "CACHE_LINE",
    "DTYPES",
    "FLOAT8S",
    "FLOATS",
    "INTEGERS",
    "LARGE_BYTES",
    "LETTERS",
    "VERSION",
    "BareCapsules",
    "Descriptor",
    "Region",
    "Shape",
    "View",
    "bits_dtype",
    "bytes_at",
    "can_share",
    "ceil_div",
    "check_dtype",
    "computing_dtype",
    "dense",
    "device_code",
    "dtype_name",
    "fresh_bytes",
    "host_bytes",
    "is_float",
    "logical_array",
    "make_capsule",
    "make_view",
    "never_free",
    "parse_dtype",
    "parse_tag",
    "read_capsule",
    "round_up",
    "shape_text",
    "strided_array",
    "tag_of",
    "view_of",
    "whole_numbers",
]
