"""Compiling on first use: the cache, the tuning file and the three forms."""

from . import cache
from .alternatives import candidates
from .cache import cache_directory, cached_module, lookup, size_limit
from .compiler import Compiler, compiler_count, in_parallel, kernel_source, operators, resolve_target
from .forms import FORMS, modules, operators_for, sources
from .tuning_file import problem_key, read_entries, save_choice, tuning_path

__all__ = [
    "FORMS",
    "Compiler",
    "cache",
    "cache_directory",
    "cached_module",
    "candidates",
    "compiler_count",
    "in_parallel",
    "kernel_source",
    "lookup",
    "modules",
    "operators",
    "operators_for",
    "problem_key",
    "read_entries",
    "resolve_target",
    "save_choice",
    "size_limit",
    "sources",
    "tuning_path",
]
