"""Everything that a function can reach, noted so that a later call can tell whether any of it has changed."""

import abc
import enum
import functools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CellType,
    DynamicClassAttribute,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, Generic

import numpy as np

from .._arrays import is_array_type
from .purity import IMPURE_NAMES, is_constant, is_heap_type, is_pure, is_pure_package
from .reads import reads_of
from .recorder import MAX_COMPARED_BYTES
from .tables import Table

# Beyond this, looking costs about as much as tracing.
_MAX_CHECKS = 2000
_UNSET = object()

_CONTAINERS = (list, set, deque, dict, OrderedDict, defaultdict, Counter)
# Classes whose instances keep nothing in C that could change unseen.
_OPEN_BASES = (object, SimpleNamespace, Generic, int, float, str, tuple, frozenset, *_CONTAINERS)
_STATELESS = (MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType, np.finfo, np.iinfo)
# Special attributes that code may name. The others, such as `__dict__` and `__globals__`, lead past what is noted.
_PLAIN_SPECIALS = {"__init__", "__new__", "__post_init__", "__setattr__", "__delattr__", "__class__", "__name__"}
_PLAIN_SPECIALS |= {name for name, it in vars(operator).items() if callable(it)}
# Methods that an enum, `dict` or NumPy calls by name, beside the special ones.
_HOOKS = {"_missing_", "keys", *(name for name in vars(np.ndarray) if not name.startswith("_"))}
# Only messages use the first two, and the others are called by modules that no guard gets through.
_NEVER_CALLED = {"__repr__", "__doc__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"}
_NEVER_CALLED |= {"__copy__", "__deepcopy__", "__replace__", "__init_subclass__", "__annotate__", "__annotate_func__"}


class Unguardable(Exception):
    """The function reaches something whose changes cannot be seen cheaply."""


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


def _layout(kind: Any) -> list:
    """It changes with a class's bases, its metaclass, and the names that it defines."""
    return [type(kind), kind.__mro__, *vars(kind)]


def _home(value: Any) -> list:
    """An object can be given another class, another dict of attributes, or more of them."""
    if not type(value).__dictoffset__:
        return [type(value)]
    return [type(value), own := value.__dict__, *own]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_called_unnamed(name: str, member: Any) -> bool:
    """Whether Python or a library may run a class's member though no code that the guard reads names it."""
    is_code = callable(member) or hasattr(type(member), "__get__")
    if not is_code or name in _NEVER_CALLED or isinstance(member, GetSetDescriptorType | MemberDescriptorType):
        return False
    return _is_special(name) or name in _HOOKS or (isinstance(member, property) and member.fset is not None)


def _is_python(kind: type) -> bool:
    """A class written in C has methods that belong to it and are no functions."""
    owners = (getattr(it, "__objclass__", None) for it in vars(kind).values() if type(it) in _STATELESS[1:3])
    allocator = vars(kind).get("__new__")
    is_own_allocator = type(allocator) is BuiltinFunctionType and allocator.__self__ is kind
    return is_heap_type(kind) and kind not in owners and not is_own_allocator


