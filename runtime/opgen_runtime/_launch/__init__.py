"""The one call path: plan a call, find its kernels, launch them."""

from .engine import Caller, Choice, Engine, KernelSource, Rule, Step, make_plan, workspace_bytes
from .foreign_call import answer

__all__ = ["Caller", "Choice", "Engine", "KernelSource", "Rule", "Step", "answer", "make_plan", "workspace_bytes"]
