"""Loading a bundle."""

import functools
import os
from typing import Any

from .._devices import get_device
from .._errors import DeviceError, OpgenError
from .._ops import Operators
from .archive import Archive
from .describe import entry_text
from .source import BundleSource, usable_targets


def device_for(archive: Archive, asked: str | None) -> str:
    """The device asked for; else the CPU, or the first GPU that the bundle runs on if the CPU does not."""
    archive.check_runtime()
    kinds = sorted({target.kind for target in archive.targets})
    errors = []
    for name in [asked] if asked is not None else kinds or ["cpu"]:
        try:
            device = get_device(name)
            usable_targets(archive, device.targets)
            return device.name
        except DeviceError as error:
            errors.append(str(error))
    raise DeviceError("\n".join(errors))


class Bundle(Operators):
    """The operators of `opgen`, running on the kernels of a bundle. `load` makes one."""

    def __init__(self, archive: Archive, device: str) -> None:
        super().__init__(BundleSource(archive), device)
        self._archive = archive

    @property
    def device(self) -> str:
        """Where calls on NumPy arrays run unless they name a device."""
        return self._device

    @property
    def target(self) -> str:
        """The bundle's best target for that device."""
        return str(usable_targets(self._archive, get_device(self._device).targets)[0])

    @functools.cached_property
    def torch(self) -> Any:
        """All of `opgen.torch`, on the bundle's kernels."""
        from ..torch import bundle_namespace  # Only this needs torch.

        return bundle_namespace(self, self._archive.checksum[:16])

    def __repr__(self) -> str:
        return f"Bundle({self._archive.path!r}, device={self.device}, target={self.target})"

    def _missed(self, miss: Exception, op: str, positional: tuple, keywords: dict[str, Any]) -> None:
        from .calls import entry_of_call  # Kept off the way to the first result.

        try:
            entry = entry_text(entry_of_call(op, positional, keywords))
        except OpgenError:
            return
        advice = "To serve extents that vary, write ? for them in a recipe, or add dynamic = true to an entry."
        miss.args = (f"{miss}\n{advice}\nAdd this entry to the recipe, and build again:\n\n{entry}",)


def load(path: str | os.PathLike, device: str | None = None) -> Bundle:
    """Open a bundle and check it. Its modules are loaded as calls need them.

    `device` is where calls on NumPy arrays run: by default the CPU, or a GPU if the bundle has no code for the CPU.
    """
    archive = Archive(path)
    return Bundle(archive, device_for(archive, device))
