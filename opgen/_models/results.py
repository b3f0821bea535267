"""What a model returns, as the tuples, lists and dicts that a program can return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from opgen_runtime._program import Nesting, nesting_of


def is_cache(it: Any) -> bool:
    """As transformers' are. No program can take one, so none returns one."""
    return any(kind.__name__.endswith("Cache") for kind in type(it).__mro__)


def _opened(it: Any) -> Any:
    if is_cache(it):
        return None
    if isinstance(it, Mapping):
        return traceable(dict(it))
    if dataclasses.is_dataclass(it):
        members = {field.name: traceable(getattr(it, field.name)) for field in dataclasses.fields(it)}
        return {name: each for name, each in members.items() if each is not None}
    members = {} if torch.is_tensor(it) else getattr(it, "__dict__", {})
    return {name: each for name, each in members.items() if torch.is_tensor(each) and name[0] != "_"} or it


def traceable(results: Any) -> Any:
    """With a dict in place of each object that torch cannot take apart."""
    return pytree.tree_map(_opened, results, is_leaf=is_cache)


def _plain(tree: Any) -> Any:
    """With a dict in place of each class of results."""
    if isinstance(tree, Mapping):
        return {key: _plain(it) for key, it in tree.items()}
    if dataclasses.is_dataclass(tree):
        return {name: _plain(it) for name, it in vars(tree).items() if it is not None}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)([*map(_plain, tree)])
    if tree is None or isinstance(tree, int):
        return tree
    parts, _ = pytree.tree_flatten_with_path(tree, lambda it: it is not tree)
    return {str(key).strip(".[]'"): _plain(it) for (key,), it in parts}


def results_of(program: ExportedProgram) -> Nesting:
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0])
    numbers = iter(range(len(program.graph_signature.output_specs)))
    leaves = [None if it is None else next(numbers) for spec, it in pairs if spec.kind is OutputKind.USER_OUTPUT]

    def leaf(value: Any, path: str) -> Nesting | None:
        return ["none", None, []] if value is None else ["array", value, []] if isinstance(value, int) else None

    return nesting_of(_plain(pytree.tree_unflatten(leaves, program.call_spec.out_spec)), leaf, "the result")
