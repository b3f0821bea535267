"""Devices, and the targets that they run."""

from .base import Device, Launcher, Memory, Runner
from .cpu import thread_count
from .gpu import Gpu
from .hal import runtime_version
from .openmp import making_room
from .registry import DEVICE_NAMES, canonical_name, get_device, list_devices
from .stream_launcher import StreamLauncher
from .targets import KINDS, Target, excluded, missing_cpu_features, parse_target

__all__ = [
    "DEVICE_NAMES",
    "KINDS",
    "Device",
    "Gpu",
    "Launcher",
    "Memory",
    "Runner",
    "StreamLauncher",
    "Target",
    "canonical_name",
    "excluded",
    "get_device",
    "list_devices",
    "making_room",
    "missing_cpu_features",
    "parse_target",
    "runtime_version",
    "thread_count",
]
