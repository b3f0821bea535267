"""Writing the bundle file. Equal contents give equal bytes."""

import functools
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opgen_runtime import __version__
from opgen_runtime._archive import (
    FORMAT,
    MANIFEST,
    MANIFEST_CHECKSUM,
    MAX_BUNDLE_BYTES,
    MAX_JSON_BYTES,
    WEIGHTS,
    StoredCases,
    cases_members,
    checksum,
    module_member,
    seal,
    signature_member,
    steps_member,
)
from opgen_runtime._bundle import CASES, Entry, Stored, formula_key, kernels_member, write_formula, write_kernel
from opgen_runtime._devices import Target
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._ops import Case
from opgen_runtime._revisions import current_revision
from opgen_runtime._schedule import Kernel

from .._cases import cases_for, write_cases
from .._export import Exported
from ..compile import compiler_version
from .programs import WEIGHT_ALIGNMENT, write_program, write_signature, write_weights
from .selection import Wanted
from .state import SharedState

Job = tuple[Kernel, Target]

_UNIX = 3
_PADDING_FIELD = 0xD935  # The one that Android's tools align members with.


def _json(name: str, value: Any) -> bytes:
    data = json.dumps(value, separators=(",", ":")).encode()
    if len(data) > MAX_JSON_BYTES:
        raise InvalidArgument(f"{name} would pass the limit of {MAX_JSON_BYTES:,} bytes; split the recipe")
    return data


def _as_data(entry: Entry) -> str:
    """A user's function becomes its expression, so that the entry is read without the user's code."""
    return json.dumps(entry if "problem" in entry else Case.from_entry(entry).entry())


def _info(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # Dated 1980.
    info.create_system, info.external_attr = _UNIX, 0o644 << 16
    return info


class _Rest(io.BytesIO):
    """What follows the first `start` bytes of a file."""

    def __init__(self, start: int) -> None:
        self._start = start

    def tell(self) -> int:
        return super().tell() + self._start

    def seek(self, position: int, whence: int = 0) -> int:
        return super().seek(position - self._start)


def zipped(members: Mapping[str, bytes], weights: Sequence[Any] = ()) -> list[Any]:
    """The pieces of the file. Those of the weights come first, as they are, so that they need no copy here or there."""
    first, pieces = _info(WEIGHTS), []
    if weights:
        first.file_size = first.compress_size = sum(map(len, weights))
        first.CRC, first.header_offset = functools.reduce(lambda crc, it: zlib.crc32(it, crc), weights, 0), 0
        gap = -(len(first.FileHeader(zip64=True)) + 4) % WEIGHT_ALIGNMENT
        first.extra = struct.pack(f"<HH{gap}x", _PADDING_FIELD, gap)
        pieces = [first.FileHeader(zip64=True), *weights]
    buffer, blank = _Rest(sum(map(len, pieces))), seal(0)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = blank
        archive.filelist += [first] * bool(weights)
        for name, data in members.items():
            archive.writestr(_info(name), data, zipfile.ZIP_DEFLATED, 9)
    body = buffer.getvalue().removesuffix(blank)
    if len(body) > MAX_BUNDLE_BYTES:
        raise InvalidArgument(f"the bundle would pass the limit of {MAX_BUNDLE_BYTES:,} bytes")
    return [*pieces, body + seal(zlib.crc32(body))]


def _program_parts(
    programs: Iterable[Exported], state: SharedState, targets: Iterable[Target], digests: Mapping[Job, str]
) -> dict[str, bytes]:
    records, arrays = {}, {}
    for number, (program, names) in enumerate(zip(programs, state.names)):
        records[signature_member(number)] = write_signature(program.signature, names)
        records |= {steps_member(number, it): write_program(program.program_on(it), digests, names) for it in targets}
        (listing, data), cases = cases_members(number), program.source
        if not isinstance(cases, StoredCases):
            cases = cases_for(cases, [*map(program.program_on, targets)])
        records[listing], arrays[data] = write_cases(cases)
    return {name: _json(name, it) for name, it in records.items()} | arrays


def bundle_pieces(
    kernels: Mapping[Target, Mapping[Kernel, Wanted]],
    modules: Mapping[Job, bytes],
    benchmarks: Sequence[Entry],
    programs: Mapping[str, Exported],
) -> list[Any]:
    formulas = {formula_key(it.formula): it.formula for wanted in kernels.values() for it in wanted}
    numbers = {key: number for number, key in enumerate(formulas)}
    witnesses: dict[str, int] = {}
    digests = {job: checksum(it) for job, it in modules.items()}
    files = {module_member(digests[job]): it for job, it in sorted(modules.items(), key=lambda it: digests[it[0]])}
    state = SharedState([*programs.values()])
    parts = _program_parts(programs.values(), state, kernels, digests)
    for target, chosen in kernels.items():
        listed = []
        for kernel, wanted in chosen.items():
            places = dict.fromkeys(witnesses.setdefault(_as_data(it), len(witnesses)) for it in wanted.witnesses)
            stored = Stored(kernel, digests[kernel, target], tuple(places), wanted.pins)
            listed.append(write_kernel(stored, numbers[formula_key(kernel.formula)]))
        name = kernels_member(target)
        parts[name] = _json(name, sorted(listed, key=lambda record: record["formula"]))
    cases: dict[str, Mapping] = {"witnesses": witnesses, "benchmarks": dict.fromkeys(map(_as_data, benchmarks))}
    parts[CASES] = _json(CASES, {name: [*map(json.loads, texts)] for name, texts in cases.items()})
    weights, weight_places = write_weights(
        {name: it for each in programs.values() for name, it in each.captured.items()}
    )
    header = {
        "format": FORMAT,
        "revision": current_revision(),
        "opgen": __version__,
        "iree": compiler_version(),
        "targets": [*map(str, kernels)],
        "checksums": {name: checksum(data) for name, data in parts.items()},
        "formulas": [*map(write_formula, formulas.values())],
        "programs": [*programs],
        "weights": weight_places,
        "state": {name: {"bytes": it.nbytes, "initial": it.initial} for name, it in state.arrays.items()},
    }
    manifest = _json(MANIFEST, header)
    own_checksum = f"{checksum(manifest)}  {MANIFEST}\n".encode()
    return zipped(
        {MANIFEST: manifest, MANIFEST_CHECKSUM: own_checksum, **parts, **files}, weights if weight_places else ()
    )
