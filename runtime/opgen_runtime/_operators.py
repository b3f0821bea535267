"""The list of operators."""

from collections.abc import Callable
from typing import Any

from ._engine import Engine
from ._errors import check_choice
from ._ops import extreme, memory
from ._ops import prelu as _prelu
from ._ops import soft_margin as _soft_margin
from ._ops import softmax as _softmax
from ._ops import transform as _transform
from ._transform import trace


class Operators(Engine):
    """Every operator, running on the kernels of one source: the compiler, or a bundle."""

    asarray = memory.asarray
    empty = memory.empty
    reorder = memory.reorder
    softmax = _softmax.softmax
    log_softmax = _softmax.log_softmax
    softmax_backward = _softmax.softmax_backward
    log_softmax_backward = _softmax.log_softmax_backward
    prelu = _prelu.prelu
    prelu_backward = _prelu.prelu_backward
    soft_margin_loss = _soft_margin.soft_margin_loss
    soft_margin_loss_backward = _soft_margin.soft_margin_loss_backward
    min = extreme.min
    max = extreme.max
    argmin = extreme.argmin
    argmax = extreme.argmax
    transform = _transform.transform
    transform_reduce = _transform.transform_reduce
    counting = staticmethod(trace.counting)
    discard = trace.discard


OPERATORS: dict[str, Callable[..., Any]] = {
    name: function for name, function in vars(Operators).items() if hasattr(function, "definition")
}


def find_operator(name: object) -> Any:
    return OPERATORS[check_choice("operator", str(name).lower().replace("-", "_"), OPERATORS)]
