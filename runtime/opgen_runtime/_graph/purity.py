"""Which values never change, and which functions depend on their arguments alone."""

import sys
from types import EllipsisType, FunctionType, NoneType, NotImplementedType
from typing import Any

import numpy as np

_CONSTANTS = {NoneType, EllipsisType, NotImplementedType, int, float, bool, complex, str, bytes, range}
_PURE_PACKAGES = {"numpy", "math", "scipy", "ml_dtypes", "opgen", "opgen_runtime"}
_PURE_PACKAGES |= {"operator", "_operator", "itertools", "functools", "_functools", "builtins", "typing", "enum", "abc"}
_IMPURE_MODULES = ("numpy.random", "numpy.ctypeslib", "scipy.stats", "scipy.io", "scipy.datasets")
# What those packages offer that looks at files, at settings, or at attributes that no code names.
IMPURE_NAMES = {
    *("random", "random_array", "rand", "geterr", "geterrcall", "get_printoptions", "getbufsize", "datetime64"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "open", "input"),
    *("eval", "exec", "globals", "locals", "vars", "dir", "getattr", "hasattr", "id", "__import__"),
    *("attrgetter", "methodcaller", "get_type_hints"),
}
_HEAP_TYPE = 1 << 9


def is_constant(value: Any) -> bool:
    """An instance of a subclass is not, since it has methods and attributes of its own."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    if issubclass(kind, np.dtype):
        return not value.names  # Fields can be renamed.
    return kind in _CONSTANTS or (issubclass(kind, np.generic) and kind is value.dtype.type and kind is not np.void)


def is_heap_type(kind: type) -> bool:
    """Every class written in Python is one."""
    return bool(kind.__flags__ & _HEAP_TYPE)


def is_pure_package(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _PURE_PACKAGES and not name.startswith(_IMPURE_MODULES)


def is_pure(function: Any) -> bool:
    """A wrapper may carry the module name of what it wraps, and one that functools made holds the user's code."""
    if type(function) is FunctionType:
        home = function.__globals__.get("__name__")
        return is_pure_package(home) and not (home == "functools" and function.__closure__)
    home = getattr(function, "__module__", None)
    if isinstance(function, type) and is_heap_type(function) and is_pure_package(home):
        # A class made by exec or by a factory names a module that does not have it.
        return getattr(sys.modules.get(home), function.__name__, None) is function  # type: ignore[arg-type]
    return is_pure_package(home)
