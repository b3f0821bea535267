"""The back end of `torch.compile(model, backend="opgen")`. docs/torch-compile.md describes it.

AOTAutograd gives graphs of ATen operators. `rewrites` tidies them, `kinds` says which nodes `aten` can translate,
`schedule` gathers those into regions, and `program` writes the function that launches them between torch's calls.
"""

from .entry import compile_graph

__all__ = ["compile_graph"]
