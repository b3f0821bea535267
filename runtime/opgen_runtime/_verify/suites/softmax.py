"""Softmax in each pair of types, kind of layout, attribute and regime of the schedules."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._arrays import FLOAT8S, FLOATS, View
from ..._ops import (
    BINARY,
    CONDITION_TYPES,
    ELTWISE,
    FORWARD_TYPES,
    MAX_POST_OPS,
    OPERAND_TYPES,
    Case,
    constant_count,
    softmax_reference,
)
from ..runner import Check, case_check

Entries = Iterator[dict[str, Any]]
OPS = ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward")

# Just below, at and above the lengths at which a GPU changes its schedule: tiny, odd, resident, long.
_LENGTHS = (1, 2, 3, 10, 16, 31, 64, 255, 256, 257, 1000, 1027, 3000, 4096, 4099, 8192, 16384, 32776, 50257)
_ROWS = [f"{max(5, 40_000 // length) | 1}x{length}" for length in _LENGTHS]
_FEW_OR_MANY_LONG_ROWS = ["1x1000003", "3x300008", "32x128256", "300x40000", "300x40001"]
# Along axis 1: short, resident and long columns, across aligned, odd and narrow rows.
_COLUMNS = ["3x2x1024", "3x21x1089", "2x21x1024", "2x200x64", "2x3001x72", "1x100003x3", "700x5x2"]


def _types() -> Entries:
    shape = {"shape": "37x40"}
    for source, target in itertools.product(FORWARD_TYPES, repeat=2):
        scalable = {source, target} & {"s8", "u8"} or target in FLOAT8S
        scales = {"src_scale": 100, "dst_scale": 0.75} if scalable else {}
        yield {"op": "softmax", **shape, "dtype": source, "out_dtype": target, **scales}
    for source, target in zip(FORWARD_TYPES, FORWARD_TYPES[3:] + FORWARD_TYPES[:3]):
        yield {"op": "log_softmax", **shape, "dtype": source, "out_dtype": target}
    for source, target in itertools.product(FLOATS, repeat=2):
        for op in OPS[2 : 4 if "f32" in (source, target) else 3]:
            yield {"op": op, **shape, "dtype": source, "out_dtype": target}
    for src_scale, dst_scale in ((None, None), (64, None), (None, 2**-7), (1000, -2)):
        yield {"op": "softmax", **shape, "out_dtype": "s8", "src_scale": src_scale, "dst_scale": dst_scale}


def _layouts() -> Entries:
    shape = {"shape": "19x21x3x5"}
    pairs = [(tag, "any") for tag in ("nhwc", "dcba", "nChw16c", "nChw8c", "ABcd16a16b", "ABcd4b16a4b")]
    pairs += [("nchw", "nhwc"), ("nhwc", "nChw16c"), ("nChw8c", "nchw"), ("nChw8c", "nChw16c")]
    for (source, target), axis in itertools.product(pairs, (1, 3)):
        yield {"op": "softmax", **shape, "layout": source, "out_layout": target, "axis": axis}
    for source, target in pairs[2::3]:
        yield {"op": "log_softmax", **shape, "layout": source, "out_layout": target, "axis": 0, "dtype": "bf16"}
        yield {"op": "softmax_backward", **shape, "layout": source, "out_layout": target, "axis": 1}
    yield {"op": "log_softmax_backward", **shape, "layout": "nChw16c", "dy": {"layout": "nhwc"}, "axis": 1}
    yield {"op": "softmax", **shape, "layout": "nChw16c", "axis": 1, "post_ops": [("linear", 2, 3)]}
    for strides, axis in itertools.product(("505x1", "303x3", "-100x-1", "0x1"), (0, 1)):
        yield {"op": "softmax", "shape": "23x100", "strides": strides, "axis": axis, "out": {"strides": "117x1"}}
    yield {"op": "softmax", "shape": "23x1000", "dtype": "f16", "offset": 3}
    yield {"op": "softmax", "shape": "23x100", "byte_strides": "501x5"}
    yield {"op": "softmax", "shape": "2x1x3x2x1x2x3x1x2x2x1x3", "axis": 6}
    yield from ({"op": op, "shape": shape, "axis": 1} for op in OPS for shape in ("3x0", "0x3"))


def _post_ops() -> Entries:
    # The first step spreads the probabilities over both signs.
    base, spread = {"op": "softmax", "shape": "6x5x16", "axis": 2}, ("linear", 30, -2)
    for name in ELTWISE:
        first = [] if name in ("log", "sqrt", "pow") else [spread]
        yield base | {"post_ops": [*first, (name, *(0.25, 1.5)[: constant_count(name)])]}
    for name in BINARY:
        condition = [{"dtype": "s8"}] * (name == "select")
        yield base | {"post_ops": [spread, ("round",), (name, {"dtype": "s8"}, *condition)]}
    for mask in ("1x1x1", "6x1x1", "1x5x1", "1x1x16", "6x5x1", "6x1x16"):
        yield base | {"post_ops": [("add", {"shape": mask})]}
    yield base | {"post_ops": [("add", {"dtype": dtype}) for dtype in OPERAND_TYPES if dtype != "f64"]}
    yield base | {"post_ops": [("select", {}, {"dtype": dtype, "shape": "1x5x16"}) for dtype in CONDITION_TYPES]}
    yield base | {"dtype": "f64", "post_ops": [("mul", {}), ("tanh",)]}
    yield base | {"out_dtype": "u8", "src_scale": 64, "dst_scale": 0.5, "post_ops": [("linear", 0.5, 2), ("add", {})]}
    yield base | {"op": "log_softmax", "axis": 1, "post_ops": [("exp",), ("mul", {"shape": "1x5x1"})]}
    chain = itertools.cycle([("add", {}), ("mul", {"shape": "1x5x1"}), ("sub", {"shape": "1x1x16"}), ("add", {})])
    yield base | {"post_ops": list(itertools.islice(chain, MAX_POST_OPS))}


def _modes() -> Entries:
    for op, mode in itertools.product(OPS, ("relaxed", "any")):
        yield {"op": op, "shape": "9x1000", "dtype": "bf16", "accumulation": mode}
    for op, (shape, axis) in itertools.product(OPS, [("9x1027", 1), ("3x300008", 1), ("3x21x1089", 1)]):
        yield {"op": op, "shape": shape, "axis": axis, "out": "dy" if "backward" in op else "x"}
    yield {"op": "softmax", "shape": "19x21x3x5", "layout": "nChw16c", "axis": 1, "out": "x"}


def _regimes() -> Entries:
    shapes = _ROWS + _FEW_OR_MANY_LONG_ROWS + _COLUMNS
    for op, dtype in [*zip(OPS, itertools.repeat("f32")), ("softmax", "bf16"), ("softmax_backward", "f16")]:
        yield from ({"op": op, "shape": shape, "dtype": dtype, "axis": 1} for shape in shapes)
    yield from ({"op": "softmax", "shape": shape, "dtype": "f64", "axis": 1} for shape in shapes[3::5])


def _special_rows(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    """In turn: nothing but -inf, -inf up to the last element, a NaN, a +inf, and an ordinary row."""
    x = softmax_reference.data(name, view, arguments, random, log=False)
    rows, length = np.moveaxis(x, 1, -1), view.shape[1]
    rows[0::5] = rows[1::5, ..., :-1] = -np.inf
    rows[2::5, ..., random.integers(length)] = np.nan
    rows[3::5, ..., random.integers(length)] = np.inf
    return x


def checks(kind: str) -> Iterator[Check]:
    for entry in itertools.chain(_types(), _layouts(), _post_ops(), _modes(), _regimes()):
        yield case_check(Case.from_entry(entry))
    calls: list[dict[str, Any]] = [{"op": "softmax"}, {"op": "softmax", "inf_as_zero": True}, {"op": "log_softmax"}]
    for call, shape in itertools.product(calls, ["50x10", "10x1000", "5x4099", "5x300008", "5x21x1089"]):
        case = Case.from_entry({**call, "shape": shape, "axis": 1})
        yield case_check(case, f"special rows: {case.flags()}", data=_special_rows)
