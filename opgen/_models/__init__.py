"""Exporting torch's models. Importing this needs torch.

`sources` gets an ExportedProgram for the extents in question, and `lowering` makes a functional graph of ATen operators
of it. `folding` does what depends only on weights, and `graph_building` gives the Graph, which is planned as any other.
"""

from .model import export_model
from .program_files import load_exported_program

__all__ = ["export_model", "load_exported_program"]
