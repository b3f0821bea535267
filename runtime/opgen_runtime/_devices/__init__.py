"""Devices, and the targets that they run."""

from .base import FEWEST_LAUNCHES, Command, Copy, Device, Dispatch, Launcher, Memory, Place, Play, Run, Runner
from .cpu import Cpu, thread_count
from .hal import runtime_version
from .openmp import Profiler, openmp_launcher
from .registry import DEVICE_NAMES, canonical_name, get_device, kernels_in, list_devices, stream_launcher_for
from .targets import KINDS, UNNAMED_ROCM_CHIPS, Target, excluded, missing_cpu_features, parse_target

__all__ = [
    "DEVICE_NAMES",
    "FEWEST_LAUNCHES",
    "KINDS",
    "UNNAMED_ROCM_CHIPS",
    "Command",
    "Copy",
    "Cpu",
    "Device",
    "Dispatch",
    "Launcher",
    "Memory",
    "Place",
    "Play",
    "Profiler",
    "Run",
    "Runner",
    "Target",
    "canonical_name",
    "excluded",
    "get_device",
    "kernels_in",
    "list_devices",
    "missing_cpu_features",
    "openmp_launcher",
    "parse_target",
    "runtime_version",
    "stream_launcher_for",
    "thread_count",
]
