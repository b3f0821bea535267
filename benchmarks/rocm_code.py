"""What the AMD code of the benchmark set looks like: subgroup size, spills and access widths. Runs nothing."""

import argparse
import collections
import re
import tempfile
from pathlib import Path

import cases
import report

from opgen._jit.compiler import Compiler, in_parallel, kernel_source
from opgen.compile import compile_module
from opgen_runtime._devices.targets import Target, parse_target
from opgen_runtime._launch import Step
from opgen_runtime._ops.cases import Case


def _describe(entry: dict, target: Target) -> str:
    kernel = Step(Case.from_entry(entry).planned()[0].problems[0], Compiler(), [target]).choice.kernel
    source = kernel_source(kernel, target)
    with tempfile.TemporaryDirectory() as folder:
        compile_module(source._replace(flags=(*source.flags, f"--iree-hal-dump-executable-intermediates-to={folder}")))
        (assembly,) = (path.read_text() for path in Path(folder).glob("*.rocmasm"))

    def most(key: str) -> int:
        return max(map(int, re.findall(rf"\.{key}:\s+(\d+)", assembly)))

    accesses = collections.Counter(re.findall(r"global_(?:load|store)_(\w+)", assembly))
    return (
        f"subgroup {most('wavefront_size')}, {most('vgpr_count')} registers, {most('vgpr_spill_count')} spilled, "
        f"{most('private_segment_fixed_size')} bytes of scratch, accesses {dict(accesses.most_common())}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=parse_target, default="rocm:gfx942")
    target = parser.parse_args().target
    lines = dict(in_parallel(lambda n: _describe(cases.BENCHMARK[n], target), range(len(cases.BENCHMARK))))
    for number, entry in enumerate(cases.BENCHMARK):
        print(f"{report.label(entry)}: {lines[number]}")


if __name__ == "__main__":
    main()
