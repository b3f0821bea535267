"""The chips that modules are built for, and what a schedule needs to know of them."""

import functools
import platform
import re
from collections.abc import Sequence
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from .._errors import DeviceError, InvalidArgument, check_choice, suggestion

KINDS = ("cpu", "cuda", "rocm", "vulkan")


class Target(NamedTuple):
    """Chips that run the same modules. `lanes` is a GPU's subgroup size, or a CPU's f32 vector length.

    Only a device's own targets can lack `clusters_fit`, or `matrices_fit`: the matrix instructions that not all of
    the target's devices have. That limits the choice of kernels, and changes no module.
    """

    kind: str
    arch: str
    lanes: int
    clusters_fit: bool = True
    matrices_fit: bool = True

    def __str__(self) -> str:
        return f"{self.kind}:{self.arch}"

    def as_built(self) -> "Target":
        return Target(self.kind, self.arch, self.lanes)

    def plainest(self) -> "Target":
        """As a device has it that runs only the kernels that all do."""
        return self._replace(clusters_fit=False, matrices_fit=False)

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def is_nvidia(self) -> bool:
        return self.kind == "cuda" or self.arch == "nvidia"

    @property
    def is_hopper_or_later(self) -> bool:
        return self.kind == "cuda" and int(self.arch.removeprefix("sm_")) >= _HOPPER

    @property
    def has_clusters(self) -> bool:
        """Whether workgroups can be made to run together and read each other's memory."""
        return self.is_hopper_or_later and self.clusters_fit

    @property
    def max_threads(self) -> int:
        """The largest workgroup: one subgroup must be able to combine the results of all."""
        return min(1024, self.lanes**2) if self.is_gpu else 1


