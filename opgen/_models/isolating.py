"""Tracing and calling a user's model so that it stays as it was."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from opgen_runtime._errors import Unimplemented

from .results import traceable


def _containers(model: torch.nn.Module) -> Iterator[Any]:
    """The dicts and lists that it holds, with those of its objects. A logger's, say, belong to Python's library."""
    pending, seen = list[Any]([model]), set[int]()
    while pending:
        if id(it := pending.pop()) in seen or isinstance(it, torch.Tensor | type | ModuleType):
            continue
        seen.add(id(it))
        if isinstance(it, dict | list | deque):
            yield it
        if isinstance(it, dict | list | deque | tuple):
            pending += it.values() if isinstance(it, dict) else it
        elif type(it) is SimpleNamespace or type(it).__module__.partition(".")[0] not in sys.stdlib_module_names:
            pending.append(getattr(it, "__dict__", None))


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


@contextlib.contextmanager
def _restoring_objects(model: torch.nn.Module) -> Iterator[None]:
    """torch's tracing would leave fake tensors in them, as in a cache. A copy would part the model from its hooks."""
    saved = [(it, _members(it)) for it in _containers(model)]
    try:
        yield
    finally:
        for it, members in saved:
            if [*map(id, _members(it))] != [*map(id, members)]:
                it.clear()
                it.update(zip(members, members[len(members) // 2 :])) if isinstance(it, dict) else it.extend(members)


def _is_alike(old: torch.Tensor, new: torch.Tensor | None) -> bool:
    return new is not None and new.dtype == old.dtype and statically_known_true(sym_eq(new.shape, old.shape))


@contextlib.contextmanager
def isolated(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Only what its calls write into tensors outlasts this. One that replaces buffers ends by writing into them.

    torch would write those one by one, which is wrong where a result or a new value is an old buffer.
    """
    before: dict[str, torch.Tensor] = {}

    def remember(*_: Any) -> None:
        before.update(model.named_buffers(remove_duplicate=False))

    def write(_: Any, arguments: Any, results: Any) -> Any:
        after, results = dict(model.named_buffers(remove_duplicate=False)), traceable(results)
        assigned = [name for name, old in before.items() if after.get(name) is not old]
        for name in (it for it in assigned if not _is_alike(before[it], after.get(it))):
            raise Unimplemented(
                f"the model gives its buffer {name} another shape or type, but state keeps both; "
                "make the buffer as large as it can get, and write into it"
            )
        if not assigned:
            return results
        results, values = pytree.tree_map_only(torch.Tensor, torch.clone, (results, [after[it] for it in assigned]))
        for name, value in zip(assigned, values):
            path, _, own = name.rpartition(".")
            setattr(model.get_submodule(path), own, before[name].copy_(value))
        return results

    with _restoring_objects(model), model.register_forward_pre_hook(remember), model.register_forward_hook(write):
        yield model


@contextlib.contextmanager
def restoring(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    saved = [(it, it.clone()) for it in tensors]
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.copy_(values)
