"""What users may pass for an array."""

from typing import Any

import numpy as np

from .._errors import InvalidArgument
from .foreign import Foreign, library_of
from .tensor import Array, Tensor


def _is_masked(value: object) -> bool:
    return hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray)  # Naming np.ma imports it.


def as_array(name: str, value: Any) -> Array:
    """What a user may pass for an array: a tensor, another library's array, or what NumPy makes numbers of."""
    if (type(value) is np.ndarray and value.dtype.isnative) or type(value) is Tensor:
        return value
    if library := library_of(type(value)):  # type: ignore[arg-type]
        return Foreign(name, value, library)
    if isinstance(value, Tensor):
        return value
    if _is_masked(value):
        raise InvalidArgument(f"{name} is a masked array; fill the masked entries first")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} is not an array: {error}") from None
    if array.dtype.hasobject or array.dtype.kind in "USmM":
        raise InvalidArgument(f"{name} must hold numbers, but has type {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_output(out: Any) -> Array | None:
    """What a user may pass as `out=`."""
    if out is None:
        return out
    if type(out) is not np.ndarray and (isinstance(out, Tensor) or library_of(type(out))):  # type: ignore[arg-type]
        out = as_array("out", out)
        if not out._writable:
            raise InvalidArgument("out is read-only")
        return out
    if not isinstance(out, np.ndarray) or _is_masked(out):
        raise InvalidArgument(f"out must be an array or a tensor, not {type(out).__name__}")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only")
    if not out.dtype.isnative:
        raise InvalidArgument(f"out must have this machine's byte order, but has type {out.dtype.str}")
    return out
