"""From a function and an example to a program for every extent: regions of one plan each, and their steps' kernels."""

from .alternatives import at_point
from .dims import Declarations, Dim, specs_by_input
from .exported import Exported, export_function
from .regions import Regions, point_text
from .snapshot import Snapshot, SnapshotGraph, traced
from .subject import (
    Buffer,
    PlannedCall,
    Provenance,
    Refused,
    Subject,
    check_example,
    is_array,
    parameter_names,
    with_replaced_arrays,
)

__all__ = [
    "Buffer",
    "Declarations",
    "Dim",
    "Exported",
    "PlannedCall",
    "Provenance",
    "Refused",
    "Regions",
    "Snapshot",
    "SnapshotGraph",
    "Subject",
    "at_point",
    "check_example",
    "export_function",
    "is_array",
    "parameter_names",
    "point_text",
    "specs_by_input",
    "traced",
    "with_replaced_arrays",
]
