"""What is in a bundle."""

import collections
from collections.abc import Iterator
from typing import Any

from .._archive import module_member, steps_member
from .._arrays import size_text
from .._devices import Target
from .archive import Archive
from .describe import formula_text, schedule_text
from .records import Stored


def numbered_kernels(archive: Archive, target: Target) -> list[tuple[str, Stored]]:
    """Each with the name that `--extract` and `--only` take."""
    return [(f"{target}/{number}", stored) for number, stored in enumerate(archive.kernels(target))]


def contents(archive: Archive) -> dict[str, Any]:
    kernels = [
        {
            "name": name,
            "target": str(target),
            "operation": formula_text(stored.kernel.formula),
            "schedule": schedule_text(stored.kernel),
            "module": module_member(stored.module),
            "bytes": archive.module_sizes(stored.module)[0],
        }
        for target in archive.targets
        for name, stored in numbered_kernels(archive, target)
    ]
    versions = {"format": archive.format, "opgen": archive.opgen, "iree": archive.iree}
    return versions | {"bytes": archive.nbytes, "targets": [*map(str, archive.targets)], "kernels": kernels}


def summary(archive: Archive) -> str:
    lines, everything = [], set()
    for target in archive.targets:
        kernels = archive.kernels(target)
        steps = (steps_member(number, target) for number in range(len(archive.program_names)))
        played = {module for it in steps for module in archive.modules_in(it)}.difference(it.module for it in kernels)
        everything |= (modules := {stored.module for stored in kernels} | played)
        packed = sum(archive.module_sizes(module)[1] for module in modules)
        lines.append(f"  {target!s:<16} {len(kernels) + len(played):6,} kernels {size_text(packed):>9}")
    made = f"format {archive.format}, opgen {archive.opgen}, IREE {archive.iree}"
    lines += [f"  programs: {', '.join(archive.program_names)}"] * bool(archive.program_names)
    return "\n".join([f"{archive.path}: {size_text(archive.nbytes)}, {len(everything):,} modules; {made}", *lines])


def listing(archive: Archive) -> Iterator[str]:
    operations = collections.defaultdict(list)
    for kernel in contents(archive)["kernels"]:
        operations[kernel["operation"]].append(kernel)
    for operation, kernels in operations.items():
        nbytes = sum({kernel["module"]: kernel["bytes"] for kernel in kernels}.values())
        yield f"{operation}: {len(kernels)} kernel{'s' * (len(kernels) != 1)}, {size_text(nbytes)} unpacked"
        yield from (f"  {it['name']:<22} {size_text(it['bytes']):>9}  {it['schedule']}" for it in kernels)
    yield summary(archive)
