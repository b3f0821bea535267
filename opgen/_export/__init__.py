"""From a function and an example to a program for every extent: regions of one plan each, and their steps' kernels."""

from .dims import Dim
from .exported import Exported, export
from .regions import point_text
from .snapshot import Snapshot, SnapshotGraph, traced

__all__ = ["Dim", "Exported", "Snapshot", "SnapshotGraph", "export", "point_text", "traced"]
