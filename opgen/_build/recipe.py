"""Reading a recipe, and multiplying out its lists."""

import contextlib
import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opgen_runtime._bundle import Entry
from opgen_runtime._devices import KINDS, Target
from opgen_runtime._errors import InvalidArgument, Unimplemented, check_choice, suggestion
from opgen_runtime._ops import find_operator, is_expression, without_synonyms
from opgen_runtime._revisions import NEWEST, UNNAMED

from .._jit import resolve_target
from .toml_file import MAX_ENTRIES, read_toml

FORMAT = 3
MAX_KEYS = 40
MAX_COMBINATIONS = MAX_ENTRIES  # Each entry is at least one.
KEYS = ("format", "revision", "targets", "variants", "dynamic", "kernel")
_NUMBER_LISTS = ("strides", "byte_strides")
_SHAPES = ("shape", "weights", "target", "dy")


class BuildItem(NamedTuple):
    """An entry without lists. `variants` limits, by kind of device, the kernels made for its `?` extents.

    `dynamic` asks for every other extent too.
    """

    where: str
    entry: Entry
    variants: Mapping[str, int] = {}
    dynamic: bool = False


class Recipe(NamedTuple):
    """`programs` has the entries that have a name."""

    targets: list[Target]
    requests: list[BuildItem]
    revision: int = NEWEST
    programs: Mapping[str, BuildItem] = {}


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Say which part of the recipe an error is about."""
    try:
        yield
    except (InvalidArgument, Unimplemented) as error:
        raise type(error)(f"{where}: {error}") from None
    except RecursionError:
        raise InvalidArgument(f"{where}: it is nested too deeply") from None


def _check_count(count: int) -> None:
    """Called as the count grows, so that the work done before a refusal is small."""
    if count > MAX_COMBINATIONS:
        raise InvalidArgument(
            f"its lists multiply to at least {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}"
        )


def _choices(key: str, value: Any, nested: bool = False) -> list[Any]:
    if isinstance(value, Mapping):
        if nested:
            raise InvalidArgument(f"{key} cannot be a table within an array's table")
        return _combinations(value, (), nested=True)
    if not isinstance(value, list | tuple):
        return [value]
    if any(type(it) is int for it in value) and key in _SHAPES + _NUMBER_LISTS:
        return ["x".join(map(str, value))]
    if not value:
        raise InvalidArgument(f"{key} is an empty list")
    choices = []
    for it in value:
        choices += _choices(key, it, nested)
        _check_count(len(choices))
    return choices


def _combinations(table: Mapping[str, Any], whole: Sequence[str], nested: bool = False) -> list[Entry]:
    """Every list multiplies, but for the keys in `whole`, whose one value is a list."""
    if len(table) > MAX_KEYS:
        raise InvalidArgument(f"a table has {len(table):,} keys, which is more than any operator takes")
    choices = []
    for key, value in table.items():
        choices.append([value] if key in whole else _choices(key, value, nested))
        _check_count(math.prod(map(len, choices)))
    return [dict(zip(table, values)) for values in itertools.product(*choices)]


@functools.cache
def _list_keys(operator: Callable) -> tuple[str, ...]:
    parameters = inspect.signature(operator).parameters.values()
    return "out", *(it.name for it in parameters if it.kind is it.VAR_POSITIONAL or "Sequence" in str(it.annotation))


def _variants(value: Any) -> dict[str, int]:
    limits = dict(value) if isinstance(value, Mapping) else dict.fromkeys(KINDS, value)
    for kind, limit in limits.items():
        check_choice("kind of device in variants", kind, KINDS)
        if type(limit) is not int or limit < 0:
            raise InvalidArgument(f"variants is a whole number, or a table such as {{ rocm = 4 }}, not {value!r}")
    return limits


def _is_dynamic(table: Mapping[str, Any], default: bool) -> bool:
    if type(value := table.get("dynamic", default)) is not bool:
        raise InvalidArgument(f"dynamic is true or false, not {value!r}")
    return value


def _requests(where: str, table: Any, variants: Mapping[str, int], dynamic: bool) -> Iterator[BuildItem]:
    with blaming(where):
        if not isinstance(table, Mapping):
            raise InvalidArgument("it is not a table; write [[kernel]] above its keys")
        if "op" not in table:
            raise InvalidArgument(f"op is missing; the keys are {', '.join(map(str, table)) or 'none'}")
        if "targets" in table:
            raise InvalidArgument("targets belongs at the top of the recipe, before the first [[kernel]]")
        variants = {**variants, **_variants(table.get("variants", {}))}
        rest = {
            key: value for key, value in without_synonyms(table).items() if key not in ("op", "variants", "dynamic")
        }
        if "extents" in table and "name" not in table:
            raise InvalidArgument("extents belongs to a program; give the entry a name")
        entries = functools.cache(functools.partial(_combinations, rest))
        for op in _choices("op", table["op"]):
            for entry in entries(_list_keys(find_operator(op))):
                yield BuildItem(f"{where} ({op})", {"op": op, **entry}, variants, _is_dynamic(table, dynamic))


def _program(where: str, table: Mapping[str, Any], variants: Mapping[str, int]) -> BuildItem:
    with blaming(where):
        check_program_name(table["name"])
        if table.get("dynamic"):
            raise InvalidArgument("a program serves the extents that its ? open; write those in place of dynamic")
    rest = {key: it for key, it in table.items() if key not in ("name", "extents")}
    item, *others = itertools.islice(_requests(where, rest, variants, False), 2)
    if others:
        key = next((key for key, it in item.entry.items() if others[0].entry[key] != it), "a key")
        raise InvalidArgument(
            f"{where}: an entry with a name is one program, but {key} has a list; write an entry for each, "
            "with a name of its own"
        )
    return item._replace(where=f"{where} ({table['name']})", entry=item.entry | {"extents": table.get("extents", {})})


def check_program_name(name: Any) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidArgument(f"a program's name must be printable text, not {name!r}")


def _version(recipe: Mapping[str, Any], key: str, oldest: int, newest: int) -> int:
    if type(value := recipe.get(key, newest)) is not int or value < oldest:
        raise InvalidArgument(f"{key} is a whole number from {oldest} to {newest}, without quotes, not {value!r}")
    if value > newest:
        raise InvalidArgument(f"it has {key} {value}, but this opgen reads {key}s up to {newest}; upgrade opgen")
    return value


def read_targets(names: Any) -> list[Target]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not names:
        raise InvalidArgument(f'targets is a list such as ["cpu", "cuda:sm_90"], not {names!r}')
    return sorted(set(map(resolve_target, names)))


def read_recipe(source: str | os.PathLike | Mapping[str, Any], targets: Sequence[str] | None = None) -> Recipe:
    """`targets` replaces the recipe's own. Without either, the target is this machine's CPU."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InvalidArgument(f"a recipe is a path or a dict, not {type(source).__name__}")
    name = "the recipe" if isinstance(source, Mapping) else str(source)
    with blaming(name):
        recipe = source if isinstance(source, Mapping) else read_toml(Path(source))
        version, revision = _version(recipe, "format", 1, FORMAT), _version(recipe, "revision", UNNAMED, NEWEST)
        for key in recipe.keys() - set(KEYS):
            raise InvalidArgument(f"unknown key {key!r}; {suggestion(key, KEYS)}")
        if not isinstance(tables := recipe.get("kernel"), list | tuple) or not tables:
            raise InvalidArgument("it has no [[kernel]] entries; mind the double brackets")
        defaults = _variants(recipe.get("variants", {})), _is_dynamic(recipe, False)
    with blaming("the targets" if targets else f"{name}, targets"):
        chosen = read_targets(targets or recipe.get("targets", "cpu"))
    programs: dict[str, BuildItem] = {}
    unnamed = []
    for where, table in ((f"{name}, entry {n}", it) for n, it in enumerate(tables, 1)):
        if not isinstance(table, Mapping) or "name" not in table:
            unnamed.append((where, table))
        elif (item := _program(where, table, defaults[0])) is not programs.setdefault(table["name"], item):
            raise InvalidArgument(f"{where}: an earlier entry is named {table['name']} too")
    everything = (it for where, table in unnamed for it in _requests(where, table, *defaults))
    requests = list(itertools.islice(everything, MAX_COMBINATIONS + 1))
    if len(requests) > MAX_COMBINATIONS:
        raise InvalidArgument(f"{name}: its lists multiply to more than the limit of {MAX_COMBINATIONS:,} combinations")
    # Formats 1 and 2 name no revision, and only a function that is written out can depend on one.
    if version < 3 and "revision" not in recipe and any(is_expression(it.entry.get("function")) for it in requests):
        revision = UNNAMED
    return Recipe(chosen, requests, revision, programs)
