"""A module's worth of functions and layers for one source of kernels."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy

from .._ops import Operators
from ._dispatch import refuse_vulkan, sources
from ._functions import Functions
from ._modules import LAYERS


def _exported(method: Callable[..., Any], module: str) -> Callable[..., Any]:
    """A function that pickle finds by its name in the module, and that `torch.fx` records as one node."""

    @functools.wraps(method)
    def function(*arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments, *keywords.values()) if keywords else arguments:
            if isinstance(argument, Proxy):
                return argument.tracer.create_proxy("call_function", function, arguments, keywords)
        return method(*arguments, **keywords)

    function.__module__, function.__qualname__ = module, method.__name__
    return function


def bind(operators: Operators, source: str, module: types.ModuleType) -> None:
    """Fill a module with all that `opgen.torch` offers, running on these operators."""
    sources[source] = operators
    functions = Functions(source, module)
    for name in vars(Functions):
        if not name.startswith("__"):
            setattr(module, name, _exported(getattr(functions, name), module.__name__))
    for layer in LAYERS:
        members = {"__module__": module.__name__, "__doc__": layer.__doc__, "_functions": module}
        setattr(module, layer.__name__, type(layer.__name__, (layer,), members))


def bundle_namespace(operators: Operators, checksum: str) -> types.ModuleType:
    """It is named by the bundle's content, so that pickles find it in any process that has loaded that bundle."""
    refuse_vulkan(operators)
    name = f"{__package__}.bundle_{checksum}"
    if name not in sys.modules:
        module = types.ModuleType(name, "The functions and layers of `opgen.torch`, on the kernels of a bundle.")
        bind(operators, checksum, module)
        sys.modules[name] = module
        setattr(sys.modules[__package__], name.rpartition(".")[2], module)
    return sys.modules[name]
