"""Devices, and the targets that they run."""

from .base import Device, Memory, Runner
from .cpu import thread_count
from .gpu import Gpu
from .hal import runtime_version
from .registry import DEVICE_NAMES, canonical_name, get_device, list_devices
from .targets import KINDS, Target, missing_cpu_features, parse_target

__all__ = [
    "DEVICE_NAMES",
    "KINDS",
    "Device",
    "Gpu",
    "Memory",
    "Runner",
    "Target",
    "canonical_name",
    "get_device",
    "list_devices",
    "missing_cpu_features",
    "parse_target",
    "runtime_version",
    "thread_count",
]
