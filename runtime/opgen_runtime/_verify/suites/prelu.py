"""oneDNN's test of PReLU, through `prepare`: 54 problems and 7 that must be refused.

That test compares no values. Here each problem runs on its data, on benchdnn's and on our own.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..._arrays import Descriptor, View, is_float, logical_array
from ..._errors import InvalidArgument, OpgenError, Unimplemented
from ..._graph import Expected
from ..._ops import ARGUMENT_IDS, Case, Operators, parse_shape
from ..check import Outcome, check_case
from ..compare import rounded
from ..runner import Check

# For each tag, the extents of the source and of the weights.
SHAPES = {
    "nwc": ("2x16x10", "2x16x10"),
    "ncw": ("2x64x27", "1x1x1"),
    "nhwc": ("2x15x10x8", "2x15x10x8"),
    "nchw": ("2x64x27x27", "1x64x1x1"),
    "nChw8c": ("2x16x16x8", "1x16x1x1"),
    "nChw16c": ("2x16x4x4", "1x1x1x1"),
    "ncdhw": ("2x64x7x7x7", "1x1x1x1x1"),
    "ndhwc": ("10x10x10x10x10", "10x10x10x10x10"),
    "nCdhw16c": ("4x16x2x2x2", "1x16x1x1x1"),
}
TYPES = (("f32", "f32"), ("bf16", "bf16"), ("bf16", "f32"), ("f16", "f16"), ("u8", "u8"), ("s8", "s8"))


class Tensors(NamedTuple):
    """The arguments of a problem's descriptors."""

    src: tuple = ((2, 4, 128, 256), "f32", "nchw")
    weights: tuple = ((2, 4, 128, 256), "f32", "nchw")
    dst: tuple = ((2, 4, 128, 256), "f32", "nchw")


_NEGATIVE = ((2, -4, 128, 256), "f32", "nchw")
ERRORS = {
    "negative-src-dim": (InvalidArgument, Tensors(src=_NEGATIVE, dst=_NEGATIVE)),
    "negative-weights-dim": (InvalidArgument, Tensors(weights=((2, 4, -128, 256), "f32", "nchw"))),
    "not-broadcastable": (InvalidArgument, Tensors(weights=((2, 4, 2, 2), "f32", "nchw"))),
    "src-tag-any": (InvalidArgument, Tensors(src=((2, 4, 128, 256), "f32", "any"))),
    "src-dtype-undef": (InvalidArgument, Tensors(src=((2, 4, 128, 256), "undef", "nchw"))),
    "dst-dtype-differs": (Unimplemented, Tensors(dst=((2, 4, 128, 256), "bf16", "nchw"))),
    "dst-layout-differs": (Unimplemented, Tensors(dst=((2, 4, 128, 256), "f32", "nhwc"))),
}


def _gtest_data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    """By position in memory."""
    wide = view.like(np.dtype(np.int64))
    at = logical_array(wide, np.arange(wide.nbytes // 8).view(np.uint8))
    if is_float(view.dtype):
        return ((1 if name == "x" else 2) * (1 + np.sin(at % 37))).astype(view.dtype)
    return (13 * at % 21 - 10 if view.dtype.kind == "i" else 13 * at % 17).astype(view.dtype)


def _benchdnn_data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    choices = {"x": np.arange(3.0), "weights": 2.0 ** np.arange(-3, 4), "dy": np.arange(3) / 16}
    values = random.choice(choices[name] if is_float(view.dtype) else np.arange(6.0), view.shape)
    negated = (753737 * np.arange(view.size).reshape(view.shape) % 1000003 <= 100000) & (view.dtype.kind != "u")
    return np.where(negated, -values, values).astype(view.dtype)


def _benchdnn_judge(number: int, got: np.ndarray, expected: Expected) -> str | None:
    limit = 2 * float(ml_dtypes.finfo(got.dtype).eps) if is_float(got.dtype) else 0
    wanted = rounded(expected.value, got.dtype).astype(np.float64)
    allowed = limit * np.where(abs(wanted) > 1e-5, abs(wanted), 1)
    wrong = np.count_nonzero(~(abs(got.astype(np.float64) - wanted) <= allowed))
    return f"{wrong} elements are past benchdnn's threshold" if wrong else None


def _run_pass(case: Case, direction: str, operators: Operators, device: str, seed: int) -> Outcome:
    described = case.with_arrays(lambda name, view: Descriptor._of(view))
    op = operators.prepare(case.op, **described, direction=direction, device=device)
    x, weights = described["x"], described["weights"]
    wanted = {"src": x, "weights": weights}
    wanted |= {"diff_src": x, "diff_dst": x, "diff_weights": weights} if direction == "backward" else {"dst": x}
    if (op.kind, op.direction) != ("prelu", direction):
        return Outcome("failed", message=f"the operator calls itself {op.kind}, {op.direction}")
    for number, name in ARGUMENT_IDS.items():
        if not op.descriptor(name) == op.descriptor(number) == wanted.get(name, Descriptor()):
            return Outcome("failed", message=f"the descriptor of {name} is {op.descriptor(name)}")

    def call(arguments: Mapping[str, Any]) -> Any:
        return op(*(arguments[name] for name in ("x", "weights", "dy") if name in arguments), out=arguments["out"])

    runs = (None, None), (_gtest_data, None), (_benchdnn_data, _benchdnn_judge)
    outcomes = (check_case(operators, case, device, seed, data, judge, call=call) for data, judge in runs)
    return functools.reduce(Outcome.worse, outcomes)


def _problem(dtype: str, weights_dtype: str, tag: str) -> Check:
    x = {"shape": SHAPES[tag][0], "dtype": dtype, "layout": tag}
    weights = {"shape": parse_shape(SHAPES[tag][1]), "dtype": weights_dtype, "layout": tag}
    forward = Case.from_entry({"op": "prelu", **x, "weights": weights, "out": x})
    backward = Case.from_entry({"op": "prelu_backward", **x, "weights": weights, "out": (x, weights)})
    trains = is_float(forward.first.dtype)
    passes = {"forward_training": forward, "backward": backward} if trains else {"forward_inference": forward}

    def run(operators: Operators, device: str, seed: int) -> Outcome:
        outcomes = (_run_pass(case, direction, operators, device, seed) for direction, case in passes.items())
        return functools.reduce(Outcome.worse, outcomes)

    return Check(f"{dtype}-{weights_dtype}-{tag}", tuple(passes.values()), run)


def _refusal(expected: type, tensors: Tensors, operators: Operators, device: str, seed: int) -> Outcome:
    try:
        src, weights, dst = (Descriptor(*it) for it in tensors)
        operators.prepare("prelu", src, weights, out=dst, device=device)
    except OpgenError as error:
        if isinstance(error, expected):
            return Outcome("passed")
        return Outcome("failed", message=f"expected {expected.__name__}, not {error!r}")
    return Outcome("failed", message=f"expected {expected.__name__}, but the problem was accepted")


def checks(kind: str) -> Iterator[Check]:
    yield from (_problem(*types, tag) for types in TYPES for tag in SHAPES)
    yield from (Check(f"error-{name}", (), functools.partial(_refusal, *it)) for name, it in ERRORS.items())
