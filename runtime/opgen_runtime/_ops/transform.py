"""transform and transform_reduce: a user's function over the elements of arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape, View, dense, dtype_name, parse_dtype, shape_text
from .._devices import get_device
from .._errors import InvalidArgument, Unimplemented, check_choice
from .._graph import (
    APPROXIMATE,
    MAX_INPUTS,
    REDUCTIONS,
    Counting,
    ElementSteps,
    Node,
    Results,
    check_apart,
    check_element_type,
    check_plain,
    common_shape,
    discard,
    fields,
    flatten,
    grouped,
    held_as,
    input_node,
    is_number,
    reduced_type,
    remembered_trace,
    stored_nodes,
)
from .._launch import Caller
from .._problems import (
    POSITION,
    Operand,
    Plan,
    Scalar,
    TransformOptions,
    TransformReduceOptions,
    fill,
    position,
    problem,
)
from .._tensors import Array, as_array, as_output
from . import function_entries as entries
from . import transform_reference as reference
from .arguments import output_view, whole_number
from .definition import Definition, operator

_LIGHT_STEPS = 6  # Inputs and numbers count too.


class _Counted(NamedTuple):
    """A counting input, and the place of its start among the call's scalars."""

    shape: Shape
    start: int


# For each input: the number of its array, a counting input, or None for a Python number.
Sources = tuple[int | _Counted | None, ...]


def _trace(function: Callable, inputs: Sequence[Any]) -> tuple[Results, Sources, list[Array], tuple]:
    """The results, where each input comes from, the arrays and the scalars."""
    starts: tuple = ()
    arrays: list[Array] = []
    sources: list[int | _Counted | None] = []
    terms = []
    if not callable(function):
        hint = "; it comes before the arrays" * any(map(callable, inputs))
        raise InvalidArgument(f"the first argument must be a function, not {type(function).__name__}{hint}")
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InvalidArgument(f"the function needs from 1 to {MAX_INPUTS} inputs, not {len(inputs)}")
    for value in inputs:
        if type(value) is np.ndarray and value.dtype.isnative:
            sources.append(len(arrays))
            arrays.append(value)
        elif type(value) is Counting:
            sources.append(_Counted(value.shape, len(starts)))
            starts += (value.start,)
        elif is_number(value) and not all(map(is_number, inputs)):
            sources.append(None)
            terms.append(value)
            continue
        else:
            check_plain("an input", value)
            value = as_array("an input", value)
            sources.append(len(arrays))
            arrays.append(value)
        terms.append(input_node(len(terms), value.dtype))
    results, scalars, hazards = remembered_trace(function, terms, len(starts))
    if hazards:
        check_apart(hazards, [arrays[it] if isinstance(it, int) else None for it in sources])
    return results, tuple(sources), arrays, starts + scalars


def _shape(sources: Sources, inputs: Sequence[View | Array]) -> Shape:
    return common_shape(it.shape if isinstance(it, _Counted) else inputs[it].shape for it in sources if it is not None)


def _field_views(view: View) -> list[View]:
    if view.blocks and view.dtype.names:
        raise Unimplemented("records have no blocked layouts")
    return [view._replace(dtype=dtype, offset=view.offset + offset) for dtype, offset in fields(view.dtype)]


def _leaves(expression: ElementSteps, sources: Sources, inputs: tuple[View, ...]) -> tuple[list[Operand], list[Scalar]]:
    """What the expression reads. Inputs and fields that it does not use cost nothing."""
    operands, scalars = [], []
    for name, leaf in expression.leaves.items():
        kind = dtype_name(held_as(leaf.dtype))
        if leaf.op == "scalar":
            scalars.append(Scalar(name, kind, argument=leaf.detail))
        elif isinstance(source := sources[leaf.detail[0]], _Counted):
            operands.append(position(name, source.shape, dense(source.shape, POSITION).strides))
            scalars.append(Scalar(f"{name}_start", kind, argument=source.start))
        else:
            assert source is not None
            operands.append(Operand(name, "input", _field_views(inputs[source])[leaf.detail[1] or 0], source))
    return operands, scalars


def _is_light(expression: ElementSteps) -> bool:
    operations = [step[0] for step in expression.steps]
    return len(operations) <= _LIGHT_STEPS and not set(operations) & set(APPROXIMATE)


def _size_limit(size_limit: Any) -> int:
    if whole_number("size_limit", size_limit) < 1:
        raise InvalidArgument(f"size_limit must be at least 1, not {size_limit}")
    return int(size_limit)


