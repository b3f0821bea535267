"""Everything that a function can reach, noted so that a later call can tell whether any of it has changed."""

import enum
import functools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CellType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from .._arrays import is_array_type
from .reads import reads_of
from .recorder import MAX_COMPARED_BYTES

# Beyond this, looking costs about as much as tracing.
_MAX_CHECKS = 2000
_HEAP_TYPE = 1 << 9
_UNSET = object()

_CONSTANTS = (
    NoneType,
    EllipsisType,
    NotImplementedType,
    int,
    float,
    bool,
    complex,
    str,
    bytes,
    range,
    np.number,
    np.bool_,
    enum.Enum,
)
_CONTAINERS = (list, set, deque, dict, OrderedDict, defaultdict)
# What these packages offer depends on its arguments alone, but for the names below.
_PURE_PACKAGES = (
    "numpy",
    "math",
    "scipy",
    "ml_dtypes",
    "operator",
    "_operator",
    "itertools",
    "functools",
    "_functools",
    "builtins",
    "typing",
    "opgen",
    "opgen_runtime",
)
_IMPURE_NAMES = {
    *("random", "geterr", "get_printoptions", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "stats"),
    *("eval", "exec", "globals", "locals", "vars", "dir", "getattr", "hasattr", "open", "input", "id", "__import__"),
    *("attrgetter", "methodcaller"),
}
_NEVER_CALLED = ("__repr__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__init_subclass__")


class Unguardable(Exception):
    """The function reaches something whose changes cannot be seen cheaply."""


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset) and type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    if isinstance(value, np.dtype):
        return not value.names  # Fields can be renamed.
    return isinstance(value, _CONSTANTS) or (isinstance(value, np.generic) and not value.dtype.names)


def cell_content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


@functools.lru_cache(maxsize=2**10)
def _read_cells(code: Any) -> tuple[int, ...]:
    return tuple(place for place, name in enumerate(code.co_freevars) if name in reads_of(code).cells)


def parts_of(function: Any) -> list:
    """What a Python function is made of. Two with the very same parts behave alike."""
    parts = [function.__code__, function.__globals__]
    if function.__defaults__:
        parts += function.__defaults__
    if function.__kwdefaults__:
        parts += function.__kwdefaults__.values()
    if cells := function.__closure__:
        parts += [cell_content(cells[place]) for place in _read_cells(function.__code__)]
    return parts


def _members(container: Any) -> list:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(now: list, then: list) -> bool:
    """Equal objects will not do: 1 equals 1.0, and 0.0 equals -0.0."""
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _contents(array: np.ndarray) -> tuple:
    return array.shape, array.dtype, array.dtype.names, array.tobytes()


