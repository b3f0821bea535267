"""The commands that both command lines have."""

from .arguments import output_path, parse_settings, shield_numbers
from .bundles import bench_bundle, inspect_bundle, is_bundle, verify_bundle
from .devices import show_devices
from .exit import run_and_exit
from .run import run_on_files

__all__ = [
    "bench_bundle",
    "inspect_bundle",
    "is_bundle",
    "output_path",
    "parse_settings",
    "run_and_exit",
    "run_on_files",
    "shield_numbers",
    "show_devices",
    "verify_bundle",
]
