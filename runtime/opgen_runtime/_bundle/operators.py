"""Calls that are planned on the target, and whose kernels are looked up in a bundle."""

import functools
from typing import Any

from .._errors import OpgenError
from .._ops import Operators
from .archive import Archive
from .describe import entry_text
from .source import BundleSource


class BundledOperators(Operators):
    """The operators of `opgen`, running on the kernels of a bundle."""

    def __init__(self, archive: Archive, device: str) -> None:
        super().__init__(BundleSource(archive), device)
        self._archive = archive

    @functools.cached_property
    def torch(self) -> Any:
        """All of `opgen.torch`, on the bundle's kernels."""
        from ..torch import bundle_namespace  # Only this needs torch.

        return bundle_namespace(self, self._archive.checksum[:16])

    def _missed(self, miss: Exception, op: str, positional: tuple, keywords: dict[str, Any]) -> None:
        from .calls import entry_of_call  # Kept off the way to the first result.

        try:
            entry = entry_text(entry_of_call(op, positional, keywords))
        except OpgenError:
            return
        advice = "To serve extents that vary, write ? for them in a recipe, or add dynamic = true to an entry."
        miss.args = (f"{miss}\n{advice}\nAdd this entry to the recipe, and build again:\n\n{entry}",)
