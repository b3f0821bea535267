"""Writing the bundle file. Equal contents give equal bytes."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from opgen_runtime import __version__
from opgen_runtime._bundle import records
from opgen_runtime._bundle.records import Entry, Stored
from opgen_runtime._cases import Case
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._planning.kernel import Kernel
from opgen_runtime._targets import Target

from .._compile import compiler_version
from .selection import Wanted

_UNIX = 3


def _json(name: str, value: Any) -> bytes:
    data = json.dumps(value, separators=(",", ":")).encode()
    if len(data) > records.MAX_JSON_BYTES:
        raise InvalidArgument(f"{name} would pass the limit of {records.MAX_JSON_BYTES:,} bytes; split the recipe")
    return data


def _as_data(entry: Entry) -> str:
    """A user's function becomes its expression, so that the entry is read without the user's code."""
    return json.dumps(Case.from_entry(entry).entry())


def zipped(members: Mapping[str, bytes]) -> bytes:
    buffer, blank = io.BytesIO(), records.seal(0)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = blank
        for name, data in members.items():
            info = zipfile.ZipInfo(name)  # Dated 1980.
            info.create_system, info.external_attr = _UNIX, 0o644 << 16
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    body = buffer.getvalue().removesuffix(blank)
    if len(body) > records.MAX_BUNDLE_BYTES:
        raise InvalidArgument(f"the bundle would pass the limit of {records.MAX_BUNDLE_BYTES:,} bytes")
    return body + records.seal(zlib.crc32(body))


def bundle_bytes(
    kernels: Mapping[Target, Mapping[Kernel, Wanted]],
    modules: Mapping[tuple[Kernel, Target], bytes],
    benchmarks: Sequence[Entry],
) -> bytes:
    formulas = {records.formula_key(it.formula): it.formula for wanted in kernels.values() for it in wanted}
    numbers = {key: number for number, key in enumerate(formulas)}
    witnesses: dict[str, int] = {}
    files, parts = {}, {}
    for target, chosen in kernels.items():
        listed = []
        for kernel, wanted in chosen.items():
            digest = records.checksum(modules[kernel, target])
            files[records.module_member(digest)] = modules[kernel, target]
            places = dict.fromkeys(witnesses.setdefault(_as_data(it), len(witnesses)) for it in wanted.witnesses)
            stored = Stored(kernel, digest, tuple(places), wanted.pins)
            listed.append(records.write_kernel(stored, numbers[records.formula_key(kernel.formula)]))
        name = records.kernels_member(target)
        parts[name] = _json(name, sorted(listed, key=lambda record: record["formula"]))
    cases: dict[str, Mapping] = {"witnesses": witnesses, "benchmarks": dict.fromkeys(map(_as_data, benchmarks))}
    parts[records.CASES] = _json(records.CASES, {name: [*map(json.loads, texts)] for name, texts in cases.items()})
    header = {
        "format": records.FORMAT,
        "opgen": __version__,
        "iree": compiler_version(),
        "targets": [*map(str, kernels)],
        "checksums": {name: records.checksum(data) for name, data in parts.items()},
        "formulas": [*map(records.write_formula, formulas.values())],
    }
    manifest = _json(records.MANIFEST, header)
    own_checksum = f"{records.checksum(manifest)}  {records.MANIFEST}\n".encode()
    return zipped({records.MANIFEST: manifest, records.MANIFEST_CHECKSUM: own_checksum, **parts, **files})