def is_pure_package(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _PURE_PACKAGES and not name.startswith("numpy.random")


def is_pure(function: Any) -> bool:
    """A wrapper may carry the module name of what it wraps, and one that functools made holds the user's code."""
    if type(function) is not FunctionType:
        return is_pure_package(getattr(function, "__module__", None))
    home = function.__globals__.get("__name__")
    return is_pure_package(home) and not (home == "functools" and function.__closure__)


class Guard:
    """Made before a function is traced. It does not keep the function itself alive."""

    def __init__(self, function: Callable, arguments: Iterable[Any]) -> None:
        self._entries: list[tuple[Callable, str, Any]] = []
        self._lists: list[tuple[Callable[[Any], list], Any, list]] = []
        self._arrays: list[tuple[np.ndarray, tuple]] = []
        self._seen: dict[int, Any] = {}
        self._attributes: set[str] = set()
        self._holders: list[tuple[Any, set[str]]] = []
        self._pending = list(arguments)
        if type(function) is FunctionType:
            self._parts = parts_of(function)
            self._note_code(function)
        else:
            self._parts = [function]
            self._pending.append(function)
        while self._pending:
            self._note(self._pending.pop())
            if not self._pending:  # Code found later may read attributes of objects found earlier.
                for holder, done in self._holders:
                    self._note_attributes(holder, self._attributes - done)
                    done |= self._attributes
            if len(self._entries) + len(self._seen) > _MAX_CHECKS:
                raise Unguardable

    def holds(self, function: Callable) -> bool:
        if not _are_same(parts_of(function) if type(function) is FunctionType else [function], self._parts):
            return False
        for get, name, value in self._entries:
            if get(name, _UNSET) is not value:
                return False
        for read, owner, parts in self._lists:
            if not _are_same(read(owner), parts):
                return False
        return not self._arrays or all(_contents(array) == contents for array, contents in self._arrays)

    def _note_entry(self, get: Callable, name: str) -> bool:
        self._entries.append((get, name, value := get(name, _UNSET)))
        self._pending.append(value)
        return value is not _UNSET

    def _note_list(self, read: Callable[[Any], list], owner: Any) -> None:
        self._lists.append((read, owner, parts := read(owner)))
        if len(parts) > _MAX_CHECKS:
            raise Unguardable
        self._pending += parts if read is _members else ()

    def _note_code(self, function: Any) -> None:
        reads = reads_of(function.__code__)
        if "import" in reads.features:
            raise Unguardable
        self._attributes |= reads.attributes
        self._pending += parts_of(function)[2:]
        for name in reads.global_names:
            if not self._note_entry(function.__globals__.get, name):
                self._pending.append(function.__builtins__.get(name))

    def _note_attributes(self, holder: Any, names: set[str]) -> None:
        if isinstance(holder, ModuleType) and is_pure_package(holder.__name__):
            if holder.__name__ in ("numpy", "scipy") and names & {"random", "stats"}:
                raise Unguardable
            self._pending += [vars(holder).get(name) for name in names]
            return
        own = getattr(holder, "__dict__", {})
        if "__dict__" in names or (isinstance(holder, ModuleType) and "__getattr__" in own and names - set(own)):
            raise Unguardable
        for name in names:
            inherited = [vars(it)[name] for it in type(holder).__mro__ if name in vars(it)]
            if inherited and isinstance(inherited[0], MemberDescriptorType):
                self._note_entry(functools.partial(getattr, holder), name)
            elif name in own or inherited or (isinstance(holder, type) and hasattr(holder, name)):
                self._note_entry(own.get, name)

    def _note_class(self, kind: type) -> None:
        if not kind.__flags__ & _HEAP_TYPE:
            raise Unguardable
        self._holders.append((kind, set()))
        for name, member in vars(kind).items():
            if name.startswith("__") and isinstance(member, FunctionType) and name not in _NEVER_CALLED:
                self._note_entry(vars(kind).get, name)
        self._pending += kind.__bases__

    def _note_instance(self, value: Any) -> None:
        """Only an object whose whole state is in Python can be watched."""
        for kind in type(value).__mro__:
            is_python = any(isinstance(it, FunctionType) for it in vars(kind).values()) or "__dict__" in vars(kind)
            is_python = (is_python or "__slots__" in vars(kind)) and bool(kind.__flags__ & _HEAP_TYPE)
            is_empty = kind.__flags__ & _HEAP_TYPE and set(vars(kind)) <= {"__module__", "__doc__", "__annotations__"}
            if not (is_python or is_empty or kind in (object, SimpleNamespace, tuple, frozenset, *_CONTAINERS)):
                raise Unguardable
        is_foreign = is_pure(type(value)) and type(value) not in (tuple, frozenset, *_CONTAINERS)
        if is_foreign or is_array_type(type(value)):
            raise Unguardable
        if isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, _CONTAINERS):
            self._note_list(_members, value)
        if type(value) not in (tuple, frozenset, *_CONTAINERS):
            self._holders.append((value, set()))
            self._pending += [type(value)] * (type(value) is not SimpleNamespace)

    def _note_callable(self, value: Any) -> None:
        if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | type | None):
            self._pending.append(value.__self__)
        elif isinstance(value, np.ufunc) and all("O" in it for it in value.types):  # From np.frompyfunc.
            raise Unguardable
        elif isinstance(value, np.ufunc) or is_pure(value):
            if getattr(value, "__name__", "") in _IMPURE_NAMES:
                raise Unguardable
        elif isinstance(value, FunctionType):
            self._note_list(parts_of, value)
            self._note_code(value)
            self._holders.append((value, set()))
        elif isinstance(value, type):
            self._note_class(value)
        else:
            raise Unguardable

    def _note(self, value: Any) -> None:
        if value is _UNSET or id(value) in self._seen or is_constant(value):
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind is np.ndarray:
            if value.nbytes > MAX_COMPARED_BYTES or value.dtype.hasobject:
                raise Unguardable
            self._arrays.append((value, _contents(value)))
        elif isinstance(value, ModuleType):
            self._holders.append((value, set()))
        elif kind is functools.partial:
            self._pending += (value.func, value.args, value.keywords)
        elif kind is slice:
            self._pending += (value.start, value.stop, value.step)
        elif kind is MethodType:
            self._pending += (value.__func__, value.__self__)
        elif kind is property:
            self._pending.append(value.fget)
        elif kind in (staticmethod, classmethod, functools._lru_cache_wrapper) or hasattr(kind, "_is_traced_wrapper"):
            self._pending.append(value.__wrapped__)
        elif kind in (MemberDescriptorType, np.finfo, np.iinfo) or kind.__name__ == "_tuplegetter":
            pass
        elif isinstance(value, FunctionType | BuiltinFunctionType | np.ufunc | type) or kind is type(np.sum):
            self._note_callable(value)
        elif not hasattr(kind, "_is_stateless"):
            self._note_instance(value)
