"""From a bundle's programs to C. `runtime` has the player and the launchers, which are copied beside the tables."""

from .emitting import emit_c

__all__ = ["emit_c"]
