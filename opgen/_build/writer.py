"""Writing the bundle file. Equal contents give equal bytes."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from opgen_runtime import __version__
from opgen_runtime._bundle import (
    CASES,
    FORMAT,
    MANIFEST,
    MANIFEST_CHECKSUM,
    MAX_BUNDLE_BYTES,
    MAX_JSON_BYTES,
    Entry,
    Stored,
    checksum,
    formula_key,
    kernels_member,
    module_member,
    seal,
    write_formula,
    write_kernel,
)
from opgen_runtime._devices import Target
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._ops import Case
from opgen_runtime._revisions import current_revision
from opgen_runtime._schedule import Kernel

from ..compile import compiler_version
from .selection import Wanted

_UNIX = 3


def _json(name: str, value: Any) -> bytes:
    data = json.dumps(value, separators=(",", ":")).encode()
    if len(data) > MAX_JSON_BYTES:
        raise InvalidArgument(f"{name} would pass the limit of {MAX_JSON_BYTES:,} bytes; split the recipe")
    return data


def _as_data(entry: Entry) -> str:
    """A user's function becomes its expression, so that the entry is read without the user's code."""
    return json.dumps(entry if "problem" in entry else Case.from_entry(entry).entry())


def zipped(members: Mapping[str, bytes]) -> bytes:
    buffer, blank = io.BytesIO(), seal(0)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = blank
        for name, data in members.items():
            info = zipfile.ZipInfo(name)  # Dated 1980.
            info.create_system, info.external_attr = _UNIX, 0o644 << 16
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    body = buffer.getvalue().removesuffix(blank)
    if len(body) > MAX_BUNDLE_BYTES:
        raise InvalidArgument(f"the bundle would pass the limit of {MAX_BUNDLE_BYTES:,} bytes")
    return body + seal(zlib.crc32(body))


def bundle_bytes(
    kernels: Mapping[Target, Mapping[Kernel, Wanted]],
    modules: Mapping[tuple[Kernel, Target], bytes],
    benchmarks: Sequence[Entry],
) -> bytes:
    formulas = {formula_key(it.formula): it.formula for wanted in kernels.values() for it in wanted}
    numbers = {key: number for number, key in enumerate(formulas)}
    witnesses: dict[str, int] = {}
    files, parts = {}, {}
    for target, chosen in kernels.items():
        listed = []
        for kernel, wanted in chosen.items():
            digest = checksum(modules[kernel, target])
            files[module_member(digest)] = modules[kernel, target]
            places = dict.fromkeys(witnesses.setdefault(_as_data(it), len(witnesses)) for it in wanted.witnesses)
            stored = Stored(kernel, digest, tuple(places), wanted.pins)
            listed.append(write_kernel(stored, numbers[formula_key(kernel.formula)]))
        name = kernels_member(target)
        parts[name] = _json(name, sorted(listed, key=lambda record: record["formula"]))
    cases: dict[str, Mapping] = {"witnesses": witnesses, "benchmarks": dict.fromkeys(map(_as_data, benchmarks))}
    parts[CASES] = _json(CASES, {name: [*map(json.loads, texts)] for name, texts in cases.items()})
    header = {
        "format": FORMAT,
        "revision": current_revision(),
        "opgen": __version__,
        "iree": compiler_version(),
        "targets": [*map(str, kernels)],
        "checksums": {name: checksum(data) for name, data in parts.items()},
        "formulas": [*map(write_formula, formulas.values())],
    }
    manifest = _json(MANIFEST, header)
    own_checksum = f"{checksum(manifest)}  {MANIFEST}\n".encode()
    return zipped({MANIFEST: manifest, MANIFEST_CHECKSUM: own_checksum, **parts, **files})
