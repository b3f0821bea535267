"""The problems of operations that depend on the order along an axis, for any plan to include."""

from .problems import Operand, Problem, problem


def cumsum_problems(x: Operand, y: Operand, axis: int) -> list[Problem]:
    """`y`, which may be `x`, gets the running sums of `x`. Negative strides in both make them run from the end."""
    operands = [x._replace(name="x", role="input"), y._replace(name="y", role="output")]
    return [problem("scan.cumsum", x.view.shape, operands, reduced=(axis,), revisits=True, light=True)]
