"""The one call path: plan a call, find its kernels, launch them."""

from .engine import Caller, Engine
from .foreign_call import answer
from .library_call import BoundCall
from .steps import Choice, KernelSource, Rule, Step, make_plan, workspace_bytes

__all__ = [
    "BoundCall",
    "Caller",
    "Choice",
    "Engine",
    "KernelSource",
    "Rule",
    "Step",
    "answer",
    "make_plan",
    "workspace_bytes",
]