def _plan(options: tuple, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    results, dtypes, sources, size_limit = options
    shape = _shape(sources, inputs)
    model = next((view for view in inputs if view.shape == shape), dense(shape, POSITION))
    views, stored, written = [], [], []
    for array, (result, dtype, out) in enumerate(zip(results, dtypes, outs), len(inputs)):
        dtype = check_element_type("the result", dtype if dtype is not None else out.dtype if out else result.dtype)
        views.append(output_view(out, dense(shape, dtype, model.order(), () if dtype.names else model.blocks)))
        stored += stored_nodes(result, dtype)
        written += [(view, array) for view in _field_views(views[-1])]
    expression = flatten(stored)
    operands, scalars = _leaves(expression, sources, inputs)
    operands += [Operand(f"y{place}", "output", view, array) for place, (view, array) in enumerate(written)]
    each = problem(
        "transform.each",
        shape,
        operands,
        options=TransformOptions(expression.steps, expression.results),
        scalars=scalars,
        size_limit=size_limit,
        light=_is_light(expression),
    )
    return Plan(tuple(views), (each,))


def _plan_reduction(options: tuple, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    result, op, dtype, sources, size_limit = options
    shape, (out,) = _shape(sources, inputs), outs
    total = output_view(out, dense((), reduced_type(result, op, dtype)))
    if 0 in shape:
        if op in ("min", "max"):
            raise InvalidArgument(f"the shape {shape_text(shape)} is empty and has no {op}")
        return Plan((total,), (fill(total, len(inputs), op == "all"),))
    expression = flatten([result])
    operands, scalars = _leaves(expression, sources, inputs)
    # A function that reads nothing still needs something to count its elements.
    operands = operands or [position("at", shape, dense(shape, POSITION).strides)]
    whole = problem(
        "transform.reduce",
        shape,
        [*operands, Operand("y0", "result", total, len(inputs))],
        options=TransformReduceOptions(expression.steps, expression.results, op),
        scalars=scalars,
        reduced=tuple(range(len(shape))),
        size_limit=size_limit,
        light=_is_light(expression),
    )
    return Plan((total,), (whole,))


@operator(
    Definition(
        arrays=entries.default_inputs,
        reference=reference.each,
        data=reference.data,
        examples=[
            {"shape": "10007", "dtype": "bf16", "function": "opgen_runtime.functions:silu_mul"},
            {"shape": "37x129", "dtype": "s16", "function": "where(x0 > x1, x0 // 7, x0 * x1)", "out_dtype": "s32"},
        ],
    )
)
def transform(
    caller: Caller,
    function: Callable,
    *inputs: Any,
    dtype: Any = None,
    out: Any = None,
    size_limit: int | None = None,
    device: str | None = None,
) -> Any:
    """`function(*inputs)` as NumPy would compute it, in one pass. A function that returns a tuple gives a tuple.

    `dtype` converts the result, as does the type of `out`. `size_limit` bounds the elements of one launch.
    """
    returned, sources, arrays, scalars = _trace(function, inputs)
    limit = None if size_limit is None else _size_limit(size_limit)
    if type(returned) is Node and dtype is None and (out is None or type(out) is np.ndarray):
        options = (returned,), (None,), sources, limit
        return caller.call(_plan, options, arrays, (out if out is None else as_output(out),), device, scalars)[0]
    results, dtypes, outs, several = grouped(returned, dtype, out)
    kept = [place for place, it in enumerate(outs) if it is not discard]
    delivered: dict[int, Array] = {}
    if kept:
        options = tuple(results[n] for n in kept), tuple(dtypes[n] for n in kept), sources, limit  # type: ignore[assignment]
        delivered = dict(zip(kept, caller.call(_plan, options, arrays, [outs[n] for n in kept], device, scalars)))
    else:  # The function is pure, so there is nothing to run.
        _shape(sources, arrays)
        get_device(device or "cpu")
    return tuple(map(delivered.get, range(len(results)))) if several else delivered.get(0)


@operator(
    Definition(
        arrays=entries.default_inputs,
        reference=reference.reduced,
        data=reference.finite_data,
        examples=[
            {"shape": "300007", "function": "x0 * x1"},
            {"shape": "100003", "dtype": "u64", "inputs": [{"counting": 2**40}], "function": "x0 * x0 >> 3"},
        ],
    )
)
def transform_reduce(
    caller: Caller,
    function: Callable,
    *inputs: Any,
    op: str = "sum",
    dtype: Any = None,
    out: Any = None,
    size_limit: int | None = None,
    device: str | None = None,
) -> Any:
    """The "sum", "min", "max", "any" or "all" of `function(*inputs)`, whose elements are never stored.

    `dtype` is the type in which they are reduced, as in `np.sum`. The result has rank 0.
    """
    returned, sources, arrays, scalars = _trace(function, inputs)
    if type(returned) is not Node or returned.op == "record":
        raise InvalidArgument("the function of transform_reduce must return one number, not a tuple or a record")
    options = (
        returned,
        check_choice("op", op, REDUCTIONS),
        None if dtype is None else parse_dtype(dtype),
        sources,
        None if size_limit is None else _size_limit(size_limit),
    )
    return caller.call(_plan_reduction, options, arrays, (as_output(out),), device, scalars)[0]
