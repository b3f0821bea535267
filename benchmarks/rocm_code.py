"""What the AMD code of a benchmark set looks like: subgroup size, spills and access widths. Runs nothing."""

import argparse
import collections
import math
import re
import tempfile
from pathlib import Path

import cases
import report
import torch
from drawn import drawn
from layer_cases import LAYERS, Layer

from opgen._jit.compiler import Compiler, in_parallel, kernel_source
from opgen.compile import compile_module
from opgen_runtime._devices.targets import Target, parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops.cases import Case, Planner
from opgen_runtime._ops.fuse import Fused
from opgen_runtime._problems import Problem
from opgen_runtime._schedule import geometry_of
from opgen_runtime._schedule.kernel import itemsize
from opgen_runtime._schedule.traffic import streams_of


def _layer_problem(layer: Layer) -> Problem:
    planner = Planner()
    Fused(planner, layer.ours)(*layer.arguments(torch.empty, layer.rows))
    return planner.plan.problems[0]


def _problems(name: str, seed: int) -> dict[str, Problem]:
    if name == "layers":
        return {f"{number} {it.name}": _layer_problem(it) for number, it in enumerate(LAYERS, 1)}
    entries = cases.BENCHMARK if name == "benchmark" else drawn(seed)
    return {report.label(it): Case.from_entry(it).planned()[0].problems[0] for it in entries}


def _aligned_bytes(problem: Problem) -> int:
    """The widest access that stays aligned in every row of columns. Along a row, only the ends need narrower ones."""
    geometry = geometry_of(problem)
    stream = streams_of(problem.formula, geometry)[0]
    steps = [loop.strides[stream] for loop in (*geometry.kept[:-1], *geometry.swept)]
    elements = math.gcd(geometry.kept[-1].extent, geometry.offsets[stream], *steps)
    return math.gcd(16, elements * itemsize(problem.formula, stream)) if geometry.column else 16


def _describe(problem: Problem, target: Target) -> str:
    kernel = Scheduled(problem, Compiler(), [target]).choice.kernel
    source = kernel_source(kernel, target)
    with tempfile.TemporaryDirectory() as folder:
        compile_module(source._replace(flags=(*source.flags, f"--iree-hal-dump-executable-intermediates-to={folder}")))
        (assembly,) = (path.read_text() for path in Path(folder).glob("*.rocmasm"))

    def most(key: str) -> int:
        return max(map(int, re.findall(rf"\.{key}:\s+(\d+)", assembly)))

    accesses = collections.Counter(re.findall(r"global_(?:load|store)_(\w+)", assembly))
    return (
        f"subgroup {most('wavefront_size')}, {most('vgpr_count')} registers, {most('vgpr_spill_count')} spilled, "
        f"{most('private_segment_fixed_size')} bytes of scratch, accesses {dict(accesses.most_common())}, "
        f"data aligned to {_aligned_bytes(problem)} bytes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=parse_target, default="rocm:gfx942")
    parser.add_argument("--set", choices=["benchmark", "drawn", "layers"], default="benchmark")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn set")
    options = parser.parse_args()
    problems = _problems(options.set, options.seed)
    lines = dict(in_parallel(lambda name: _describe(problems[name], options.target), problems))
    for name in problems:
        print(f"{name}: {lines[name]}")


if __name__ == "__main__":
    main()
