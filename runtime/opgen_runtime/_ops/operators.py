"""What `opgen` and a bundle both offer."""

from typing import Any

from .._revisions import at_own_revision
from .catalogue import Catalogue
from .prepared import Prepared


class Operators(Catalogue):
    """Every operator, running on the kernels of one source: the compiler, or a bundle."""

    @at_own_revision
    def prepare(self, op: str, /, *arguments: Any, **keywords: Any) -> Prepared:
        """Check and compile a call of `op` that has a `Descriptor` for each array, and return it to be run.

        `direction=` tells forward_training from forward_inference, which give equal results.
        """
        return Prepared(self, op, arguments, keywords)
