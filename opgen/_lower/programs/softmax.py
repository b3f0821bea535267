"""Softmax and log-softmax, forward and backward."""

from ..maths.strict import after
from ..program import Program
from ..reducers import ExpSum, Plain, exp_origin
from ..values import Value, call, select
from .dropout import apply_dropout
from .post_ops import apply_post_ops


def _store_forward(program: Program, y: Value) -> None:
    if "src_scale" in program:
        y *= program.scalar("src_scale")
    if "threshold" in program:
        y, keep = apply_dropout(program, y)
    y = apply_post_ops(program, program.options[1], y)
    if "mask" in program:  # It may be written over an input, so it waits for all that y reads.
        program.store("mask", *after([y], [keep.to("u32")]))
    program.store("y", y / program.scalar("dst_scale") if "dst_scale" in program else y)


def softmax(program: Program) -> None:
    x, inf_as_zero = program.load("x"), program.options[0]
    top, total = program.reduce(ExpSum(), x)
    scale = call("reciprocal", total)
    scale = select(total.eq(0), 0, scale) if inf_as_zero else scale
    _store_forward(program, call("exp_nonpositive", x - exp_origin(top)) * scale)


def log_softmax(program: Program) -> None:
    x = program.load("x")
    top, total, below = program.reduce(ExpSum(below=True), x)
    one_maximum = (total > 0.5) & (total < 1.5)
    shifted = call("opaque", x - exp_origin(top))
    _store_forward(program, shifted - call("log1p", select(one_maximum, below, total - 1)))


def softmax_backward(program: Program) -> None:
    y, dy = program.load("y"), program.load("dy")
    (total,) = program.reduce(Plain(), dy * y)
    program.store("dx", y * (dy - total))


def log_softmax_backward(program: Program) -> None:
    y, dy = program.load("y"), program.load("dy")
    (total,) = program.reduce(Plain(), dy)
    program.store("dx", call("fma", call("exp", y), -total, dy))
