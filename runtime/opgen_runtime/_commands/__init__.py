"""The commands that both command lines have. Importing this imports no planner, which a program does without."""

from .arguments import output_path, parse_settings, shield_numbers
from .devices import show_devices
from .exit import run_and_exit
from .outline import result_names
from .run_program import run_bundled
from .subjects import bench_subject, inspect_subject, is_bundle, run_operator, verify_subject

__all__ = [
    "bench_subject",
    "inspect_subject",
    "is_bundle",
    "output_path",
    "parse_settings",
    "result_names",
    "run_and_exit",
    "run_bundled",
    "run_operator",
    "shield_numbers",
    "show_devices",
    "verify_subject",
]
