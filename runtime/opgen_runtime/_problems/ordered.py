"""The problems of operations that depend on the order along an axis, for any plan to include."""

from .._arrays import View, bits_dtype, dtype_name
from .._errors import InvalidArgument, Unimplemented
from .options import TopKOptions
from .problems import POSITION, Operand, Problem, Scalar, problem

MAX_K = 1024
# A longer row is always cut into blocks.
LONGEST_RANKED = 2**16
# The operands of a top-k problem.
ROW, VALUES, INDICES, K = range(4)


def cumsum_problems(x: Operand, y: Operand, axis: int) -> list[Problem]:
    """`y`, which may be `x`, gets the running sums of `x`. Negative strides in both make them run from the end."""
    operands = [x._replace(name="x", role="input"), y._replace(name="y", role="output")]
    return [problem("scan.cumsum", x.view.shape, operands, reduced=(axis,), revisits=True, light=True)]


def check_k(k: int, length: int) -> None:
    if not 0 <= k <= length:
        raise InvalidArgument(f"k must be from 0 to the length of the axis, {length}, not {k}")
    if k > MAX_K:
        raise Unimplemented(f"top_k gives at most {MAX_K} elements of a row, not {k}")


def top_k_problems(x: Operand, values: Operand, indices: Operand, axis: int, largest: bool) -> list[Problem]:
    """`values` and `indices` have the shape of `x` but k along the axis. Either may be `x`, if k is the whole row."""
    shape, k, bits = x.view.shape, values.view.shape[axis], bits_dtype(x.view.dtype)
    check_k(k, shape[axis])
    if k == 0:
        return []
    operands = [
        Operand("x", "input", x.view._replace(dtype=bits), x.array),
        Operand("values", "output", values.view._replace(dtype=bits), values.array),
        Operand("indices", "output", indices.view, indices.array),
        # A position that stands still, and not a scalar, since the choice of kernel depends on it.
        Operand("k", "position", View(shape, POSITION, (0,) * len(shape), (), k)),
    ]
    options, flip = TopKOptions(dtype_name(x.view.dtype)), Scalar("flip", "s32", 0 if largest else -1)
    stated = problem("top_k.top_k", shape, operands, options=options, scalars=[flip], reduced=(axis,), light=k == 1)
    return [stated._replace(views=tuple(it.view for it in operands))]
