"""What IREE's report on a Vulkan device leaves out, read from Vulkan's loader."""

import ctypes
from typing import NamedTuple

from .._errors import DeviceError

_INSTANCE_CREATE_INFO = 1
# Positions in VkPhysicalDeviceFeatures.
_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}


class Limits(NamedTuple):
    binding_bytes: int
    workgroup_bytes: int
    workgroup_threads: int
    features: frozenset[str]


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = (("sType", ctypes.c_uint32), ("_unset", ctypes.c_void_p * 7))


class _Properties(ctypes.Structure):
    """VkPhysicalDeviceProperties, with its limits spelled out in place."""

    _fields_ = (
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


def _describe(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> tuple[str, Limits]:
    properties, features = _Properties(), (ctypes.c_uint32 * 55)()
    vulkan.vkGetPhysicalDeviceProperties(device, ctypes.byref(properties))
    vulkan.vkGetPhysicalDeviceFeatures(device, features)
    return properties.deviceName.decode(errors="replace"), Limits(
        properties.maxStorageBufferRange,
        properties.maxComputeSharedMemorySize,
        min(properties.maxComputeWorkGroupInvocations, properties.maxComputeWorkGroupSize[0]),
        frozenset(name for name, at in _FEATURES.items() if features[at]),
    )


def read_limits(model: str) -> Limits:
    """Those of the device with this name. Should none have it, the lowest of all devices' are safe."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError as error:
        raise DeviceError(f"Vulkan's loader does not load: {error}") from None
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(64)
    devices = (ctypes.c_void_p * count.value)()
    request = _InstanceCreateInfo(_INSTANCE_CREATE_INFO)
    if status := vulkan.vkCreateInstance(ctypes.byref(request), None, ctypes.byref(instance)):
        raise DeviceError(f"vkCreateInstance failed with {status}")
    try:
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0 or not count.value:
            raise DeviceError("Vulkan's loader lists no device")
        found = dict(_describe(vulkan, ctypes.c_void_p(it)) for it in devices[: count.value])
    finally:
        vulkan.vkDestroyInstance(instance, None)
    binding, memory, threads, features = zip(*([found[model]] if model in found else found.values()))
    return Limits(min(binding), min(memory), min(threads), frozenset.intersection(*features))
