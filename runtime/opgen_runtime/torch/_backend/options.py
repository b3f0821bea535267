"""What `torch.compile` passes on as `mode` and `options`."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._errors import InvalidArgument, KernelNotFound, suggestion
from ..._ops import Operators
from .._dispatch import COMPILER, operators_of, refuse_vulkan
from .regions import Provider

_DEFAULTS = {"bundle": None, "missing": "error", "cuda_graphs": False, "report": None, "check": False}


class Options(NamedTuple):
    source: Provider
    cuda_graphs: bool
    report: Callable[[Any], Any] | None
    check: bool


@functools.lru_cache(8)
def _loaded(path: str, *version: int) -> Operators:
    """Each graph of a model asks for the bundle again."""
    return importlib.import_module("opgen_runtime").load(path)._operators


def _operators(bundle: Any) -> Operators:
    if isinstance(operators := getattr(bundle, "_operators", bundle), Operators):
        return operators
    if isinstance(bundle, str | os.PathLike):
        status = os.stat(bundle) if os.path.exists(bundle) else None
        return _loaded(os.path.abspath(bundle), *((status.st_mtime_ns, status.st_size) if status else ()))
    if bundle is not None:
        raise InvalidArgument(f"the option bundle must be a path or a loaded bundle, not {type(bundle).__name__}")
    if importlib.util.find_spec("opgen") is None:
        raise KernelNotFound('only opgen\'s runtime is installed, so torch.compile needs options={"bundle": PATH}')
    importlib.import_module("opgen.torch")
    return operators_of(COMPILER)


def read_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode not in (None, "default", "reduce-overhead"):
        raise InvalidArgument(f"opgen's modes are default and reduce-overhead, not {mode!r}")
    for name in options or ():
        if name not in _DEFAULTS:
            raise InvalidArgument(f"opgen has no option {name!r}; {suggestion(name, _DEFAULTS)}")
    given: dict[str, Any] = _DEFAULTS | {"cuda_graphs": mode == "reduce-overhead"} | dict(options or {})
    if given["missing"] not in ("error", "eager"):
        raise InvalidArgument(f"the option missing must be 'error' or 'eager', not {given['missing']!r}")
    report = given["report"]
    if not (callable(report) or report in (None, False, True)):
        raise InvalidArgument(f"the option report must be True or a function, not {report!r}")
    refuse_vulkan(operators := _operators(given["bundle"]))
    return Options(
        Provider(operators, given["missing"] == "eager"),
        bool(given["cuda_graphs"]) and not given["check"],  # A replay would run none of the comparisons.
        functools.partial(print, file=sys.stderr) if report is True else report or None,
        bool(given["check"]),
    )
