"""Arrays on a device: opgen's own, and other libraries'."""

from .conversion import as_array, as_output
from .foreign import Foreign, NotShareable, library_named, library_of
from .libraries import OpenLibrary
from .overlap import check_distinct_elements, check_overlap, is_same_array
from .tensor import Array, Tensor, to_device, view_of_array, view_on

__all__ = [
    "Array",
    "Foreign",
    "NotShareable",
    "OpenLibrary",
    "Tensor",
    "as_array",
    "as_output",
    "check_distinct_elements",
    "check_overlap",
    "is_same_array",
    "library_named",
    "library_of",
    "to_device",
    "view_of_array",
    "view_on",
]
