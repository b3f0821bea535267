"""The scheduled form: a module with the kernel's dispatches and a `main` that launches them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from opgen_runtime._arrays import FLOAT8S
from opgen_runtime._devices import UNNAMED_ROCM_CHIPS, Target
from opgen_runtime._problems import WRITTEN, KernelKind, name_of, traits_of
from opgen_runtime._program import scalar_words
from opgen_runtime._schedule import FRAGMENTS, Kernel, atomic_width, parameter_names, uses_table, word_count

from .._lower import Arithmetic, Value, bits_type, constant, float8_chip, widen
from .accumulating_nest import CpuAccumulating, GpuAccumulating
from .addressing import Buffer
from .attention import Attention, attention_dispatch
from .band_nest import BandNest
from .bounded_nest import BoundedNest
from .cpu_nest import CpuNest
from .crossed_nest import CpuCrossedColumns, GpuCrossedColumns
from .crosswise_nest import CrosswiseMap, CrosswiseNest
from .flat_nest import FlatNest
from .folded_nest import FoldedNest, FoldMergingNest
from .gpu_band_nest import GpuBandNest
from .gpu_nest import GpuNest
from .interleaved_nest import InterleavedNest
from .listing import Listing, Operation
from .merging_nest import MergingNest
from .nest import Nest, Stage
from .occupancy import groups_per_multiprocessor
from .periodic_nest import PeriodicNest
from .products import CpuDots, CpuPanels, DirectProduct, Product, StagedProduct
from .render import render
from .scan_nest import CpuScan, GpuScan
from .staged_nest import StagedNest
from .stash_nest import StashNest
from .statements import Effect
from .tally_nest import TallyNest
from .tiled_nest import CpuTiles, GpuTiles
from .top_k_nest import CpuTopK, GpuTopK
from .tuples_nest import BandsOfTuples, CpuTuples, GpuTuples

_DEVICES = {"cpu": "local", "cuda": "cuda", "rocm": "hip", "vulkan": "vulkan"}
_HOPPER_CHIP = ("sm_90", "ptx81")
_WGMMA_CHIP = ("sm_90a", "ptx81")
# By the kind of kernel, and whether it is for a GPU.
_OWN_NESTS: dict[tuple[KernelKind, bool], Callable[[Kernel, Target, Arithmetic, Stage], Nest]] = {
    ("scan", False): CpuScan,
    ("scan", True): GpuScan,
    ("top_k", False): CpuTopK,
    ("top_k", True): GpuTopK,
}


class Dispatch(NamedTuple):
    name: str
    operations: list[Operation]


class _Parameters:
    """Reads run-time numbers from push constants, or from the table if there is one."""

    def __init__(self, kernel: Kernel, target: Target, table: Buffer | None) -> None:
        self._kernel, self._target, self._table = kernel, target, table
        index = ("s" if not target.is_gpu else "u") + ("64" if kernel.wide else "32")
        self.types = dict.fromkeys(parameter_names(kernel), index) | dict(kernel.formula.scalars)
        self.words = [f"{name}{half}" for name, type in self.types.items() for half in self._halves(type)]

    @staticmethod
    def _halves(type: str) -> tuple[str, ...]:
        return ("_low", "_high") if scalar_words(type) == 2 else ("",)

    def _word(self, name: str) -> Value:
        number = self.words.index(name)
        if self._table is None:
            return Value("push_constant", (), "u32", (number + 1, name))
        space = ", #hal.descriptor_type<storage_buffer>" * self._target.is_gpu
        memory = Value("binding", (), f"memref<?xi32{space}>", self._table)
        return Value("load", (memory, Value("index", (constant(number, "u32"),), "index")), "u32")

    def resolve(self, leaf: Value) -> Value | None:
        if leaf.op != "parameter":
            return None
        if leaf.attr == "first_group":
            return Value("push_constant", (), "u32", (0, leaf.attr)).to(leaf.type)
        type = self.types[leaf.attr]
        bits, *high = (self._word(leaf.attr + half).to(bits_type(type)) for half in self._halves(type))
        return widen(bits | high[0] << 32 if high else bits, type).to(leaf.type)


def _nest(kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> Nest | Product:
    if kernel.tiling:
        on_a_cpu = CpuDots if FRAGMENTS[kernel.tiling.fragment].instruction == "dots" else CpuPanels
        on_a_gpu = StagedProduct if kernel.tiling.tile.stages else DirectProduct
        return (on_a_gpu if target.is_gpu else on_a_cpu)(kernel, target, arithmetic, stage)
    if own := _OWN_NESTS.get((traits_of(kernel.formula).kind, target.is_gpu)):
        return own(kernel, target, arithmetic, stage)
    if kernel.formula.accumulates:
        return (GpuAccumulating if target.is_gpu else CpuAccumulating)(kernel, target, arithmetic, stage)
    if kernel.schedule.folded:
        sweeps = stage == "partial" or (stage == "finish" and kernel.schedule.merges)
        return (FoldedNest if sweeps else FoldMergingNest)(kernel, target, arithmetic, stage)
    if stage == "merge":
        return MergingNest(kernel, target, arithmetic, stage)
    if kernel.crossing and kernel.formula.reduces:
        return (GpuCrossedColumns if target.is_gpu else CpuCrossedColumns)(kernel, target, arithmetic, stage)
    if kernel.crossing:
        return (GpuTiles if target.is_gpu else CpuTiles)(kernel, target, arithmetic, stage)
    if kernel.schedule.windows and not kernel.formula.reduces and kernel.swept_rank > 1 and not target.is_gpu:
        return (BandsOfTuples if kernel.tuples else BandNest)(kernel, target, arithmetic, stage)
    if kernel.schedule.bounded:
        return BoundedNest(kernel, target, arithmetic, stage)
    if kernel.is_gpu_band:
        return GpuBandNest(kernel, target, arithmetic, stage)
    if kernel.tuples:
        return (GpuTuples if target.is_gpu else CpuTuples)(kernel, target, arithmetic, stage)
    if kernel.formula.tallies and target.is_gpu:
        return TallyNest(kernel, target, arithmetic, stage)
    if not target.is_gpu and StashNest.suits(kernel, arithmetic):
        return StashNest(kernel, target, arithmetic, stage)
    if kernel.schedule.mode == "staged":
        return StagedNest(kernel, target, arithmetic, stage)
    if kernel.schedule.interleaved:
        return InterleavedNest(kernel, target, arithmetic, stage)
    if kernel.schedule.crosswise:
        return (CrosswiseMap if kernel.is_crosswise_map else CrosswiseNest)(kernel, target, arithmetic, stage)
    if kernel.schedule.flat:
        return (FlatNest if target.is_gpu else PeriodicNest)(kernel, target, arithmetic, stage)
    return (GpuNest if target.is_gpu else CpuNest)(kernel, target, arithmetic, stage)


def _builders(kernel: Kernel, target: Target) -> Callable[[Stage], Nest | Product | Attention]:
    """What builds the dispatch of each stage."""
    if kernel.head_size:
        return functools.partial(attention_dispatch, kernel, target)
    # Another pass is cheap while the row is in registers, or in a CPU's cache.
    schedule = kernel.schedule
    online = schedule.mode == "split" or (schedule.mode == "stream" and (target.is_gpu or schedule.column))
    arithmetic = Arithmetic.of(kernel.formula, "u64" if kernel.wide else "u32", target, online)
    return functools.partial(_nest, kernel, target, arithmetic)


def _unnamed_chip(kernel: Kernel, target: Target) -> tuple[str, ...] | None:
    """The chip, and for CUDA the version of PTX, if the module must spell out its target."""
    if target.arch in UNNAMED_ROCM_CHIPS:
        return (target.arch,)
    if kernel.tiling and kernel.tiling.fragment == "wgmma":
        return _WGMMA_CHIP
    has_wide_atomics = kernel.formula.accumulates and atomic_width(kernel.formula, target) > 1
    if kernel.schedule.cluster > 1 or has_wide_atomics or kernel.starts_early:
        return _HOPPER_CHIP
    stores_float8 = any(it.dtype in FLOAT8S and it.role in WRITTEN for it in kernel.formula.slots)
    return float8_chip(target) if stores_float8 else None


def _dispatch_name(kernel: Kernel, stage: Stage) -> str:
    """What the formula does, how the kernel walks it, and which half of a split one this is."""
    schedule, words = kernel.schedule, [name_of(kernel.formula)]
    if kernel.formula.reduces and not kernel.tiling and not kernel.head_size:
        words.append("columns" if schedule.column or schedule.interleaved else "rows")
    words += ["tiles"] * (schedule.mode == "tiled")
    return "_".join(words if stage == "whole" else [*words, stage])


def scheduled_form(kernel: Kernel, target: Target) -> str:
    formula, schedule = kernel.formula, kernel.schedule
    builder_of = _builders(kernel, target)
    writable = {slot.binding: False for slot in formula.slots if slot.binding is not None}
    writable |= {slot.binding: True for slot in formula.slots if slot.role in WRITTEN and slot.binding is not None}
    bindings = [writable[number] for number in range(len(writable))] + [True] * formula.checks
    bindings += [True] * (schedule.mode == "split")
    table = Buffer(len(bindings), False) if uses_table(kernel, target) else None
    parameters = _Parameters(kernel, target, table)
    assert len(parameters.words) == word_count(kernel)

    stages: list[Stage] = ["partial", "finish"] if schedule.mode == "split" else ["whole"]
    if schedule.merges:
        stages.insert(1, "merge")
    dispatches = []
    for stage in stages:
        nest = builder_of(stage)
        nest.build()
        listing = Listing(target, parameters.resolve)
        if kernel.starts_early:
            listing.add([Effect("await_earlier_kernels", ())])
        listing.add(nest.builder.statements)
        dispatches.append(Dispatch(_dispatch_name(kernel, stage), listing.operations))
    return render(
        "module.mlir.j2",
        target=target,
        device=_DEVICES[target.kind],
        schedule=schedule,
        chip=_unnamed_chip(kernel, target),
        groups_per_multiprocessor=groups_per_multiprocessor(kernel) if target.kind == "cuda" else None,
        dispatches=dispatches,
        bindings=bindings + [False] * (table is not None),
        words=[] if table else parameters.words,
    )
