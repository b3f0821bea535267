"""The text of each file that `opgen emit-c` writes."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from opgen_runtime._archive import BundleFile
from opgen_runtime._devices import Target
from opgen_runtime._errors import BadIndex
from opgen_runtime._faults import FAULTS
from opgen_runtime._graph import MAX_COUNT

from .._codegen import render
from .cases import CaseWriter
from .interface import Function
from .kernels import Kernels, deflated
from .numbers import Numbers
from .steps import StepWriter
from .tables import TYPES, Row, Tables
from .text import literal, wrapped
from .weights import Residents

_COMMON = (
    "status.h tables.h runtime.h "
    "handle.c images.c messages.c numbers.c planner.c player.c threads.c verifier.c weights.c"
)
# Best first.
_LAUNCHERS = {
    "cuda": "streams.h streams.c graphs.c cuda.c",
    "rocm": "streams.h streams.c graphs.c hip.c",
    "vulkan": "vulkan.h vulkan.c vulkan_commands.c vulkan_pipelines.c",
    "cpu": "cpu.c",
}


def _runtime_file(name: str) -> str:
    return (resources.files(__package__) / "runtime" / name).read_text(encoding="utf-8")


class Sources:
    """The names of files and symbols start with the prefix, so that bundles can share a folder and a program."""

    def __init__(self, file: BundleFile, functions: Sequence[Function], targets: Sequence[Target], prefix: str) -> None:
        self._functions, self._targets, self._prefix = functions, targets, prefix
        self._tables = tables = Tables()
        variants = (it for each in functions for target in targets for it in each.stored.program_on(target).variants)
        names = dict.fromkeys(name for it in variants for name in getattr(it, "weights", ()))
        with file.reading():
            self.residents = Residents(file, [*names], tables)
        self._kernels, self._cases, numbers = Kernels(file, tables), CaseWriter(tables), Numbers(tables)
        self._most_arrays = 0
        for target in targets:
            writers = [
                StepWriter(it, target, tables, numbers, self._kernels, self.residents.places) for it in functions
            ]
            spans = tables["lists"].span([number for it in writers for number in it.variants()])
            kernels = tables["lists"].span(self._kernels.of_target.get(target, ()))
            tables["targets"].rows.append((literal(target.kind), literal(target.arch), target.lanes, kernels, spans))
            self._most_arrays = max(self._most_arrays, *(it.most_arrays for it in writers))
        tables["programs"].rows += map(self._program, functions)
        for it in sorted(FAULTS.values()):
            code = "OPGEN_BAD_INDEX" if it.error is BadIndex else "OPGEN_BAD_VALUE"
            tables["faults"].rows.append((it.number, code, literal(it.message)))

    def _program(self, it: Function) -> Row:
        signature, tables = it.stored.signature, self._tables
        ranges = [(own, *signature.extents[name]) for name, own in it.extents.items()]
        limits = (
            (literal(name), low, MAX_COUNT if high is None else min(high, 2**63 - 1)) for name, low, high in ranges
        )
        return (
            literal(it.name),
            tables["extents"].span(limits),
            tables["arguments"].span((literal(array.name), array.alignment) for array in it.arrays),
            len(it.inputs),
            tables["lists"].span(number for pair in signature.apart for number in pair),
            self._cases.cases(it),
        )

    def files(self) -> Iterator[tuple[str, str]]:
        prefix, kinds = self._prefix, [kind for kind in _LAUNCHERS if any(it.kind == kind for it in self._targets)]
        context: dict[str, Any] = {"prefix": prefix, "functions": self._functions, "targets": self._targets}
        context |= {"residents": self.residents, "kinds": kinds, "literal": literal, "wrapped": wrapped}
        yield f"{prefix}.h", render("c/header.h.j2", **context, status=_runtime_file("status.h"))
        yield f"{prefix}.c", render("c/functions.c.j2", **context)
        tables = {name: (kind, self._tables[name]) for name, kind in TYPES.items()}
        counts = {"images": len(self._kernels.images), "most_arrays": self._most_arrays}
        yield f"{prefix}-tables.c", render("c/tables.c.j2", **context, tables=tables, **counts)
        cases = deflated(bytes(self._cases.data))
        yield f"{prefix}-kernels.c", render("c/kernels.c.j2", **context, images=self._kernels.images, cases=cases)
        for name in dict.fromkeys(" ".join([_COMMON, *map(_LAUNCHERS.__getitem__, kinds)]).split()):
            text = re.sub(r"\bog_(?=\w)", f"{prefix}_og_", _runtime_file(name))
            yield f"{prefix}-{name}", text.replace('#include "', f'#include "{prefix}-')
