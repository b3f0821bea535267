"""The scenarios of scenarios.c, under the sanitizers. CUDA and ROCm are the mock's, which runs the CPU's kernels."""

import functools

import numpy as np
import pytest
from from_c import FOLDER, MOCK, compile_with, emit_disguised, needs, run

import opgen
from opgen import Dim
from opgen._c import emit_c
from opgen_runtime._devices import get_device

pytestmark = [needs("gcc"), pytest.mark.slow]

TABLE = np.arange(640, dtype=np.float32).reshape(10, 64)
COUNTED = [f"-D{it}=counted_{it}" for it in ("malloc", "calloc", "realloc", "aligned_alloc")]
SANITIZERS = {"address": "-fsanitize=address,undefined", "thread": "-fsanitize=thread"}
ON_ANY_DEVICE = ["results", "bad_arguments", "bad_index", "repeated_calls", "too_little_memory", "threads"]
MOCKS = {"nvidia": "cuda:1", "amd": "rocm:1"}


def deep(x):
    for _ in range(5):
        x = x - x.mean(0)
        x = x * (x * x).mean(1, keepdims=True) ** -0.5
    return x


def polynomials(x):
    """So many numbers go in a table."""
    return functools.reduce(lambda total, n: total * x + 1 / n, range(3, 73), x), x + 1


def embedding(table):
    return opgen.export(
        lambda ids: opgen.fuse(lambda a, b: a[b])(table, ids), (np.zeros(3, np.int64),), **open_axes("tokens")
    )


def open_axes(*dims):
    dims = [Dim(it, min=1, max=4096) if isinstance(it, str) else it for it in dims]
    return {"dynamic_shapes": (dict(enumerate(dims)),), "variants": {"cpu": 0, "vulkan": 0}}


def write_weights_that_are_wrong(folder):
    good = (folder / "out/ops.safetensors").read_bytes()
    flipped = good[:-1] + bytes([good[-1] ^ 1])
    files = {"empty": b"", "header": good[:20], "short": good[:-1], "long": good + b"\0", "flipped": flipped}
    for name, data in (files | {"text": b"version https://git-lfs.github.com/spec/v1"}).items():
        (folder / name).write_bytes(data)
    emit_c(opgen.save({"embed": embedding(TABLE + 1)}, folder / "other.opgen", ["cpu"]), folder / "other", prefix="ops")


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    @functools.cache
    def emitted(targets):
        folder, x = tmp_path_factory.mktemp("scenarios"), np.ones((4, 64), np.float32)
        programs = {
            "softmax": opgen.export(opgen.softmax, (x,), **open_axes(Dim("rows"), Dim("columns", min=1))),
            "embed": embedding(TABLE),
            "deep": opgen.export(deep, (x,), **open_axes(Dim("rows", min=2, max=8192))),
            "polynomials": opgen.export(polynomials, (x[0],), **open_axes("n")),
        }
        emit_disguised(opgen.save(programs, folder / "ops.opgen", targets), folder / "out")
        assert "USES_TABLE" in (folder / "out/ops-tables.c").read_text()
        write_weights_that_are_wrong(folder)
        return folder

    @functools.cache
    def built(targets, compiler, sanitizer):
        folder = emitted(targets)
        flags = [*COUNTED, "-g", SANITIZERS[sanitizer], "-fno-sanitize-recover=all", FOLDER / "scenarios.c", *MOCK]
        return compile_with(folder / "out", folder / f"{compiler}-{sanitizer}", *flags, compiler=compiler)

    def play(name, device, compiler="gcc", sanitizer="address", **environment):
        targets = ("cpu", str(get_device(device).targets[0])) if device == "vulkan" else ("cpu",)
        program = built(targets, compiler, sanitizer)
        return run(
            "env", "-C", program.parent, program, name, MOCKS.get(device, device), "out/ops.safetensors", **environment
        )

    return play


@pytest.mark.parametrize("device", ["cpu", *MOCKS])
@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_a_scenario(scenario, name, device):
    assert not scenario(name, device)


@pytest.mark.parametrize(
    "name, device",
    [("bad_devices", "cpu"), ("bad_weights", "cpu"), ("forking", "cpu"), *(("streams", it) for it in MOCKS)],
)
def test_a_scenario_of_one_device(scenario, name, device):
    assert not scenario(name, device)


@pytest.mark.parametrize("device", ["cpu", *MOCKS])
@pytest.mark.parametrize("name", ["threads", "repeated_calls"])
def test_no_threads_race(scenario, name, device):
    assert not scenario(name, device, sanitizer="thread")


@needs("clang")
@pytest.mark.parametrize("device", ["cpu", "nvidia"])
@pytest.mark.parametrize("name", ON_ANY_DEVICE[:4])
def test_clangs_sanitizers_find_nothing_either(scenario, name, device):
    assert not scenario(name, device, compiler="clang")


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_a_scenario_on_vulkan(scenario, name, device, tmp_path):
    assert not scenario(name, device, XDG_RUNTIME_DIR=str(tmp_path))


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
def test_vulkan_without_a_driver_says_so(scenario, device):
    with pytest.raises(AssertionError, match=r"vulkan:0 is not available: starting Vulkan .*no driver is installed"):
        scenario("results", device, VK_ICD_FILENAMES="absent.json", VK_DRIVER_FILES="absent.json")


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
@pytest.mark.parametrize("name", ["results", "bad_index", "repeated_calls"])
def test_vulkans_validation_finds_no_wrong_call_and_no_missing_barrier(scenario, name, device, tmp_path):
    """The layer leaks, and objects to details of IREE's SPIR-V that drivers accept."""
    environment = {
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
        "VK_LAYER_DISABLES": "VK_VALIDATION_FEATURE_DISABLE_SHADERS_EXT",
        "ASAN_OPTIONS": "detect_leaks=0",
        "XDG_RUNTIME_DIR": str(tmp_path),
    }
    if 'layer "VK_LAYER_KHRONOS_validation"' not in scenario(
        "bad_index", device, VK_LOADER_DEBUG="layer", **environment
    ):
        pytest.skip("Khronos's validation layer is not installed")
    assert not scenario(name, device, **environment)
