"""MIOpenDriver's command lines, and the calls that they stand for."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._arrays import Shape, make_view
from opgen_runtime._errors import InvalidArgument, check_choice, suggestion
from opgen_runtime._ops import REDUCTIONS, Case

from .._build import blaming
from . import values
from .words import quoted

Directions = dict[str, list[Case]]


class Flag(NamedTuple):
    letter: str
    default: str
    meaning: str


_COMMON = {
    "forw": Flag("F", "1", "1 forward, 2 backward, 0 both"),
    "iter": Flag("i", "10", "number of runs"),
    "verify": Flag("V", "1", "compare with the host's reference"),
    "time": Flag("t", "0", "print the mean time of a run"),
    "wall": Flag("w", "0", "with -t 1, print the wall time too"),
}
FLAGS = {
    "softmax": _COMMON
    | {
        "forw": _COMMON["forw"]._replace(default="0"),
        "batchsize": Flag("n", "100", "the input's first extent"),
        "in_channels": Flag("c", "3", "its channels"),
        "in_h": Flag("H", "32", "its height"),
        "in_w": Flag("W", "32", "its width"),
        "alpha": Flag("A", "1.0", "the result's factor"),
        "beta": Flag("B", "0.0", "the factor of the output's earlier values, which are added"),
        "algorithm": Flag("a", "1", "0 fast, 1 accurate, 2 log-softmax"),
        "mode": Flag("m", "1", "0 over each instance, 1 over the channels"),
    },
    "softmarginloss": _COMMON
    | {
        "dim": Flag("D", "4x25x4x25", "the input's extents"),
        "stride": Flag("S", "-1", "the input's strides; -1 defers to -C"),
        "contiguous": Flag("C", "1", "any other value doubles the first stride"),
        "reduce": Flag("R", "none", "none, sum or mean"),
    },
    "reduceextreme": _COMMON
    | {
        "input": Flag("X", "21x500x375", "the input's extents"),
        "DimToReduce": Flag("R", "0", "the axis to reduce"),
        "ReduceExtremeOp": Flag("O", "1", "1 argmin, 2 argmax, 3 min, 4 max"),
    },
}
_SUFFIXES = {"": "f32", "fp16": "f16", "bfp16": "bf16"}
BASES = {operator + suffix: (operator, dtype) for operator in FLAGS for suffix, dtype in _SUFFIXES.items()}


class Command(NamedTuple):
    """`cases` has the calls of "Forward", of "Backward", or of both."""

    operator: str
    cases: Directions
    runs: int
    verify: bool
    time: bool
    wall: bool


def usage(base: str) -> str:
    flags = FLAGS[BASES[check_choice("base", base, BASES)][0]]
    return "\n".join(f"  -{it.letter} --{name:<16} {it.meaning} (default {it.default})" for name, it in flags.items())


def _extents(text: str) -> Shape:
    numbers = values.dims(text)
    if 0 in numbers:
        raise InvalidArgument(f"each number of {text} must be at least 1")
    return numbers


class _Given:
    """The flags of one line. The last occurrence wins."""

    def __init__(self, flags: dict[str, Flag], words: Sequence[str]) -> None:
        self._flags = flags
        self.text = {name: flag.default for name, flag in flags.items()}
        names = {spelling: name for name, flag in flags.items() for spelling in (f"-{flag.letter}", f"--{name}")}
        for at in range(0, len(words), 2):
            if words[at] not in names:
                raise InvalidArgument(f"unknown flag {quoted(words[at])}; {suggestion(words[at], names)}")
            if at + 1 == len(words):
                raise InvalidArgument(f"{words[at]} needs a value")
            self.text[names[words[at]]] = words[at + 1]

    def whole(self, name: str, least: int = -(2**31), most: int = 2**31 - 1) -> int:
        with blaming(f"-{self._flags[name].letter} --{name}"):
            return values.whole(self.text[name], least, most)

    def real(self, name: str) -> float:
        with contextlib.suppress(ValueError):
            if abs(number := float(self.text[name])) <= float(np.finfo(np.float32).max):
                return number
        raise InvalidArgument(
            f"-{self._flags[name].letter} --{name}: {quoted(self.text[name])} is no finite f32 number"
        )

    def extents(self, name: str) -> Shape:
        with blaming(f"-{self._flags[name].letter} --{name}"):
            return _extents(self.text[name])


def _softmax(given: _Given, dtype: str) -> Directions:
    """The result is `alpha * softmax + beta * out`. What the operator cannot do of that, a transform does next."""
    shape = [given.whole(name, 1) for name in ("batchsize", "in_channels", "in_h", "in_w")]
    array: dict[str, Any] = {"shape": shape, "dtype": dtype}
    op = "log_softmax" if given.whole("algorithm", 0, 2) == 2 else "softmax"
    rows = array | {"axis": 1 if given.whole("mode", 0, 1) else (1, 2, 3)}
    forward, backward = [rows | {"op": op}], [rows | {"op": f"{op}_backward"}]
    alpha, beta = given.real("alpha"), given.real("beta")
    blend = array | {"op": "transform", "out_dtype": dtype, "function": f"f32(x0) * {alpha}"}
    if beta:
        blend["function"] = f"f32(x0) * {alpha} + f32(x1) * {beta}"
        forward.append(blend)
    elif alpha != 1:
        forward[0]["post_ops"] = [("linear", alpha, 0)]
    if beta or alpha != 1:
        backward.append(blend)
    return {"Forward": [*map(Case.from_entry, forward)], "Backward": [*map(Case.from_entry, backward)]}


def _soft_margin(given: _Given, dtype: str) -> Directions:
    shape, reduction = given.extents("dim"), check_choice("reduction", given.text["reduce"], REDUCTIONS)
    x = packed = make_view(shape, dtype)
    if given.text["stride"] != "-1":
        x = make_view(shape, dtype, strides=given.extents("stride"))
    elif given.whole("contiguous") != 1:
        x = packed._replace(strides=(2 * packed.strides[0], *packed.strides[1:]))
    forward = {"x": x, "target": packed, "reduction": reduction} | ({"out": packed} if reduction == "none" else {})
    return {
        "Forward": [Case("soft_margin_loss", forward)],
        "Backward": [Case("soft_margin_loss_backward", forward | {"dy": packed, "out": packed})],
    }


def _extreme(given: _Given, dtype: str) -> Directions:
    given.text["input"] = given.text["input"].partition(",")[0]  # Upstream ignores strides and a layout too.
    shape = given.extents("input")
    op = ("argmin", "argmax", "min", "max")[given.whole("ReduceExtremeOp", 1, 4) - 1]
    axis = given.whole("DimToReduce", 0, len(shape) - 1)
    return {"Forward": [Case(op, {"x": make_view(shape, dtype), "axis": axis, "index_dtype": "s32"})]}


def parse_command(base: str, words: Sequence[str]) -> Command:
    operator, dtype = BASES[check_choice("base", base, BASES)]
    given = _Given(FLAGS[operator], words)
    cases = {"softmax": _softmax, "softmarginloss": _soft_margin, "reduceextreme": _extreme}[operator](given, dtype)
    asked = [("Forward", "Backward"), ("Forward",), ("Backward",)][given.whole("forw", 0, 2)]
    cases = {direction: cases[direction] for direction in asked if direction in cases}
    for case in itertools.chain(*cases.values()):
        case.planned()
    switches = (given.whole(name) == 1 for name in ("verify", "time", "wall"))
    return Command(operator, cases, given.whole("iter", 1), *switches)
