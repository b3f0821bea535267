"""From a call to a program: its plan, the kernels of its problems, and the buffers of its temporaries."""

from .engine import Caller, Engine
from .steps import Choice, KernelSource, Rule, Scheduled, alternative_of, make_plan
from .variants import stored_view, variant_of

__all__ = [
    "Caller",
    "Choice",
    "Engine",
    "KernelSource",
    "Rule",
    "Scheduled",
    "alternative_of",
    "make_plan",
    "stored_view",
    "variant_of",
]
