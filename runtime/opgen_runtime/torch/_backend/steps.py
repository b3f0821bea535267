"""ATen nodes apart from their graph, so that equal layers are recognised; and translating or running them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._errors import OpgenError
from ..._graph import is_traced
from .aten import TRANSLATIONS, VIEWS, Declined, Site, element_type, why_overflows, working_type
from .choices import may_add_atomically
from .values import is_written, tensors_of


class Ref:
    """An input or an earlier step's result. The inputs are numbered first."""

    def __init__(self, place: int) -> None:
        self.place = place

    def __repr__(self) -> str:
        return f"%{self.place}"


def _mapped(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, tuple | list):
        return [_mapped(it, kind, replace) for it in value]
    return {key: _mapped(it, kind, replace) for key, it in value.items()} if isinstance(value, dict) else value


class AtenCall(NamedTuple):
    """Its `repr` tells it from any other. `dtypes` are those of its results."""

    target: Any
    args: list
    kwargs: dict[str, Any]
    dtypes: tuple[torch.dtype, ...]
    is_written: bool

    def _arguments(self, values: Sequence[Any]) -> Any:
        return _mapped([self.args, self.kwargs], Ref, lambda it: values[it.place])

    def run(self, values: Sequence[Any]) -> Any:
        args, kwargs = self._arguments(values)
        return self.target(*args, **kwargs)

    def translate(self, trace: Any, values: Sequence[Any], name: str) -> Any:
        args, kwargs = self._arguments(values)
        if self.target not in VIEWS:
            dtype = working_type(self.target, args, self.dtypes[0])
            if reason := why_overflows(self.target, args, kwargs, dtype):
                raise Declined(reason)
        site = Site(trace, element_type(self.dtypes[0]), self.is_written, may_add_atomically())
        try:
            result = TRANSLATIONS[self.target](site, *args, **kwargs)
            if is_traced(result):
                return site.loose(result)
            return [site.loose(it, element_type(dtype)) for it, dtype in zip(result, self.dtypes, strict=True)]
        except Declined:
            raise
        except Exception as error:
            raise fault(name, self.target, f"{type(error).__name__}: {error}") from error


def fault(name: str, target: Any, what: str) -> OpgenError:
    return OpgenError(f"opgen failed to translate the node {name} ({target}), which is a bug in opgen. {what}")


def steps_of(nodes: Sequence[Node], inputs: Sequence[Node]) -> list[AtenCall]:
    refs = {node: Ref(place) for place, node in enumerate([*inputs, *nodes])}
    return [
        AtenCall(
            node.target,
            _mapped(node.args, Node, refs.__getitem__),
            _mapped(node.kwargs, Node, refs.__getitem__),
            tuple(it.dtype for it in tensors_of(node)),
            is_written(node),
        )
        for node in nodes
    ]


def run_steps(steps: Sequence[AtenCall], inputs: Sequence[Any]) -> list:
    """With torch's own kernels. Gives the inputs, then each step's result."""
    values = list(inputs)
    for step in steps:
        values.append(step.run(values))
    return values
