"""How a program's arguments and results nest, as JSON: [kind, detail, members].

An `array` has its number among the inputs or the outputs, and a `fixed` argument its text. A `dict` has its keys, and
a `namedtuple` its name and then its fields. A `tuple`, a `list` and `none` have no detail.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._errors import InvalidArgument, Unimplemented

Nesting = list


def fixed_text(value: Any) -> str | None:
    """None for what cannot be compared with a later call's, as a function cannot."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return str(np.dtype(value))
    if isinstance(value, np.generic):
        return f"{value.dtype}({value.item()!r})"
    return repr(value) if value is None or type(value) in (bool, int, float, str) else None


def nesting_of(tree: Any, leaf: Callable[[Any, str], Nesting | None], path: str) -> Nesting:
    """`leaf` is shown each part with its path, and gives None for one that may be a container."""
    if (own := leaf(tree, path)) is not None:
        return own
    if type(tree) is dict:
        if not all(type(key) in (str, int) for key in tree):
            raise Unimplemented(f"the keys of {path} must be strings or whole numbers, since the bundle stores them")
        return ["dict", [*tree], [nesting_of(it, leaf, f"{path}[{key!r}]") for key, it in tree.items()]]
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields")
    if not is_named and type(tree) not in (tuple, list):
        return ["fixed", fixed_text(tree), []]
    members = [nesting_of(it, leaf, f"{path}[{place}]") for place, it in enumerate(tree)]
    if is_named:
        return ["namedtuple", [type(tree).__name__, *tree._fields], members]
    return [type(tree).__name__, None, members]


def array_numbers(nesting: Nesting) -> Iterator[int]:
    kind, detail, members = nesting
    if kind == "array":
        yield detail
    for it in members:
        yield from array_numbers(it)


def gather(nesting: Nesting, value: Any, path: str, arrays: list) -> None:
    """Put each array of a value in its place, and check that the rest is as it was at export."""
    kind, detail, members = nesting
    if kind == "array":
        arrays[detail] = value
    elif kind == "dict":
        if not isinstance(value, dict) or value.keys() != set(detail):
            raise InvalidArgument(f"{path} must be a dict with the keys {', '.join(map(repr, detail))}")
        for key, it in zip(detail, members):
            gather(it, value[key], f"{path}[{key!r}]", arrays)
    elif kind not in ("fixed", "none"):
        if not isinstance(value, tuple | list) or len(value) != len(members):
            raise InvalidArgument(f"{path} must be a tuple or a list of {len(members)} entries")
        for place, (it, own) in enumerate(zip(members, value)):
            if it[0] == "array":  # A model's weights are many, and need no path.
                arrays[it[1]] = own
            else:
                gather(it, own, f"{path}[{place}]", arrays)
    elif kind == "fixed" and detail is None:
        raise InvalidArgument(f"{path} became part of the program at export; leave it out")
    elif fixed_text(value) != (detail or "None"):
        raise InvalidArgument(f"{path} was fixed as {detail} at export, and cannot be {fixed_text(value) or 'this'}")


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields)


def builder(nesting: Nesting) -> Callable[[Sequence[Any]], Any]:
    """A function that arranges arrays so."""
    kind, detail, members = nesting
    if kind in ("array", "none"):
        return (lambda arrays: None) if kind == "none" else lambda arrays: arrays[detail]
    parts = [*map(builder, members)]
    if kind == "dict":
        return lambda arrays: {key: it(arrays) for key, it in zip(detail, parts)}
    make = _named_tuple(*detail)._make if kind == "namedtuple" else {"tuple": tuple, "list": list}[kind]
    return lambda arrays: make([it(arrays) for it in parts])
