"""Arrays on a device: opgen's own, and other libraries'."""

from .libraries import library_of
from .overlap import check_distinct_elements, check_overlap
from .tensor import Array, Foreign, Tensor, as_array, as_output, to_device, view_of_array, view_on

__all__ = [
    "Array",
    "Foreign",
    "Tensor",
    "as_array",
    "as_output",
    "check_distinct_elements",
    "check_overlap",
    "library_of",
    "to_device",
    "view_of_array",
    "view_on",
]
