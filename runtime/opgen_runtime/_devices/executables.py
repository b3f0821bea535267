"""The kernels inside a module, by IREE's `cuda_executable_def.fbs`, `hip_executable_def.fbs` and Vulkan's."""

import io
import struct
import zipfile
from typing import NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from .._errors import DeviceError

# CUDA's and HIP's schemas have the same fields. A header of IREE's own comes before the flatbuffer.
_MEMBERS = ("_cuda_nvptx_fb.fb", "_rocm_hsaco_fb.fb", "_vulkan_spirv_fb.fb", ".so")
_HEADER = struct.Struct("<4sIQ48x")
_FORMATS = ((b"CDA1", 0), (b"HIP1", 0), (b"VKE1", 0))
# In PTX. Kernels call no function that could use it.
_SHARED_ARRAY = b"__dynamic_shared_memory__"


class Export(NamedTuple):
    """One kernel. It takes a pointer for each binding, and then its constants of 32 bits.

    On Vulkan and the CPU only the image is needed, and on Vulkan the name.
    """

    image: bytes  # PTX, a code object, SPIR-V, or a CPU's library.
    name: bytes = b""
    block: tuple[int, ...] = (1, 1, 1)
    shared_bytes: int = 0
    constants: int = 0
    bindings: int = 0

    @property
    def may_start_early(self) -> bool:
        """Whether it waits by itself for the kernel before it, and so may start before that one is complete."""
        return b"griddepcontrol.wait" in self.image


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


def _words(table: Table, field: int) -> bytes:
    start = table.Vector(_offset(table, field))
    return table.Bytes[start : start + 4 * _length(table, field)]


def _needs_shared_memory(image: bytes, name: bytes) -> bool:
    """IREE asks for as much for each kernel of a module as for the greediest, which would leave room for too few."""
    head, _, rest = image.partition(b".entry %s(" % name)
    own = rest.partition(b".entry ")[0]
    return not rest or _SHARED_ARRAY not in head or _SHARED_ARRAY in own


def _exports(executable: bytes, dispatches: int) -> list[Export]:
    if executable.startswith(b"\x7fELF"):
        return [Export(executable)] * dispatches
    if _HEADER.unpack_from(executable)[:2] not in _FORMATS:
        raise ValueError("its executable has an unknown format")
    root = Table(executable, Table(executable, 0).Indirect(_HEADER.size))
    if executable.startswith(b"VKE1"):
        shaders = [_words(module, 0) for module in _tables(root, 3)]
        return [Export(shaders[_number(it, 0)], _string(it, 1)) for it in _tables(root, 0)]
    images = [_string(module, 0) for module in _tables(root, 1)]
    return [
        Export(
            image=images[_number(it, 0)],
            name=_string(it, 1),
            block=tuple(it.Get(number_types.Uint32Flags, it.Pos + _offset(it, 2) + at) for at in (0, 4, 8)),
            shared_bytes=_number(it, 3) * _needs_shared_memory(images[_number(it, 0)], _string(it, 1)),
            constants=_number(it, 4),
            bindings=_length(it, 5),
        )
        for it in _tables(root, 0)
    ]


def read_exports(module: bytes, dispatches: int = 1) -> list[Export]:
    """A scheduled module's kernels, in the order in which its `main` launches them. A CPU's does not list them."""
    try:
        with zipfile.ZipFile(io.BytesIO(module)) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith(_MEMBERS))
            return _exports(archive.read(member), dispatches)
    except (zipfile.BadZipFile, struct.error, IndexError, TypeError, ValueError) as error:
        raise DeviceError(f"the module does not load: {error}") from None
