"""From a kernel's description to MLIR. Python decides what to emit; the templates say how it is spelled."""
