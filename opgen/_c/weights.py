"""The weights' file, and the blocks of memory in which weights and state lie."""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opgen_runtime._archive import BundleFile, checksum
from opgen_runtime._extents import round_up

from .tables import NONE, Tables
from .text import literal

# Every Vulkan device binds at multiples of this, and makes allocations of that many bytes.
_ALIGNMENT, _BLOCK_BYTES = 256, 2**30
_CONTENTS = "opgen_contents"


def _in_blocks(names: Iterable[str], sizes: dict[str, int]) -> Iterator[tuple[dict[str, int], int]]:
    """For each block, its arrays' offsets and its bytes."""
    offsets, end = dict[str, int](), 0
    for name in names:
        if offsets and end + sizes[name] > _BLOCK_BYTES:
            yield offsets, end
            offsets, end = {}, 0
        offsets[name], end = end, round_up(end + sizes[name], _ALIGNMENT)
    if offsets:
        yield offsets, end


class Residents:
    """The weights and the state that have these names. `places` has each one's row."""

    def __init__(self, file: BundleFile, names: Sequence[str], tables: Tables) -> None:
        self._file, stored = file, file.manifest["weights"]
        state = {name: it for name, it in file.manifest.get("state", {}).items() if name in names}
        weights = [it for it in names if it not in state]
        # What only fills the state comes last, and goes to no device.
        self._stored = [*dict.fromkeys([*weights, *filter(None, (it["initial"] for it in state.values()))])]
        sizes = {it: stored[it][1] for it in self._stored} | {name: it["bytes"] for name, it in state.items()}
        self._sizes, starts, end = sizes, {}, 0
        for name in self._stored:
            starts[name], end = end, round_up(end + sizes[name], _ALIGNMENT)
        self.header = self._header(starts) if self._stored else b""
        self.file_bytes, self.header_crc = len(self.header) + end, zlib.crc32(self.header)
        rows = {
            it: tables["weights"].place((literal(it), len(self.header) + starts[it], sizes[it], stored[it][2]))
            for it in self._stored
        }
        self.places: dict[str, int] = {}
        for offsets, nbytes in (*_in_blocks(weights, sizes), *_in_blocks(state, sizes)):
            first, block = next(iter(offsets)), len(tables["blocks"].rows)
            tables["blocks"].rows.append((len(self.header) + starts.get(first, 0), nbytes, first in state))
            for name, offset in offsets.items():
                initial = rows.get(state[name]["initial"], NONE) if name in state else NONE
                self.places[name] = tables["residents"].place((block, offset, sizes[name], initial))

    def _header(self, starts: dict[str, int]) -> bytes:
        """Tensors named `padding` fill the gaps. The checksums make the header of no other weights equal to it."""
        sums = json.dumps([self._file.manifest["weights"][it][1:] for it in self._stored])
        entries: dict[str, Any] = {"__metadata__": {_CONTENTS: checksum(sums.encode())}}
        described = self._file.weights_header()
        for name, start in starts.items():
            end = start + self._sizes[name]
            entries[name] = described[name] | {"data_offsets": [start, end]}
            if gap := -end % _ALIGNMENT:
                entries[f"padding after {name}"] = {"dtype": "U8", "shape": [gap], "data_offsets": [end, end + gap]}
        text = json.dumps(entries).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        return struct.pack("<Q", len(text)) + text

    @staticmethod
    def may_replace(path: Path) -> bool:
        """Unless it is somebody else's safetensors file. One of ours may be cut short anywhere."""
        ours = json.dumps({"__metadata__": {_CONTENTS: ""}})[:-3].encode()
        with path.open("rb") as file:
            return ours.startswith(file.read(8 + len(ours))[8:])

    def pieces(self) -> Iterator[Any]:
        """Of the file."""
        yield self.header
        for name in self._stored:
            yield self._file.weight(name).data
            yield bytes(-self._sizes[name] % _ALIGNMENT)
