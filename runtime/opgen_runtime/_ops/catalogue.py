"""The list of operators."""

from collections.abc import Callable
from typing import Any

from .._errors import check_choice
from .._graph import counting, discard
from .._launch import Engine
from . import attention as _attention
from . import conv as _conv
from . import cross_entropy as _cross_entropy
from . import cumsum as _cumsum
from . import extreme, fuse_operator, memory
from . import fuse as _fuse
from . import layer_norm as _layer_norm
from . import prelu as _prelu
from . import rms_norm as _rms_norm
from . import soft_margin as _soft_margin
from . import softmax as _softmax
from . import top_k as _top_k
from . import transform as _transform
from .inlined import inlined_call


class Catalogue(Engine):
    """Each operator as a method."""

    _is_stateless = True  # To a traced function that calls them.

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
    layer_norm = _layer_norm.layer_norm
    layer_norm_backward = _layer_norm.layer_norm_backward
    cross_entropy = _cross_entropy.cross_entropy
    cross_entropy_backward = _cross_entropy.cross_entropy_backward
    soft_margin_loss = _soft_margin.soft_margin_loss
    soft_margin_loss_backward = _soft_margin.soft_margin_loss_backward
    min = extreme.min
    max = extreme.max
    argmin = extreme.argmin
    argmax = extreme.argmax
    top_k = _top_k.top_k
    cumsum = _cumsum.cumsum
    attention = _attention.attention
    conv = _conv.conv
    transform = _transform.transform
    transform_reduce = _transform.transform_reduce
    fuse = _fuse.fuse
    vjp = _fuse.vjp
    value_and_grad = _fuse.value_and_grad
    counting = staticmethod(counting)
    discard = discard

    def _inlined(self, op: str, positional: tuple, keywords: dict[str, Any]) -> Any:
        return inlined_call(op, positional, keywords)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: function for name, function in vars(Catalogue).items() if hasattr(function, "definition")},
    "fuse": fuse_operator.fuse,  # The method of that name is the decorator.
}


def find_operator(name: object) -> Any:
    return OPERATORS[check_choice("operator", str(name).lower().replace("-", "_"), OPERATORS)]
