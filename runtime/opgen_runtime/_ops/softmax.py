"""Softmax and log-softmax, forward and backward."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, FLOAT8S, FLOATS, LETTERS, Shape, View, check_dtype, computing_dtype, dense, dtype_name
from .._errors import InvalidArgument, Unimplemented, check_choice
from .._launch import Caller
from .._problems import Operand, Plan, Scalar, SoftmaxOptions, position, problem
from .._tensors import as_array, as_output
from . import softmax_reference as reference
from .arguments import (
    check_same_dtype,
    check_shape,
    flag,
    optional_dtype,
    optional_text,
    output_view,
    outputs,
    real_array,
    real_number,
    weak_array,
)
from .axes import LAST, Axis, check_axes, given_axis
from .definition import Definition, alike, operator
from .dropout import Dropout, parse_dropout
from .post_ops import constant_names, parse_post_ops, post_op_operands

FORWARD_TYPES = (*FLOATS, "s8", "u8", *FLOAT8S)


class Options(NamedTuple):
    op: str
    axis: Axis
    dtype: np.dtype | None
    layout: str | None
    inf_as_zero: bool = False
    scaled: bool = False
    post_ops: tuple[str, ...] = ()
    dropout: bool = False


def _axes_and_output(options: Options, source: View, out: View | None, types: Sequence[str]) -> tuple[Shape, View]:
    if len(source.shape) > len(LETTERS):
        raise InvalidArgument(f"softmax takes at most {len(LETTERS)} axes, not {len(source.shape)}")
    axes = check_axes(options.axis, source.shape)
    dtype = options.dtype if options.dtype is not None else (out or source).dtype
    output = output_view(out, source.like(dtype), options.layout)
    check_dtype("the input", source.dtype, types)
    check_dtype("the output", dtype, types)
    return axes, output


def _plan_forward(options: Options, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    x = inputs[0]
    extras = post_op_operands(options.post_ops, inputs[1:], x.shape, first=1)
    axes, y = _axes_and_output(options, x, outs[0], FORWARD_TYPES)
    types = dtype_name(x.dtype), dtype_name(y.dtype)
    if options.scaled and not {"s8", "u8"} & set(types) and types[1] not in FLOAT8S:
        raise Unimplemented(f"scales need s8 or u8 data, or an f8 output, not {types[0]} to {types[1]}")
    names = ["src_scale", "dst_scale"] * options.scaled + constant_names(options.post_ops)
    computing = dtype_name(computing_dtype(x.dtype, y.dtype))
    scalars, masks = [(name, computing) for name in names], []
    if options.dropout:
        scalars += [(name, computing if name == "gain" else "u32") for name in Dropout._fields]
        masks = [output_view(out, y.like(DTYPES["u8"])) for out in outs[1:]]
        extras.append(position("index", x.shape, dense(x.shape, DTYPES["u8"]).strides))
        extras += [Operand("mask", "output", mask, len(inputs) + 1) for mask in masks]
    rows = problem(
        f"softmax.{options.op}",
        x.shape,
        [Operand("x", "input", x, 0), Operand("y", "output", y, len(inputs)), *extras],
        options=SoftmaxOptions(options.inf_as_zero, options.post_ops),
        scalars=[Scalar(name, dtype, argument=place) for place, (name, dtype) in enumerate(scalars)],
        reduced=axes,
        revisits=True,
    )
    return Plan((y, *masks), (rows,))


def _plan_backward(options: Options, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    y, dy = inputs
    check_shape("dy", dy, y.shape)
    axes, dx = _axes_and_output(options, dy, outs[0], FLOATS)
    check_same_dtype("dy", dy, y.dtype, Unimplemented)
    operands = [Operand("y", "input", y, 0), Operand("dy", "input", dy, 1), Operand("dx", "output", dx, 2)]
    return Plan((dx,), (problem(f"softmax.{options.op}", y.shape, operands, reduced=axes, revisits=True),))


def _check_accumulation(mode: Any) -> None:
    """Intermediates are always f32, which satisfies every mode that is offered."""
    if mode in ("f32", "f16", "s32"):
        raise Unimplemented(f"softmax has no accumulation mode {mode}; use strict, relaxed or any")
    check_choice("accumulation mode", mode, ("strict", "relaxed", "any"))


@functools.lru_cache(256)
def _plain_options(op: str, axis: Axis) -> Options:
    return Options(op, axis, None, None)


def _options(
    op: str, axis: Any, dim: Any, dtype: Any, layout: Any, accumulation: Any, inf_as_zero: Any = False
) -> Options:
    if dim is not LAST or (axis is not LAST and type(axis) is not int):
        axis = given_axis(axis, dim)
    if dtype is layout is None and accumulation == "strict" and inf_as_zero is False:
        return _plain_options(op, axis)
    if accumulation != "strict":
        _check_accumulation(accumulation)
    layout = optional_text("layout", layout)
    return Options(op, axis, optional_dtype(dtype), layout, flag("inf_as_zero", inf_as_zero))


def _scale(name: str, value: Any) -> float:
    if value is not None and (count := as_array(name, value).size) > 1:
        raise Unimplemented(f"{name} is one number for the whole array, not {count}")
    return 1.0 if value is None else real_number(name, value)


def _forward(
    caller: Caller, options: Options, x: Any, scales: tuple, post_ops: Any, dropout: tuple, out: Any, device: Any
) -> Any:
    inputs, scalars = [real_array("x", x)], []
    if scales[0] is not None or scales[1] is not None:
        options = options._replace(scaled=True)
        scalars += [_scale(name, scale) for name, scale in zip(("src_scale", "dst_scale"), scales)]
    if post_ops is not None:
        types = [inputs[0].dtype, options.dtype, getattr(out, "dtype", None)]
        parsed = parse_post_ops(post_ops, computing_dtype(*(it for it in types if isinstance(it, np.dtype))))
        options = options._replace(post_ops=tuple(op.name for op in parsed))
        inputs += [array for op in parsed for array in op.arrays]
        scalars += [constant for op in parsed for constant in op.constants]
    probability, key, offset, with_mask = dropout
    if probability is not None:
        options = options._replace(dropout=True)
        scalars += parse_dropout(probability, key, offset)
    elif key or offset or with_mask:
        raise InvalidArgument("dropout_key, dropout_offset and dropout_mask need dropout, a probability")
    if with_mask is not False and flag("dropout_mask", with_mask):
        return tuple(caller.call(_plan_forward, options, inputs, outputs(out, 2), device, scalars))
    return caller.call(_plan_forward, options, inputs, (as_output(out),), device, scalars)[0]


def _backward(caller: Caller, options: Options, y: Any, dy: Any, out: Any, device: Any) -> Any:
    y = real_array("y", y)
    inputs = y, weak_array("dy", dy, y.dtype)
    return caller.call(_plan_backward, options, inputs, (as_output(out),), device)[0]


def _definition(log: bool, backward: bool, examples: Sequence[Mapping[str, Any]]) -> Definition:
    return Definition(
        arrays=alike("y", "dy") if backward else alike("x"),
        reference=functools.partial(reference.backward if backward else reference.forward, log=log),
        data=functools.partial(reference.data, log=log),
        examples=examples,
        results=("dx",) * backward,
    )


@operator(
    _definition(
        log=False,
        backward=False,
        examples=[
            {"shape": "64x1000"},
            {"shape": "33x1027", "dtype": "bf16"},
            {"shape": "3x21x67", "dtype": "f16", "axis": 1},
            {"shape": "2x300007"},
            {"shape": "17x255", "dtype": "f64"},
            {"shape": "2x19x5x3", "layout": "nChw16c", "axis": 1, "out_dtype": "s8", "src_scale": 64},
        ],
    )
)
def softmax(
    caller: Caller,
    x: Any,
    axis: Axis = LAST,
    *,
    dtype: Any = None,
    layout: str | None = None,
    src_scale: float | None = None,
    dst_scale: float | None = None,
    post_ops: Sequence[Any] | None = None,
    dropout: float | None = None,
    dropout_key: int = 0,
    dropout_offset: int = 0,
    dropout_mask: bool = False,
    inf_as_zero: bool = False,
    accumulation: str = "strict",
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
) -> Any:
    """`exp(x - max) / sum` along `axis`, then `post_ops(dropout(src_scale * y)) / dst_scale`.

    `axis`, or `dim`, may be a tuple of axes that are normalised together, or None for all.
    `dtype` and `layout` are the output's; by default it follows `x`. `dropout` is the probability of
    zeroing an element. With `dropout_mask`, the result and `out` are pairs: `y` and a u8 mask, 1 where kept.
    """
    options = _options("softmax", axis, dim, dtype, layout, accumulation, inf_as_zero)
    drop = dropout, dropout_key, dropout_offset, dropout_mask
    return _forward(caller, options, x, (src_scale, dst_scale), post_ops, drop, out, device)


@operator(_definition(log=True, backward=False, examples=[{"shape": "301x10"}, {"shape": "5x50257", "dtype": "bf16"}]))
def log_softmax(
    caller: Caller,
    x: Any,
    axis: Axis = LAST,
    *,
    dtype: Any = None,
    layout: str | None = None,
    src_scale: float | None = None,
    dst_scale: float | None = None,
    post_ops: Sequence[Any] | None = None,
    dropout: float | None = None,
    dropout_key: int = 0,
    dropout_offset: int = 0,
    dropout_mask: bool = False,
    accumulation: str = "strict",
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
) -> Any:
    """`x - max - log(sum)` along `axis`. The keywords are those of `softmax`."""
    options = _options("log_softmax", axis, dim, dtype, layout, accumulation)
    drop = dropout, dropout_key, dropout_offset, dropout_mask
    return _forward(caller, options, x, (src_scale, dst_scale), post_ops, drop, out, device)


@operator(_definition(log=False, backward=True, examples=[{"shape": "64x1000"}, {"shape": "70x33", "axis": 0}]))
def softmax_backward(
    caller: Caller,
    y: Any,
    dy: Any,
    axis: Axis = LAST,
    *,
    dtype: Any = None,
    layout: str | None = None,
    accumulation: str = "strict",
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
) -> Any:
    """The gradient `y * (dy - sum(dy * y))`, from the forward result `y`."""
    return _backward(caller, _options("softmax_backward", axis, dim, dtype, layout, accumulation), y, dy, out, device)


@operator(_definition(log=True, backward=True, examples=[{"shape": "9x1027", "dtype": "f16"}]))
def log_softmax_backward(
    caller: Caller,
    y: Any,
    dy: Any,
    axis: Axis = LAST,
    *,
    dtype: Any = None,
    layout: str | None = None,
    accumulation: str = "strict",
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
) -> Any:
    """The gradient `dy - exp(y) * sum(dy)`, from the forward result `y`."""
    return _backward(
        caller, _options("log_softmax_backward", axis, dim, dtype, layout, accumulation), y, dy, out, device
    )
