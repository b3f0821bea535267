"""Reading, running, inspecting and verifying bundles. docs/formats.md describes the file."""

from .archive import Archive
from .calls import entry_of_call
from .describe import entry_text, formula_text, schedule_text, toml_value
from .fitting import likeness, why_unusable
from .inspection import contents, listing, numbered_kernels, summary
from .operators import BundledOperators
from .records import (
    CASES,
    MAX_KERNELS,
    Entry,
    Stored,
    formula_key,
    kernels_member,
    problem_key,
    read_problem,
    write_formula,
    write_kernel,
    write_problem,
)
from .source import BundleSource

__all__ = [
    "CASES",
    "MAX_KERNELS",
    "Archive",
    "BundleSource",
    "BundledOperators",
    "Entry",
    "Stored",
    "contents",
    "entry_of_call",
    "entry_text",
    "formula_key",
    "formula_text",
    "kernels_member",
    "likeness",
    "listing",
    "numbered_kernels",
    "problem_key",
    "read_problem",
    "schedule_text",
    "summary",
    "toml_value",
    "why_unusable",
    "write_formula",
    "write_kernel",
    "write_problem",
]