class TraceGuard:
    """Made before a function is traced. It does not keep the function itself alive."""

    def __init__(self, function: Callable, arguments: Iterable[Any]) -> None:
        self._entries: list[tuple[Callable, str, Any]] = []
        self._lists: list[tuple[Callable[[Any], list], Any, list]] = []
        self._arrays: list[tuple[np.ndarray, tuple]] = []
        self._registrations: object = None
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
        for array, contents in self._arrays:
            if _contents(array) != contents:
                return False
        return self._registrations is None or self._registrations == abc.get_cache_token()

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
        if "import" in reads.features or any(map(_is_special, reads.attributes - _PLAIN_SPECIALS)):
            raise Unguardable
        self._attributes |= reads.attributes
        self._pending += parts_of(function)[2:]
        for name in reads.global_names:
            if not self._note_entry(function.__globals__.get, name):
                self._note_entry(function.__builtins__.get, name)
        cells = dict(zip(function.__code__.co_freevars, map(cell_content, function.__closure__ or ())))
        for name in reads.logs - reads.global_names - reads.cells:
            if type(cells.get(name, function.__globals__.get(name, []))) not in (list, deque):
                raise Unguardable

    def _note_attributes(self, holder: Any, names: set[str]) -> None:
        own = getattr(holder, "__dict__", {})
        if isinstance(holder, ModuleType) and is_pure_package(holder.__name__):
            for name in names:
                if is_pure_package(f"{holder.__name__}.{name}") and name not in own:
                    continue
                if not self._note_entry(own.get, name):
                    raise Unguardable
            return
        if isinstance(holder, ModuleType) and "__getattr__" in own and names - set(own):
            raise Unguardable
        for name in names:
            inherited = next((vars(it)[name] for it in type(holder).__mro__ if name in vars(it)), _UNSET)
            is_in_c = isinstance(inherited, MemberDescriptorType | GetSetDescriptorType) and name != "__class__"
            if is_in_c and not isinstance(holder, int | float):
                self._note_entry(functools.partial(getattr, holder), name)
            elif name in own or isinstance(holder, ModuleType):
                self._note_entry(own.get, name)

    def _note_class(self, kind: type) -> None:
        if not is_heap_type(kind):
            raise Unguardable
        self._holders.append((kind, set()))
        self._note_list(_layout, kind)
        for name, member in vars(kind).items():
            if _is_called_unnamed(name, member):
                self._note_entry(vars(kind).get, name)
        self._pending += (type(kind), *kind.__bases__)
        if isinstance(kind, abc.ABCMeta):  # Registering a class changes what `isinstance` says.
            self._registrations = abc.get_cache_token()
        if isinstance(kind, enum.EnumType):
            self._pending += kind.__members__.values()

    def _note_holder(self, value: Any) -> None:
        self._holders.append((value, set()))
        self._note_list(_home, value)

    def _note_instance(self, value: Any) -> None:
        """Only an object whose whole state is in Python can be watched."""
        kind = type(value)
        if not all(it in _OPEN_BASES or _is_python(it) for it in kind.__mro__) or is_array_type(kind):
            raise Unguardable
        if isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, _CONTAINERS):
            self._note_list(_members, value)
        if isinstance(value, defaultdict):
            self._note_entry(functools.partial(getattr, value), "default_factory")
        if isinstance(value, enum.Enum):
            self._note_entry(vars(value).get, "_value_")
        elif is_pure(kind) and kind not in _OPEN_BASES:
            raise Unguardable
        if kind is SimpleNamespace or kind not in _OPEN_BASES:
            self._note_holder(value)
            self._pending.append(kind)

    def _note_callable(self, value: Any) -> None:
        if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            self._pending.append(value.__self__)
        elif isinstance(value, np.ufunc) and all("O" in it for it in value.types):  # From np.frompyfunc.
            raise Unguardable
        elif isinstance(value, np.ufunc) or is_pure(value):
            if getattr(value, "__name__", "") in IMPURE_NAMES:
                raise Unguardable
        elif isinstance(value, FunctionType):
            self._note_list(parts_of, value)
            self._note_code(value)
            self._note_holder(value)
        elif not isinstance(value, type):
            raise Unguardable
        elif value not in _OPEN_BASES:
            self._note_class(value)

    def _note(self, value: Any) -> None:
        if value is _UNSET or id(value) in self._seen or is_constant(value):
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind is np.ndarray:
            if value.nbytes > MAX_COMPARED_BYTES or value.dtype.hasobject:
                raise Unguardable
            self._arrays.append((value, _contents(value)))
        elif kind is Table:
            self._pending.append(value.plain)
        elif kind is ModuleType:
            self._holders.append((value, set()))
        elif kind is functools.partial:
            self._pending += (value.func, value.args, value.keywords)
            self._note_holder(value)
        elif kind is slice:
            self._pending += (value.start, value.stop, value.step)
        elif kind is MethodType:
            self._pending += (value.__func__, value.__self__)
        elif kind is property or isinstance(value, DynamicClassAttribute):
            self._pending += (value.fget, value.fset)
        elif kind in (staticmethod, classmethod):
            self._pending.append(value.__func__)
        elif hasattr(kind, "_is_traced_wrapper"):
            self._pending.append(value.__wrapped__)
            self._note_holder(value)
        elif kind is functools._lru_cache_wrapper:  # What it holds cannot be seen, and may be older than its inputs.
            if not is_pure(value.__wrapped__):
                raise Unguardable
        elif kind in _STATELESS or kind.__name__ == "_tuplegetter":
            pass
        elif isinstance(value, FunctionType | BuiltinFunctionType | np.ufunc | type) or kind is type(np.sum):
            self._note_callable(value)
        elif not hasattr(kind, "_is_stateless"):
            self._note_instance(value)
