"""The names of targets and devices, and how many kernels a target needs."""

import numpy as np
import pytest
import tomli_w

import opgen
from opgen._jit.cache import cached_module
from opgen._jit.compiler import Compiler, resolve_target
from opgen._jit.forms import sources
from opgen.compile import compile_module, target_flags
from opgen_runtime._bundle import Archive, BundleSource
from opgen_runtime._devices import get_device
from opgen_runtime._devices import targets as _targets
from opgen_runtime._devices.executables import read_exports
from opgen_runtime._devices.targets import cuda_targets, for_cuda_driver, host_targets, parse_target
from opgen_runtime._ops.cases import Case
from opgen_runtime._schedule.geometry import geometry_of

X = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("name", "canonical", "lanes"),
    [
        ("cpu:x86-64-v3", "cpu:x86-64-v3", 8),
        ("cpu:znver4", "cpu:x86-64-v4", 16),
        ("cpu:apple-m2", "cpu:aarch64", 4),
        ("cuda:sm_90", "cuda:sm_90", 32),
        ("cuda:sm_90a", "cuda:sm_90", 32),
        (" CUDA:H100 ", "cuda:sm_90", 32),
        ("rocm:mi300x", "rocm:gfx942", 64),
        ("rocm:gfx1100", "rocm:gfx1100", 32),
        ("rocm:gfx1150", "rocm:gfx1150", 32),
        ("vulkan:lavapipe", "vulkan:llvmpipe", 8),
        ("vulkan:ampere", "vulkan:nvidia", 32),
    ],
)
def test_target_names(name, canonical, lanes):
    target = parse_target(name)
    assert (str(target), target.lanes) == (canonical, lanes)
    assert parse_target(canonical) == target


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("metal", "unknown target 'metal'"),
        ("cpu:znvre4", "did you mean 'znver4'"),
        ("cuda:90", "as in cuda:sm_90"),
        ("cuda:sm_70", "too old"),
        ("rocm:gfx9999", "unknown AMD chip"),
        ("rocm:gfx1031", "opgen compiles for gfx1030, .* through Vulkan"),
        ("vulkan:llvmpipe --other-flag", "unknown Vulkan chip"),
    ],
)
def test_bad_target_names(name, words):
    with pytest.raises(opgen.InvalidArgument, match=words):
        parse_target(name)


@pytest.mark.parametrize(("version", "first"), [("11.8", 80), ("12.0", 80), ("12.1", 90), ("12.10", 90), (None, 90)])
def test_an_old_driver_gets_old_ptx_and_still_takes_any_bundle(version, first):
    targets = for_cuda_driver(cuda_targets(90), version)
    assert targets[0].arch == f"sm_{first}" and sorted(targets) == sorted(cuda_targets(90))


def test_chips_that_iree_rejects_get_older_ptx():
    assert parse_target("cuda:sm_80") in cuda_targets(90) and parse_target("cuda:sm_90") not in cuda_targets(89)
    for name in ("cuda:sm_90", "cuda:sm_100"):
        assert "--iree-cuda-target=sm_80" in target_flags(parse_target(name))


@pytest.mark.slow_cases(but="gfx1030")
@pytest.mark.parametrize("chip", _targets.UNNAMED_ROCM_CHIPS)
def test_amd_chips_that_iree_has_no_name_for_get_their_own_code(chip):
    case, target = (
        Case.from_entry({"op": "softmax", "shape": [64, 4096], "dtype": "bf16"}),
        parse_target(f"rocm:{chip}"),
    )
    (export,) = read_exports(cached_module(*sources(case, "scheduled", target)))
    assert f"-{chip}".encode() in export.image and b".wavefront_size\x20" in export.image
    with pytest.raises(opgen.Unimplemented, match="no full target"):
        sources(case, "linalg", target)


