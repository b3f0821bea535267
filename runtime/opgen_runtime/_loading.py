"""Loading a bundle."""

import functools
import os
from typing import Any

from ._archive import BundleFile, Programs, device_for, usable_targets
from ._devices import get_device


class Bundle:
    """`programs` has those that were saved, by name. All operators of `opgen` are methods too, on the stored kernels.

    `load` makes one.
    """

    def __init__(self, file: BundleFile, device: str, model: Programs | None = None) -> None:
        self._file, self._device = file, device
        self.programs = Programs(file, device, model)

    def reset(self) -> None:
        """Put the programs' state, such as a key-value cache, back as it was saved."""
        self.programs.state.reset()

    def new_state(self) -> "Bundle":
        """The same weights and kernels with another state, which starts as it was saved."""
        return Bundle(self._file, self._device, self.programs)

    @property
    def device(self) -> str:
        """Where calls on NumPy arrays run unless they name a device."""
        return self._device

    @property
    def target(self) -> str:
        """The bundle's best target for that device."""
        return str(usable_targets(self._file, get_device(self._device).targets)[0])

    @functools.cached_property
    def _operators(self) -> Any:
        from ._bundle import Archive, BundledOperators  # A program needs no planner, which is slow to import.

        return BundledOperators(Archive(self._file), self._device)

    @property
    def _revision(self) -> int:
        """The verifier asks any caller for it."""
        return self._operators._revision

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Bundle' object has no attribute {name!r}")
        vars(self)[name] = found = getattr(self._operators, name)
        return found

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in dir(self._operators) if not name.startswith("_"))]

    def __repr__(self) -> str:
        return f"Bundle({self._file.path!r}, device={self.device}, target={self.target})"


def load(path: str | os.PathLike, device: str | None = None) -> Bundle:
    """Open a bundle and check it. Its modules and weights are loaded as calls need them.

    `device` is where calls on NumPy arrays run: by default the CPU, or a GPU if the bundle has no code for the CPU.
    """
    file = BundleFile(path)
    return Bundle(file, device_for(file, device))
