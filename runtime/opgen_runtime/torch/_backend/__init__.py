"""The back end of `torch.compile(model, backend="opgen")`. docs/torch-compile.md describes it.

AOTAutograd gives graphs of ATen operators. `rewrites` tidies them, `kinds` says which nodes `aten` can translate,
`schedule` gathers those into regions, and `program` writes the function that launches them between torch's calls.
The export of models shares the translations.
"""

from .aten import (
    LOOKUPS,
    TRANSLATIONS,
    VIEWS,
    Declined,
    Site,
    Table,
    element_type,
    is_supported,
    why_overflows,
    working_type,
)
from .decompositions import decompositions
from .entry import compile_graph
from .values import arguments_by_name, hint, hints, identity, is_mutating, is_written, origin, tensors_of, value_of

__all__ = [
    "LOOKUPS",
    "TRANSLATIONS",
    "VIEWS",
    "Declined",
    "Site",
    "Table",
    "arguments_by_name",
    "compile_graph",
    "decompositions",
    "element_type",
    "hint",
    "hints",
    "identity",
    "is_mutating",
    "is_supported",
    "is_written",
    "origin",
    "tensors_of",
    "value_of",
    "why_overflows",
    "working_type",
]
