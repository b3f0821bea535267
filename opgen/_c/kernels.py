"""Taking each kernel's code out of its module."""

import zlib

from opgen_runtime._archive import BundleFile
from opgen_runtime._devices import Target, kernels_in
from opgen_runtime._errors import DeviceError
from opgen_runtime._program import Alternative

from .tables import Tables
from .text import literal

Image = tuple[bytes, int]


def deflated(data: bytes) -> Image:
    """With its length. It stays as it is if that is no shorter."""
    packed = zlib.compress(data, 9, -zlib.MAX_WBITS)
    return packed if len(packed) < len(data) else data, len(data)


def flags_of(it: Alternative) -> str:
    flags = {"USES_TABLE": it.uses_table, "USES_CLUSTERS": it.uses_clusters, "USES_MATRICES": it.uses_matrices}
    return "|".join(name for name, is_set in flags.items() if is_set) or "0"


class Kernels:
    def __init__(self, file: BundleFile, tables: Tables) -> None:
        self._file, self._tables = file, tables
        self._image_places: dict[bytes, int] = {}
        self._firsts: dict[object, int] = {}
        self.images: list[Image] = []
        self.of_target: dict[Target, dict[int, None]] = {}

    def _image(self, data: bytes, target: Target) -> int:
        """A CPU's code is small, and unpacking it would delay the first answer."""
        if data not in self._image_places:
            self._image_places[data] = len(self.images)
            self.images.append(deflated(data) if target.is_gpu else (data, len(data)))
        return self._image_places[data]

    def first_of(self, alternative: Alternative, target: Target) -> int:
        """The place of the kernel of its first dispatch."""
        dispatches = len(alternative.counts) - 1
        if alternative.module not in self._firsts:
            try:
                exports = kernels_in(self._file.module(str(alternative.module)), dispatches)
            except DeviceError as error:
                raise self._file.damaged(str(error)) from None
            rows = (
                (
                    self._image(it.image, target),
                    literal(it.name),
                    ordinal,
                    it.block[0],
                    it.shared_bytes * (target.kind == "cuda"),
                    flags_of(alternative) + "|MAY_START_EARLY" * it.may_start_early,
                )
                for ordinal, it in enumerate(exports)
            )
            self._firsts[alternative.module] = self._tables["kernels"].span(rows)[0]
        first = self._firsts[alternative.module]
        self.of_target.setdefault(target, {}).update(dict.fromkeys(range(first, first + dispatches)))
        return first