_X86_V2 = ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT")
_X86_V3 = (*_X86_V2, "AVX", "AVX2", "FMA3", "F16C")
_X86_V4 = (*_X86_V3, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")

# Best first: the lanes, the features as NumPy names them, and the chips that map to the level.
_CPU_LEVELS = {
    "x86-64-v4": (
        16,
        _X86_V4,
        "skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake "
        "sapphirerapids emeraldrapids graniterapids znver4 znver5",
    ),
    "x86-64-v3": (
        8,
        _X86_V3,
        "haswell broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake sierraforest "
        "znver1 znver2 znver3",
    ),
    "x86-64-v2": (4, _X86_V2, "nehalem westmere sandybridge ivybridge goldmont tremont"),
    "aarch64": (
        4,
        ("ASIMD",),
        "arm64 armv8-a neon cortex-a72 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 "
        "grace apple-m1 apple-m2 apple-m3 apple-m4",
    ),
}
_CUDA_CHIPS = {"a100": 80, "a10": 86, "l4": 89, "l40": 89, "h100": 90, "h200": 90, "b200": 100}
_OLDEST_CUDA = 80
_HOPPER = 90  # No later chip runs its `wgmma`.
_ROCM_CHIPS = {"mi210": "gfx90a", "mi250": "gfx90a", "mi300x": "gfx942", "mi325x": "gfx942", "mi355x": "gfx950"}
# IREE has no names for these, so their modules spell the target out.
UNNAMED_ROCM_CHIPS = ("gfx1030", "gfx1102", "gfx1152")
_ROCM_LANES = {
    **dict.fromkeys(("gfx908", "gfx90a", "gfx942", "gfx950"), 64),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201", "gfx1250"), 32),
    **dict.fromkeys(UNNAMED_ROCM_CHIPS, 32),
}
# For any vendor's device that has the subgroup size; best first.
PORTABLE_VULKAN = {"subgroup32": 32, "subgroup64": 64, "subgroup16": 16, "subgroup8": 8}
_VULKAN_LANES = {"llvmpipe": 8, "nvidia": 32, "amd": 32, **PORTABLE_VULKAN}
_VULKAN_CHIPS = {
    "lavapipe": "llvmpipe",
    **dict.fromkeys(("turing", "ampere", "ada", "hopper", "blackwell", *_CUDA_CHIPS), "nvidia"),
    **dict.fromkeys(("rdna2", "rdna3", "rdna4"), "amd"),
}


def missing_cpu_features(target: Target) -> list[str]:
    """What this processor lacks to run a CPU target's code."""
    return [feature for feature in _CPU_LEVELS[target.arch][1] if not __cpu_features__.get(feature)]


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """The CPU targets that run here, best first."""
    levels = (Target("cpu", arch, lanes) for arch, (lanes, _, _) in _CPU_LEVELS.items())
    targets = tuple(target for target in levels if not missing_cpu_features(target))
    if not targets:
        raise DeviceError(f"this {platform.machine()} processor is neither x86-64-v2 or later nor aarch64")
    return targets


def cuda_targets(capability: int) -> tuple[Target, ...]:
    """The targets that a GPU of this compute capability runs, best first: its driver translates older PTX."""
    return tuple(
        Target("cuda", f"sm_{older}", 32, matrices_fit=older != _HOPPER or capability == _HOPPER)
        for older in range(capability, _OLDEST_CUDA - 1, -1)
    )


def for_cuda_driver(targets: tuple[Target, ...], version: str | None) -> tuple[Target, ...]:
    """The targets in the order of choice. Kernels for the newer chips may hold PTX that CUDA reads from 12.1 on."""
    is_old = version is not None and [*map(int, version.split(".")[:2])] < [12, 1]
    return (targets[-1], *targets[:-1]) if is_old else targets


def _excluded_of(kind: str, chips: Sequence[str]) -> str:
    if kind == "cpu":
        oldest = [arch for arch in _CPU_LEVELS if arch in chips and arch.startswith("x86")][-1:]
        needs = {"x86-64-v4": "AVX-512", "x86-64-v3": "AVX2", "x86-64-v2": "SSE4.2"}
        x86 = f"x86 processors without {needs[oldest[0]]}" if oldest else "x86 processors"
        return x86 if "aarch64" in chips else f"Arm processors and {x86}"
    if kind == "cuda":
        return f"CUDA devices older than sm_{min(int(chip[3:]) for chip in chips)}"
    return f"{'ROCm' if kind == 'rocm' else 'Vulkan'} devices other than {', '.join(chips)}"


def excluded(targets: Sequence[Target]) -> list[str]:
    """In words, the devices that run none of these targets."""
    chips = {kind: [it.arch for it in targets if it.kind == kind] for kind in KINDS}
    absent = [kind for kind in KINDS if not chips[kind]]
    others = [f"every device of the kind{'s' * (len(absent) > 1)} {', '.join(absent)}"] * bool(absent)
    return [_excluded_of(kind, chips[kind]) for kind in KINDS if chips[kind]] + others


def _cpu(chip: str) -> Target:
    if chip in ("", "host"):
        return host_targets()[0]
    levels = {name: arch for arch, (_, _, chips) in _CPU_LEVELS.items() for name in (arch, *chips.split())}
    arch = levels[check_choice("CPU", chip, levels)]
    return Target("cpu", arch, _CPU_LEVELS[arch][0])


def _cuda(chip: str) -> Target:
    match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", chip)
    if not match and chip not in _CUDA_CHIPS:
        raise InvalidArgument(f"unknown CUDA chip {chip!r}; give its compute capability, as in cuda:sm_90")
    targets = cuda_targets(int(match[1]) if match else _CUDA_CHIPS[chip])
    if not targets:
        raise InvalidArgument(f"cuda:{chip} is too old: opgen needs sm_{_OLDEST_CUDA} or later")
    return targets[0]


def _rocm(chip: str) -> Target:
    # No likely spelling is offered: a chip does not run the code of its neighbour in name.
    if (arch := _ROCM_CHIPS.get(chip, chip)) not in _ROCM_LANES:
        raise InvalidArgument(
            f"unknown AMD chip {chip!r}; opgen compiles for {', '.join(sorted(_ROCM_LANES))}, "
            "and others may run through Vulkan"
        )
    return Target("rocm", arch, _ROCM_LANES[arch])


def _vulkan(chip: str) -> Target:
    arch = check_choice("Vulkan chip", _VULKAN_CHIPS.get(chip, chip), _VULKAN_LANES)
    return Target("vulkan", arch, _VULKAN_LANES[arch])


def parse_target(name: str) -> Target:
    """Read a name such as `cuda:sm_90`. Plain `cpu` is this host; a GPU needs its chip named."""
    kind, _, chip = str(name).strip().lower().partition(":")
    if kind not in KINDS:
        raise InvalidArgument(f"unknown target {name!r}; {suggestion(kind, KINDS)}")
    return {"cpu": _cpu, "cuda": _cuda, "rocm": _rocm, "vulkan": _vulkan}[kind](chip)
