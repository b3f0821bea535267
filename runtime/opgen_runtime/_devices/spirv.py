"""Asking a Vulkan device to keep subnormals. Only one that can may be asked, so this is done as a module is loaded."""

import re
import struct
from collections.abc import Iterator, Sequence

_SOURCE_EXTENSION, _NAME, _EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 4, 5, 10, 15, 16, 17
_DENORM_PRESERVE_CAPABILITY, _DENORM_PRESERVE_MODE = 4464, 4459
# The five words that SPIR-V begins with, before a capability.
_HEADER = re.compile(rb"\x03\x02\x23\x07.{12}\0{4}(?=\x11\0\x02\0)", re.DOTALL)


def _instruction(opcode: int, *words: int, text: bytes | None = None) -> bytes:
    operands = struct.pack(f"<{len(words)}I", *words) + (b"" if text is None else text + bytes(4 - len(text) % 4))
    return struct.pack("<2H", opcode, 1 + len(operands) // 4) + operands


def _preamble(module: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    """The instructions up to the last of the debugging names, with their opcodes."""
    among_names = False
    while True:
        opcode, words = struct.unpack_from("<2H", module, at)
        if among_names and opcode != _NAME:
            return
        yield opcode, module[at : at + 4 * words]
        at, among_names = at + 4 * words, opcode == _NAME


def preserving_subnormals(module: bytes, widths: Sequence[int]) -> bytes:
    """For floats of these widths. The request takes the room of the debugging names, so that nothing else moves."""
    patched = bytearray(module)
    for header in _HEADER.finditer(module) if widths else ():
        old = [*_preamble(module, header.end())]
        entries = [struct.unpack_from("<I", it, 8)[0] for opcode, it in old if opcode == _ENTRY_POINT]
        new = [
            *(it for opcode, it in old if opcode == _CAPABILITY),
            _instruction(_CAPABILITY, _DENORM_PRESERVE_CAPABILITY),
            _instruction(_EXTENSION, text=b"SPV_KHR_float_controls"),
            *(it for opcode, it in old if opcode not in (_CAPABILITY, _NAME)),
            *(_instruction(_EXECUTION_MODE, it, _DENORM_PRESERVE_MODE, width) for it in entries for width in widths),
        ]
        room = sum(len(it) for _, it in old)
        spare = room - sum(map(len, new))
        assert spare >= 8, "the module has too few names"
        patched[header.end() : header.end() + room] = b"".join(new) + _instruction(
            _SOURCE_EXTENSION, text=b" " * (spare - 8)
        )
    return bytes(patched)
