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


def _exponentials(program: Program, x: Value, below: bool) -> tuple[Value, Value, list[Value]]:
    """x less its maximum, the exp of that, and the sums of `ExpSum`. A CPU gains from a pass for the maximum."""
    is_apart = program.target is not None and not program.target.is_gpu and not program.online
    top, *sums = program.reduce(Plain("max") if is_apart else ExpSum(below), x)
    shifted = x - exp_origin(top)
    term = call("exp_nonpositive", shifted)
    if is_apart:
        sums = program.reduce(Plain(), term, *[select(shifted < 0, term, 0)] * below)
    return shifted, term, sums


def softmax(program: Program) -> None:
    x, inf_as_zero = program.load("x"), program.options[0]
    _, term, (total,) = _exponentials(program, x, below=False)
    scale = call("reciprocal", total)
    scale = select(total.eq(0), 0, scale) if inf_as_zero else scale
    _store_forward(program, term * scale)


def log_softmax(program: Program) -> None:
    x = program.load("x")
    shifted, _, (total, below) = _exponentials(program, x, below=True)
    _store_forward(program, call("opaque", shifted) - call("log_of_exp_sum", total, below))


def softmax_backward(program: Program) -> None:
    y, dy = program.load("y"), program.load("dy")
    (total,) = program.reduce(Plain(), dy * y)
    program.store("dx", y * (dy - total))


def log_softmax_backward(program: Program) -> None:
    y, dy = program.load("y"), program.load("dy")
    (total,) = program.reduce(Plain(), dy)
    program.store("dx", call("fma", call("exp", y), -total, dy))