def test_a_device_without_room_for_a_cluster_gets_other_kernels(tmp_path):
    entry, whole = {"op": "softmax", "shape": [512, 131072]}, parse_target("cuda:sm_90")
    (tmp_path / "ops.toml").write_text(tomli_w.dumps({"targets": [str(whole)], "kernel": [entry]}))
    opgen.build(tmp_path / "ops.toml", tmp_path / "ops.opgen")
    (problem,), part = Case.from_entry(entry).planned()[0].problems, whole._replace(clusters_fit=False)
    for source in (Compiler(), BundleSource(Archive(tmp_path / "ops.opgen"))):
        large, small = (source.choose(problem, geometry_of(problem), [it]) for it in (whole, part))
        assert large.kernel.schedule.cluster > 1 and small.kernel.schedule.cluster == 1
        assert b"cluster" not in read_exports(source.module(small.kernel, small.target))[0].image


def test_a_bare_kind_means_this_machines_chip(device):
    assert resolve_target(device) == get_device(device).targets[0]


def test_a_cpu_is_offered_only_the_levels_that_it_has(monkeypatch):
    features = dict.fromkeys(("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT", "AVX", "AVX2", "F16C"), True)
    monkeypatch.setattr(_targets, "__cpu_features__", features)
    assert [str(it) for it in host_targets.__wrapped__()] == ["cpu:x86-64-v2"]
    assert _targets.missing_cpu_features(parse_target("cpu:haswell")) == ["FMA3"]


def test_spellings_of_a_device_are_one_device(device):
    assert get_device(device) is get_device(f"{device}:0") is get_device(device.upper())


@pytest.mark.parametrize("name", ["cpu:1", "cuda:99", "rocm:99", "vulkan:99"])
def test_a_missing_device_is_named(name):
    with pytest.raises(opgen.DeviceError, match=f"{name} is not available"):
        opgen.softmax(X, device=name)


@pytest.mark.parametrize("name", ["tpu", "cuda:sm_90", "cuda:-1", "", 0])
def test_bad_device_names(name):
    with pytest.raises(opgen.InvalidArgument, match="unknown device"):
        opgen.softmax(X, device=name)


def test_tensors_on_different_devices_are_refused(gpu):
    with pytest.raises(opgen.InvalidArgument, match="different devices"):
        opgen.prelu(opgen.asarray(X), opgen.asarray(X, device=gpu))


def random_shapes(rank, count):
    """From one element to 2^26, in all proportions, with many extents that vectors divide."""
    random = np.random.default_rng(rank)
    for _ in range(count):
        extents = np.rint(2 ** (random.uniform(0, 26) * random.dirichlet(np.ones(rank))))
        steps = random.choice([1, 1, 1, 2, 8, 64], rank)
        yield [int(extent // step * step or extent) for extent, step in zip(extents, steps)]


@pytest.mark.slow_cases(but="softmax-f32|prelu_backward")
@pytest.mark.parametrize(
    ("op", "dtype", "rank"),
    [
        ("softmax", "f32", 2),
        ("softmax", "bf16", 4),
        ("softmax_backward", "bf16", 2),
        ("log_softmax_backward", "f16", 3),
        ("prelu", "f32", 4),
        ("prelu_backward", "bf16", 4),
        ("soft_margin_loss", "f32", 2),
        ("argmax", "s8", 3),
    ],
)
def test_a_thousand_shapes_need_at_most_thirty_kernels(op, dtype, rank):
    """The axis varies too."""
    source, problems = Compiler(), []
    for number, shape in enumerate(random_shapes(rank, 1000)):
        axis = {"axis": number % rank} if "max" in op else {}
        problems += Case.from_entry({"op": op, "shape": shape, "dtype": dtype, **axis}).planned()[0].problems
    geometries = [geometry_of(problem) for problem in problems]
    counts = {
        name: len({source.choose(*it, [parse_target(name)]).kernel for it in zip(problems, geometries)})
        for name in ("cpu:x86-64-v3", "cuda:sm_90", "rocm:gfx942", "vulkan:llvmpipe", "vulkan:nvidia")
    }
    assert max(counts.values()) <= 30, counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(f"rocm:{it}" for it in _targets._ROCM_LANES), *(f"vulkan:{it}" for it in _targets._VULKAN_LANES)]
)
def test_every_listed_chip_compiles(name):
    case = Case.from_entry({"op": "softmax", "shape": [64, 4096], "dtype": "bf16"})
    assert all(compile_module(it) for it in sources(case, "scheduled", parse_target(name)))
