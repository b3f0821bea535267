"""Which targets a Vulkan device gets. Other vendors' devices are played by changing what this machine's reports."""

import numpy as np
import pytest

import opgen
from conftest import usable
from opgen_runtime._devices import get_device, hal, list_devices, registry, vulkan
from opgen_runtime._devices.vulkan_limits import Limits, read_limits

FEATURES = "storageBuffer8BitAccess=yes storageBuffer16BitAccess=yes shaderInt8=yes shaderFloat16=yes"
LIMITS = Limits(2**32 - 1, 49152, 1024, frozenset({"shaderInt16", "shaderInt64", "shaderFloat64"}))


def report(vendor, size, smallest, largest, stages="0x20", operations="0xff", features=FEATURES):
    subgroup = f"size={size} operations={operations} minSubgroupSize={smallest} maxSubgroupSize={largest}"
    return {
        "vendor_id": vendor,
        "features": f"{features} subgroupSizeControl=yes",
        "subgroup": f"{subgroup} requiredSubgroupSizeStages={stages}",
    }


@pytest.mark.parametrize(
    ("facts", "threads", "chips"),
    [
        (report("0x10de", 32, 32, 32), 1024, "nvidia subgroup32"),
        (report("0x1002", 64, 32, 64), 1024, "amd subgroup32 subgroup64"),
        (report("0x1002", 64, 64, 64), 1024, "subgroup64"),
        (report("0x1002", 64, 32, 64, stages="0x0"), 1024, "subgroup64"),
        (report("0x8086", 32, 8, 32), 1024, "subgroup32 subgroup16 subgroup8"),
        (report("0x8086", 32, 8, 32), 448, "subgroup16 subgroup8"),
        (report("0x13b5", 16, 16, 16), 512, "subgroup16"),
        (report("0x10005", 8, 8, 8), 1024, "llvmpipe subgroup8"),
    ],
)
def test_targets_follow_the_subgroup_and_the_workgroup(facts, threads, chips):
    targets = vulkan.vulkan_targets(facts, LIMITS._replace(workgroup_threads=threads))
    assert [it.arch for it in targets] == chips.split()


@pytest.mark.parametrize(
    ("facts", "limits", "words"),
    [
        (report("0x13b5", 4, 4, 4), LIMITS, "subgroups of 4 to 4"),
        (report("0x13b5", 16, 16, 16), LIMITS._replace(workgroup_threads=128), "workgroups of up to 128"),
        (report("0x13b5", 16, 16, 16), LIMITS._replace(workgroup_bytes=16384), "16384 bytes"),
        (report("0x13b5", 16, 16, 16, operations="0x0f"), LIMITS, "lacks subgroup shuffles"),
        (report("0x10de", 32, 32, 32, features="shaderInt8=yes shaderFloat16=no"), LIMITS, "lacks .*shaderFloat16"),
        ({}, LIMITS, "lacks"),
    ],
)
def test_an_unfit_device_is_told_what_it_lacks(facts, limits, words):
    with pytest.raises(opgen.DeviceError, match=words):
        vulkan.vulkan_targets(facts, limits)


@pytest.fixture
def other_vendor(monkeypatch):
    """Lavapipe as a nameless driver's device without f64, which binds 4 MiB."""
    device = get_device(usable("vulkan"))
    if device.targets[0].arch != "llvmpipe":
        pytest.skip("the Vulkan device is not lavapipe")
    limits = read_limits(device.model)
    assert limits.binding_bytes >= 2**27 and limits.workgroup_threads == 1024 and "shaderFloat64" in limits.features
    facts = registry._driver("vulkan").facts(0) | {"vendor_id": "0x8086"}
    del facts["driver_info"], facts["driver"]
    monkeypatch.setattr(hal.Driver, "facts", lambda *_: facts)
    monkeypatch.setattr(hal.Driver, "open", lambda *_: device.queue)
    limits = limits._replace(binding_bytes=4 << 20, features=limits.features - {"shaderFloat64"})
    monkeypatch.setattr(vulkan, "read_limits", lambda _: limits)
    monkeypatch.setitem(registry._open, "vulkan:88", vulkan.VulkanGpu("vulkan:88", registry._driver("vulkan"), 0))
    return "vulkan:88"


def test_another_vendors_device_runs_within_its_limits(other_vendor):
    device = get_device(other_vendor)
    assert (str(device.targets[0]), device.driver) == ("vulkan:subgroup8", "Vulkan")
    x = np.float32([[-310, -311, -313]])
    np.testing.assert_allclose(opgen.softmax(x, device=other_vendor), [[0.7053845, 0.2594965, 0.03511903]], 1e-6)
    assert opgen.asarray(np.zeros(2**20, np.float32), device=other_vendor).shape == (2**20,)
    with pytest.raises(opgen.Unimplemented, match="up to 4,194,304 bytes"):
        opgen.asarray(np.zeros(2**20 + 1, np.float32), device=other_vendor)
    with pytest.raises(opgen.Unimplemented, match="lacks shaderFloat64"):
        opgen.prelu(np.zeros(4), 0.5, device=other_vendor)


def test_gpu_is_the_first_kind_that_works(gpu):
    first = next(it.name for it in list_devices()[1:] if not it.problem)
    assert get_device("gpu").name.partition(":")[0] == first.partition(":")[0]
    assert opgen.asarray(np.zeros(2, np.float32), device="GPU:0").device == get_device("gpu").name
    with pytest.raises(opgen.DeviceError, match="gpu:99 is not available"):
        get_device("gpu:99")


def test_gpu_never_means_the_cpu(monkeypatch):
    monkeypatch.setattr(registry, "_open", {})
    monkeypatch.setattr(registry, "_lost_to_fork", {"cuda", "rocm", "vulkan"})
    with pytest.raises(opgen.DeviceError, match="no CUDA, ROCm or Vulkan device"):
        get_device("gpu")
