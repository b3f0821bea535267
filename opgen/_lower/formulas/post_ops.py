"""oneDNN's post-ops, each from the Graph of its NumPy function."""

import operator
from collections.abc import Callable, Sequence

from opgen_runtime._arrays import DTYPES
from opgen_runtime._graph import flatten
from opgen_runtime._ops import post_op_node

from ..arithmetic import Arithmetic
from ..values import Value, rint
from . import steps as lowered

# A post-op need not give NumPy's very bits, which would take up to a tenth longer.
_RELAXED: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "rint": rint,
}


def apply_post_ops(arithmetic: Arithmetic, names: Sequence[str], v: Value) -> Value:
    for place, name in enumerate(names):
        inputs = [v, *(arithmetic.scalar(f"{it}{place}") for it in ("alpha", "beta") if f"{it}{place}" in arithmetic)]
        inputs += [arithmetic.load(f"{it}{place}") for it in ("operand", "condition") if f"{it}{place}" in arithmetic]
        steps, (result,), leaves = flatten([post_op_node(name, DTYPES[v.type])])
        values: list[Value] = []
        for step in steps:
            if step[0] == "input":
                values.append(inputs[leaves[step[2]].detail[0]])
            elif step[0] == "constant":
                values.append(lowered.number(*step[1:]))
            elif step[0] in _RELAXED:
                values.append(_RELAXED[step[0]](*(values[it] for it in step[2:])))
            else:
                values.append(lowered.operation(steps, step, values))
        v = values[result]
    return v
