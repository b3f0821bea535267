"""Arguments and results nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any

# None for a leaf; else the container's type, its keys if it has any, and the structure of each member.
Structure = Any


class _Keys(tuple):
    """Unlike a tuple of them, it tells 1 from 1.0."""

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) is True and [*map(type, self)] == [*map(type, other)]

    __hash__ = tuple.__hash__


def _keys(tree: dict) -> tuple:
    return tuple(tree) if {str}.issuperset(map(type, tree)) else _Keys(tree)


def flattened(tree: Any, leaves: list, is_leaf: Callable[[Any], bool] = lambda it: False) -> Structure:
    """Appends the leaves."""
    kind = type(tree)
    is_named = issubclass(kind, tuple) and hasattr(kind, "_fields") and not getattr(tree, "__dict__", None)
    if not (kind in (tuple, list, dict) or is_named) or is_leaf(tree):
        leaves.append(tree)
        return None
    keys, members = (_keys(tree), tree.values()) if kind is dict else (None, tree)
    return kind, keys, tuple([flattened(member, leaves, is_leaf) for member in members])


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool] = lambda it: False) -> list:
    leaves: list = []
    flattened(tree, leaves, is_leaf)
    return leaves


def nested(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    members = [next(leaves) if it is None else nested(it, leaves) for it in inner]
    return (
        dict(zip(keys, members))
        if kind is dict
        else kind(members)
        if kind in (tuple, list)
        else tuple.__new__(kind, members)
    )


def positional(count: int) -> Structure:
    """Of a call with that many plain arguments and no keywords."""
    return tuple, None, ((tuple, None, (None,) * count), (dict, (), ()))


def types_in(structure: Structure) -> Iterator[Any]:
    """The user's own classes and keys, which the function can reach as well as the leaves."""
    if structure is not None:
        kind, keys, inner = structure
        yield from keys or [kind][: kind not in (tuple, list, dict)]
        for it in inner:
            yield from types_in(it)
