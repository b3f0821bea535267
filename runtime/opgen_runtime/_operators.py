"""The list of operators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._engine import Engine
from ._errors import check_choice
from ._ops import extreme, memory
from ._ops import prelu as _prelu
from ._ops import rms_norm as _rms_norm
from ._ops import soft_margin as _soft_margin
from ._ops import softmax as _softmax
from ._ops import transform as _transform
from ._transform import trace

if TYPE_CHECKING:
    from ._prepared import Prepared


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
    rms_norm = _rms_norm.rms_norm
    rms_norm_backward = _rms_norm.rms_norm_backward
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

    def prepare(self, op: str, /, *arguments: Any, **keywords: Any) -> "Prepared":
        """Check and compile a call of `op` that has a `Descriptor` for each array, and return it to be run.

        `direction=` tells forward_training from forward_inference, which give equal results.
        """
        from ._prepared import Prepared  # It needs the list of operators.

        return Prepared(self, op, arguments, keywords)


OPERATORS: dict[str, Callable[..., Any]] = {
    name: function for name, function in vars(Operators).items() if hasattr(function, "definition")
}


def find_operator(name: object) -> Any:
    return OPERATORS[check_choice("operator", str(name).lower().replace("-", "_"), OPERATORS)]
