"""From a kernel's description to MLIR. Python decides what to emit; the templates say how it is spelled."""

from .plain.linalg import linalg_form
from .plain.ports import Port
from .plain.stablehlo import stablehlo_form
from .plain.statement import Statement
from .plain.top_k import TopKStatement, top_k_form
from .render import render
from .scheduled import scheduled_form

__all__ = [
    "Port",
    "Statement",
    "TopKStatement",
    "linalg_form",
    "render",
    "scheduled_form",
    "stablehlo_form",
    "top_k_form",
]
