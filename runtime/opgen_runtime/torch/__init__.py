"""The operators for PyTorch, on any source of kernels. `opgen.torch` and a bundle's `torch` are made here.

Importing this needs torch, and registers the custom ops `torch.ops.opgen.*`. Nothing here is public.
"""

from ._dispatch import needs_dispatcher, operators_of
from ._namespace import bind, bundle_namespace

__all__ = ["bind", "bundle_namespace", "needs_dispatcher", "operators_of"]
