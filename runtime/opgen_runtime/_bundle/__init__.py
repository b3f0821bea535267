"""Reading, running, inspecting and verifying bundles. docs/formats.md describes the file."""

from .archive import Archive
from .calls import entry_of_call
from .describe import entry_text, formula_text, schedule_text, toml_value
from .fitting import likeness, why_unusable
from .inspection import contents, listing, numbered_kernels, summary
from .operators import Bundle, device_for, load
from .records import (
    CASES,
    FORMAT,
    MANIFEST,
    MANIFEST_CHECKSUM,
    MAX_BUNDLE_BYTES,
    MAX_JSON_BYTES,
    MAX_KERNELS,
    Entry,
    Stored,
    checksum,
    formula_key,
    kernels_member,
    module_member,
    problem_key,
    read_problem,
    seal,
    write_formula,
    write_kernel,
    write_problem,
)
from .source import BundleSource, usable_targets

__all__ = [
    "CASES",
    "FORMAT",
    "MANIFEST",
    "MANIFEST_CHECKSUM",
    "MAX_BUNDLE_BYTES",
    "MAX_JSON_BYTES",
    "MAX_KERNELS",
    "Archive",
    "Bundle",
    "BundleSource",
    "Entry",
    "Stored",
    "checksum",
    "contents",
    "device_for",
    "entry_of_call",
    "entry_text",
    "formula_key",
    "formula_text",
    "kernels_member",
    "likeness",
    "listing",
    "load",
    "module_member",
    "numbered_kernels",
    "problem_key",
    "read_problem",
    "schedule_text",
    "seal",
    "summary",
    "toml_value",
    "usable_targets",
    "why_unusable",
    "write_formula",
    "write_kernel",
    "write_problem",
]
