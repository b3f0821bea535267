"""The kernels inside a module for CUDA or ROCm, by IREE's `cuda_executable_def.fbs` and `hip_executable_def.fbs`."""

import io
import struct
import zipfile
from typing import NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from .._errors import DeviceError

# The two schemas have the same fields. A header of IREE's own comes before the flatbuffer.
_MEMBERS = ("_cuda_nvptx_fb.fb", "_rocm_hsaco_fb.fb")
_HEADER = struct.Struct("<4sIQ48x")
_FORMATS = ((b"CDA1", 0), (b"HIP1", 0))


class Export(NamedTuple):
    """One kernel. It takes a pointer for each binding, and then its constants of 32 bits."""

    image: bytes  # PTX, or a code object.
    name: bytes
    block: tuple[int, ...]
    shared_bytes: int
    constants: int
    bindings: int


def _offset(table: Table, field: int) -> int:
    """0 for a field that has its default."""
    return table.Offset(4 + 2 * field)


def _number(table: Table, field: int) -> int:
    return table.GetSlot(4 + 2 * field, 0, number_types.Uint32Flags)


def _string(table: Table, field: int) -> bytes:
    return table.String(table.Pos + _offset(table, field))


def _length(table: Table, field: int) -> int:
    return table.VectorLen(offset) if (offset := _offset(table, field)) else 0


def _tables(table: Table, field: int) -> list[Table]:
    start = table.Vector(_offset(table, field))
    return [Table(table.Bytes, table.Indirect(start + 4 * place)) for place in range(_length(table, field))]


def _exports(executable: bytes) -> list[Export]:
    if _HEADER.unpack_from(executable)[:2] not in _FORMATS:
        raise ValueError("its executable has an unknown format")
    root = Table(executable, Table(executable, 0).Indirect(_HEADER.size))
    images = [_string(module, 0) for module in _tables(root, 1)]
    return [
        Export(
            image=images[_number(it, 0)],
            name=_string(it, 1),
            block=tuple(it.Get(number_types.Uint32Flags, it.Pos + _offset(it, 2) + at) for at in (0, 4, 8)),
            shared_bytes=_number(it, 3),
            constants=_number(it, 4),
            bindings=_length(it, 5),
        )
        for it in _tables(root, 0)
    ]


def read_exports(module: bytes) -> list[Export]:
    """A scheduled module's kernels, in the order in which its `main` launches them."""
    try:
        with zipfile.ZipFile(io.BytesIO(module)) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith(_MEMBERS))
            return _exports(archive.read(member))
    except (zipfile.BadZipFile, struct.error, IndexError, TypeError, ValueError) as error:
        raise DeviceError(f"the module does not load: {error}") from None
