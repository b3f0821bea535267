"""Softmax and log-softmax, forward and backward."""

from ..arithmetic import Arithmetic
from ..maths.strict import after
from ..reducers import ExpSum, Plain, exp_origin
from ..values import Value, call, select
from .dropout import apply_dropout
from .post_ops import apply_post_ops


def _store_forward(arithmetic: Arithmetic, y: Value) -> None:
    if "src_scale" in arithmetic:
        y *= arithmetic.scalar("src_scale")
    if "threshold" in arithmetic:
        y, keep = apply_dropout(arithmetic, y)
    y = apply_post_ops(arithmetic, arithmetic.options.post_ops, y)
    if "mask" in arithmetic:  # It may be written over an input, so it waits for all that y reads.
        arithmetic.store("mask", *after([y], [keep.to("u32")]))
    arithmetic.store("y", y / arithmetic.scalar("dst_scale") if "dst_scale" in arithmetic else y)


def _exponentials(arithmetic: Arithmetic, x: Value, below: bool) -> tuple[Value, Value, list[Value]]:
    """x less its maximum, the exp of that, and the sums of `ExpSum`. A CPU gains from a pass for the maximum."""
    is_apart = arithmetic.target is not None and not arithmetic.target.is_gpu and not arithmetic.online
    top, *sums = arithmetic.reduce(Plain("max") if is_apart else ExpSum(below), x)
    shifted = x - exp_origin(top)
    term = call("exp_nonpositive", shifted)
    if is_apart:
        sums = arithmetic.reduce(Plain(), term, *[select(shifted < 0, term, 0)] * below)
    return shifted, term, sums


def softmax(arithmetic: Arithmetic) -> None:
    x, inf_as_zero = arithmetic.load("x"), arithmetic.options.inf_as_zero
    _, term, (total,) = _exponentials(arithmetic, x, below=False)
    scale = call("reciprocal", total)
    scale = select(total.eq(0), 0, scale) if inf_as_zero else scale
    _store_forward(arithmetic, term * scale)


def log_softmax(arithmetic: Arithmetic) -> None:
    x = arithmetic.load("x")
    shifted, _, (total, below) = _exponentials(arithmetic, x, below=True)
    _store_forward(arithmetic, call("opaque", shifted) - call("log_of_exp_sum", total, below))


def softmax_backward(arithmetic: Arithmetic) -> None:
    y, dy = arithmetic.load("y"), arithmetic.load("dy")
    (total,) = arithmetic.reduce(Plain(), dy * y)
    arithmetic.store("dx", y * (dy - total))


def log_softmax_backward(arithmetic: Arithmetic) -> None:
    y, dy = arithmetic.load("y"), arithmetic.load("dy")
    (total,) = arithmetic.reduce(Plain(), dy)
    arithmetic.store("dx", call("fma", call("exp", y), -total, dy))
