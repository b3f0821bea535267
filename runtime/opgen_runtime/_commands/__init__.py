"""The commands that both command lines have."""

from .bundles import bench_bundle, inspect_bundle, is_bundle, verify_bundle
from .devices import show_devices
from .exit import reporting_errors, run_and_exit

__all__ = [
    "bench_bundle",
    "inspect_bundle",
    "is_bundle",
    "reporting_errors",
    "run_and_exit",
    "show_devices",
    "verify_bundle",
]
