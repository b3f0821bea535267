"""What IREE's report on a Vulkan device leaves out, read from Vulkan's loader."""

import ctypes
from typing import NamedTuple

from .._errors import DeviceError

_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _FLOAT_CONTROLS = 0, 1, 1000059001, 1000197000
_DEVICE_LOCAL = 1
_VERSION_1_2 = 1 << 22 | 2 << 12
# For each VkShaderFloatControlsIndependence, the widths of floats that can only be set together.
_TIED_WIDTHS = (({32}, {16, 64}), ({16}, {32}, {64}), ({16, 32, 64},))
# Positions in VkPhysicalDeviceFeatures.
_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}


class Limits(NamedTuple):
    binding_bytes: int
    workgroup_bytes: int
    workgroup_threads: int
    features: frozenset[str]
    # Of the floats whose subnormals it keeps when asked to.
    subnormal_widths: frozenset[int] = frozenset()
    memory_bytes: int = 0


class _ApplicationInfo(ctypes.Structure):
    _fields_ = (
        ("sType", ctypes.c_uint32),
        ("_application", ctypes.c_void_p * 3),
        ("pEngineName", ctypes.c_char_p),
        ("engineVersion", ctypes.c_uint32),
        ("apiVersion", ctypes.c_uint32),
    )


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        ("sType", ctypes.c_uint32),
        ("_flags", ctypes.c_void_p * 2),
        ("pApplicationInfo", ctypes.POINTER(_ApplicationInfo)),
        ("_unset", ctypes.c_void_p * 4),
    )


class _FloatControls(ctypes.Structure):
    _fields_ = (
        ("sType", ctypes.c_uint32),
        ("pNext", ctypes.c_void_p),
        ("denormBehaviorIndependence", ctypes.c_uint32),
        ("_others", ctypes.c_uint32 * 4),
        ("shaderDenormPreserve", ctypes.c_uint32 * 3),
        ("_rest", ctypes.c_uint32 * 9),
    )


class _Properties(ctypes.Structure):
    """VkPhysicalDeviceProperties2, with its properties and their limits spelled out in place."""

    _fields_ = (
        ("sType", ctypes.c_uint32),
        ("pNext", ctypes.POINTER(_FloatControls)),
        ("_identity", ctypes.c_uint32 * 5),
        ("deviceName", ctypes.c_char * 256),
        ("_cache", ctypes.c_uint8 * 20),
        ("_images", ctypes.c_uint32 * 7),
        ("maxStorageBufferRange", ctypes.c_uint32),
        ("_graphics", ctypes.c_uint32 * 46),
        ("maxComputeSharedMemorySize", ctypes.c_uint32),
        ("maxComputeWorkGroupCount", ctypes.c_uint32 * 3),
        ("maxComputeWorkGroupInvocations", ctypes.c_uint32),
        ("maxComputeWorkGroupSize", ctypes.c_uint32 * 3),
        ("_rest", ctypes.c_uint64 * 64),
    )


class _Heap(ctypes.Structure):
    _fields_ = (("size", ctypes.c_uint64), ("flags", ctypes.c_uint32))


class _MemoryProperties(ctypes.Structure):
    _fields_ = (("_types", ctypes.c_uint32 * 65), ("memoryHeapCount", ctypes.c_uint32), ("memoryHeaps", _Heap * 16))


def preservable_widths(independence: int, able: set[int]) -> frozenset[int]:
    return frozenset(width for tied in _TIED_WIDTHS[independence] if tied <= able for width in tied)


def _describe(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> tuple[str, Limits]:
    controls, features = _FloatControls(_FLOAT_CONTROLS), (ctypes.c_uint32 * 55)()
    properties = _Properties(_PROPERTIES_2, ctypes.pointer(controls))
    vulkan.vkGetPhysicalDeviceProperties2(device, ctypes.byref(properties))
    vulkan.vkGetPhysicalDeviceFeatures(device, features)
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, ctypes.byref(memory := _MemoryProperties()))
    able = {width for width, can in zip((16, 32, 64), controls.shaderDenormPreserve) if can}
    return properties.deviceName.decode(errors="replace"), Limits(
        properties.maxStorageBufferRange,
        properties.maxComputeSharedMemorySize,
        min(properties.maxComputeWorkGroupInvocations, properties.maxComputeWorkGroupSize[0]),
        frozenset(name for name, at in _FEATURES.items() if features[at]),
        preservable_widths(controls.denormBehaviorIndependence, able),
        sum(it.size for it in memory.memoryHeaps[: memory.memoryHeapCount] if it.flags & _DEVICE_LOCAL),
    )


def read_limits(model: str) -> Limits:
    """Those of the device with this name. Should none have it, the lowest of all devices' are safe."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError as error:
        raise DeviceError(f"Vulkan's loader does not load: {error}") from None
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(64)
    devices = (ctypes.c_void_p * count.value)()
    application = _ApplicationInfo(_APPLICATION_INFO, apiVersion=_VERSION_1_2)
    request = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, pApplicationInfo=ctypes.pointer(application))
    if status := vulkan.vkCreateInstance(ctypes.byref(request), None, ctypes.byref(instance)):
        raise DeviceError(f"vkCreateInstance failed with {status}")
    try:
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0 or not count.value:
            raise DeviceError("Vulkan's loader lists no device")
        found = dict(_describe(vulkan, ctypes.c_void_p(it)) for it in devices[: count.value])
    finally:
        vulkan.vkDestroyInstance(instance, None)
    columns = zip(*([found[model]] if model in found else found.values()))
    return Limits._make(frozenset.intersection(*it) if type(it[0]) is frozenset else min(it) for it in columns)
