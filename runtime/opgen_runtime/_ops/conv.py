"""Convolution in one and two dimensions: a product whose one factor is a view of the input's windows."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape, View, dense, dtype_name, shape_text
from .._errors import InvalidArgument, Unimplemented, check_choice
from .._extents import ceil_div, is_equal, is_symbolic
from .._graph import Expected, Precision, in_pairs, shapes
from .._launch import Caller
from .._partition import Request, partition
from .._problems import Plan
from .._tensors import as_output
from .arguments import given_shape, parse_shape, real_array, weak_array, whole_number
from .definition import Definition, operator
from .on_graph import aliases_of, results_of, traced_arrays, with_constants
from .samples import sprinkle, stored_as

_TYPES = ("f16", "bf16", "f32", "f64")
# The places of a depthwise window, and the results for each channel.
_MOST_SHIFTS, _FEW_RESULTS = 64, 4
# A map of more would be cut into several kernels.
_SHIFTS_IN_A_KERNEL = 15
# So would one of more that each have their own padding.
_PADDED_SHIFTS = 9
# So many terms are added one after another, each by one instruction, within the accuracy rule.
_CHAIN = 9


def _setting(name: str, value: Any, least: int) -> Shape:
    value = parse_shape(value) if isinstance(value, str) else value  # As a recipe writes several.
    numbers = tuple(whole_number(name, it) for it in (value if isinstance(value, tuple | list) else [value]))
    if any(it < least for it in numbers):
        raise InvalidArgument(f"{name} must be at least {least}, not {value}")
    return numbers


def _is_named(padding: Any) -> bool:
    return isinstance(padding, str) and padding.isalpha()


def _for_each_axis(name: str, value: Any, least: int, rank: int) -> Shape:
    numbers = _setting(name, value, least)
    if len(numbers) not in (1, rank):
        raise InvalidArgument(f"{name} must be one number, or one for each of {rank} axes, not {value}")
    return numbers * (rank // len(numbers))


def _steps(taps: Shape, stride: Any, padding: Any, dilation: Any) -> tuple[Shape, list[tuple[int, int]], Shape]:
    """For each axis: the stride, the padding before and after, and the dilation."""
    strides, dilations = (_for_each_axis(*it, 1, len(taps)) for it in (("stride", stride), ("dilation", dilation)))
    if not _is_named(padding):
        return strides, [(it, it) for it in _for_each_axis("padding", padding, 0, len(taps))], dilations
    is_same = check_choice("padding", padding, ("same", "valid")) == "same"
    if is_same and max(strides) > 1:
        raise InvalidArgument(f"padding='same' needs a stride of 1, not {stride}")
    totals = [apart * (count - 1) * is_same for apart, count in zip(dilations, taps)]
    return strides, [(it // 2, it - it // 2) for it in totals], dilations


def _refusal(rule: str, **arrays: Any) -> InvalidArgument:
    found = (f"{name} is {shape_text(it.shape)} {dtype_name(it.dtype)}" for name, it in arrays.items())
    return InvalidArgument(f"{rule}, but {' and '.join(found)}")


def _check(x: Any, w: Any, bias: Any, groups: int) -> None:
    if x.dtype != w.dtype or dtype_name(x.dtype) not in _TYPES:
        raise _refusal(f"x and w must have one type of {', '.join(_TYPES)}", x=x, w=w)
    if w.ndim == 5:
        raise Unimplemented(f"conv works in one and two dimensions, but w is {shape_text(w.shape)}")
    if w.ndim not in (3, 4) or x.ndim not in (w.ndim, w.ndim - 1):
        raise _refusal("w must have 3 or 4 axes, and x as many or one less", x=x, w=w)
    if w.shape[0] % groups or not is_equal(x.shape[1 - w.ndim], w.shape[1] * groups):
        raise _refusal(f"w must be (a multiple of {groups}) x (the channels of x / {groups}) x the window", x=x, w=w)
    if bias is not None and (bias.dtype != w.dtype or bias.ndim != 1 or not is_equal(bias.shape[0], w.shape[0])):
        raise _refusal("the bias must have the type of w, and its first extent", bias=bias, w=w)


class _Axis(NamedTuple):
    """How windows slide along an axis, which is counted from the end."""

    axis: int
    taps: int
    stride: int
    padding: tuple[int, int]
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1


def _windows(x: Any, axes: Sequence[_Axis]) -> Any:
    padded: Any = np.pad(x, [(0, 0)] * (x.ndim - len(axes)) + [it.padding for it in axes])
    padded = x.trace.wrap(shapes.rounded(padded.node))  # As tensor cores need it.
    windows: Any = np.lib.stride_tricks.sliding_window_view(
        padded, [it.span for it in axes], tuple(it.axis for it in axes)
    )
    steps = [*(it.stride for it in axes), *(it.dilation for it in axes)]
    return windows[(..., *(slice(None, None, it) for it in steps))]


def _shifted(x: Any, it: _Axis, tap: int) -> Any:
    """One place of each window. It gets only the padding that it reaches, so that no padded image is stored."""
    before, after = min(tap * it.dilation, it.padding[0]), min(it.span - 1 - tap * it.dilation, it.padding[1])
    pads = shapes.replaced(((0, 0),) * x.ndim, x.ndim + it.axis, (it.padding[0] - before, it.padding[1] - after))
    windows: Any = np.lib.stride_tricks.sliding_window_view(np.pad(x, pads), it.span - before - after, it.axis)
    return windows[(..., slice(None, None, it.stride), *[slice(None)] * ~it.axis, tap * it.dilation - before)]


def _weighted(x: Any, w: Any, axes: Sequence[_Axis], is_laid_out: bool) -> Any:
    """The result and `w` have an axis of groups. A small depthwise window is a map of shifted copies."""
    groups, results, channels, *taps = w.shape

    def grouped(it: Any) -> Any:
        axis = x.ndim - len(taps) - 1
        return it.reshape(*it.shape[:axis], groups, channels, *it.shape[axis + 1 :])

    places, within, count = "hw"[: len(taps)], "ij"[: len(taps)], math.prod(taps)
    is_depthwise = channels == 1 and not is_symbolic(count * results) and results <= _FEW_RESULTS
    if is_depthwise and not is_laid_out:
        # What is used at many places is stored, and this copy has neighbouring channels side by side.
        copy = np.positive(np.moveaxis(w, (0, 1), (-2, -1)))
        w = np.moveaxis(w.trace.wrap(shapes.rounded(copy.node)), (-2, -1), (0, 1))
    if not is_depthwise or count > (_SHIFTS_IN_A_KERNEL if results == 1 else _MOST_SHIFTS):
        return np.einsum(f"...gc{places}{within},goc{within}->...go{places}", grouped(_windows(x, axes)), w)
    w = w.reshape(*w.shape[:2], *[1] * len(taps), *taps)
    in_window = list(itertools.product(*map(range, taps)))
    if count <= _PADDED_SHIFTS:
        copies = [x.trace.wrap(shapes.rounded(x.node))]
        for along in axes:
            copies = [_shifted(it, along, tap) for it in copies for tap in range(along.taps)]
    else:
        windows = _windows(x, axes)
        copies = [windows[(..., *it)] for it in in_window]
    terms = [
        x.trace.apply(np.multiply, grouped(copy), w[(..., *it)], op="weigh") for copy, it in zip(copies, in_window)
    ]
    return in_pairs(np.add, [functools.reduce(np.add, terms[it : it + _CHAIN]) for it in range(0, count, _CHAIN)])


@with_constants
def traced_conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    is_laid_out: bool = False,
) -> Any:
    """`is_laid_out` says that `w` already lies as the kernel reads it best, as an exported model's filters do."""
    (x, w, bias), (groups,) = traced_arrays(x, w, bias), _for_each_axis("groups", groups, 1, 1)
    _check(x, w, bias, groups)
    taps, batch = w.shape[2:], x.shape[: x.ndim + 1 - w.ndim]
    axes = [_Axis(*it) for it in zip(range(-len(taps), 0), taps, *_steps(taps, stride, padding, dilation))]
    w = x.trace.wrap(shapes.rounded(w.node))
    if 0 in taps or any(it.span > x.shape[it.axis] + sum(it.padding) for it in axes):
        raise _refusal("the dilated window must not be empty, and must fit the padded input", x=x, w=w)
    y = _weighted(x, w.reshape(groups, w.shape[0] // groups, *w.shape[1:]), axes, is_laid_out)
    y = y.reshape(*batch, w.shape[0], *y.shape[-len(taps) :])
    return y if bias is None else y + bias.reshape(w.shape[0], *[1] * len(taps))


def _plan(options: tuple, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    """The result has its axes in the order of those of x."""
    settings, aliases = options
    (y,) = results_of(traced_conv, settings, inputs)
    return partition(Request((y,), aliases, layouts=(dense(y.shape, y.dtype, inputs[0].order()),)), inputs, outs)


def _reference(
    x: Any,
    w: Any,
    bias: np.ndarray | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **others: Any,
) -> list[Expected]:
    """One shifted copy of the input for each place in the window."""
    precision, taps, count = Precision.above(x.dtype), w.shape[2:], w.shape[0]
    (strides, pads, dilations), batch = _steps(taps, stride, padding, dilation), x.shape[: x.ndim + 1 - w.ndim]
    x = np.pad(precision.widen(x), [(0, 0)] * (len(batch) + 1) + pads)
    room = [extent - apart * (it - 1) for extent, apart, it in zip(x.shape[-len(taps) :], dilations, taps)]
    places = [*map(ceil_div, room, strides)]
    start = np.zeros(count) if bias is None else precision.widen(bias)
    y = start.reshape(groups, count // groups, 1) + np.zeros((*batch, 1, 1, math.prod(places)), precision.dtype)
    sizes = abs(y)
    for tap in itertools.product(*map(range, taps)):
        cut = (slice(at * apart, at * apart + it, step) for at, apart, it, step in zip(tap, dilations, room, strides))
        shifted = x[(..., *cut)].reshape(*batch, groups, w.shape[1], math.prod(places))
        weights = precision.widen(w[(..., *tap)]).reshape(groups, count // groups, w.shape[1])
        y, sizes = y + weights @ shifted, sizes + abs(weights) @ abs(shifted)
    error = (10 + math.prod(w.shape[1:]) / 16) * precision.eps * sizes
    return [Expected(*(it.reshape(*batch, count, *places) for it in (y, error)))]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """An infinity or a NaN of x must reach only the windows that hold it."""
    values = random.standard_normal(view.shape) + 0.25
    return stored_as(sprinkle(values, [np.inf, np.nan], (name == "x") / (view.size + 100), random), view.dtype)


def _arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """By default the window has 3 places along each axis, and there are as many channels after as before."""
    (groups,), channels = _for_each_axis("groups", arguments.get("groups", 1), 1, 1), (*x.shape, 1, 1)[1]
    w = dense((channels, channels // groups, *[3] * len(x.shape[2:])), x.dtype)
    return {"x": x, "w": w, "bias": dense(given_shape(arguments.get("w"), w.shape)[:1], x.dtype)}


_EXAMPLES: list[dict[str, Any]] = [
    {"shape": "2x6x13x11", "w": "20x3x3x2", "bias": "20", "stride": "2x1", "padding": 1, "groups": 2},
    {"shape": "3x8x50", "dtype": "bf16", "dilation": 2, "groups": 8},
]


@operator(Definition(_arrays, _reference, _data, _EXAMPLES, optional=("bias",)))
def conv(
    caller: Caller,
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """PyTorch's `conv1d` and `conv2d`: `x` is (batch, channels, ...), and `w` is (results, channels / groups, ...).

    `stride`, `padding` and `dilation` are one number, or one for each axis. `padding` may be "same" or "valid".
    """
    x = real_array("x", x)
    inputs = [x, weak_array("w", w, x.dtype), *([] if bias is None else [weak_array("bias", bias, x.dtype)])]
    settings = (
        ("stride", _setting("stride", stride, 1)),
        ("padding", padding if _is_named(padding) else _setting("padding", padding, 0)),
        ("dilation", _setting("dilation", dilation, 1)),
        ("groups", whole_number("groups", groups)),
    )
    outs = (as_output(out),)
    return caller.call(_plan, (settings, aliases_of(inputs, outs)), inputs, outs, device)[0]
