"""The values of benchdnn's options: numbers, types, tags and attributes."""

import contextlib
import functools
import math
import re
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES, LETTERS, Shape, parse_tag
from opgen_runtime._errors import InvalidArgument, check_choice, suggestion
from opgen_runtime._ops import BINARY, ELTWISE

from .words import quoted

ALL_AXES = 2 ** len(LETTERS) - 1
POLICIES = {
    "common": 0,
    "per_dim_0": 1,
    "per_oc": 2,
    "per_dim_1": 2,
    "per_dim_01": 3,
    "per_dim_2": 4,
    "per_dim_3": 8,
    "per_tensor": ALL_AXES,
}
# oneDNN has these, and softmax takes neither.
FOREIGN_POST_OPS = ("sum", "prelu")
_ELTWISE_NAMES = (
    *ELTWISE,
    "clip_v2",
    *(f"{name}_dst" for name in ("relu", "elu", "tanh", "sqrt", "logistic", "exp", "clip_v2")),
)

_parsed_once = functools.lru_cache(1024)


def whole(text: str, least: int = 0, most: int = 2**63 - 1) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,20}", text) or not least <= int(text) <= most:
        raise InvalidArgument(f"{quoted(text)} is not a whole number from {least} to {most}")
    return int(text)


def real(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise InvalidArgument(f"{quoted(text)} is not a finite number")


def boolean(text: str) -> bool:
    return check_choice("boolean", text.lower(), ("true", "false", "1", "0")) in ("true", "1")


def type_name(text: str) -> str:
    return check_choice("type", text, DTYPES)


@_parsed_once
def tag(text: str) -> str:
    """Whether it suits a problem's rank is found out when that problem is created."""
    for rank in range(1, len(LETTERS) + 1):
        with contextlib.suppress(InvalidArgument):
            if text == "any" or (text and parse_tag(text, rank)):
                return text
    raise InvalidArgument(f"{quoted(text)} is not a format tag such as abx, axb, nhwc, aBx16b or any")


def dims(text: str) -> Shape:
    if not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18}){0,63}", text):
        raise InvalidArgument(f"the shape {quoted(text)} must be whole numbers joined by x, as in 2x19x17x13")
    return tuple(map(int, text.split("x")))


def fields(text: str, form: str, required: int, *defaults: str, separator: str = ":") -> list[str]:
    """The parts of a value, filled up with defaults."""
    parts = text.split(separator)
    if not required <= len(parts) <= required + len(defaults):
        raise InvalidArgument(f"{quoted(text)} must have the form {form}")
    return parts + list(defaults[len(parts) - required :])


def _mask(text: str) -> int:
    if text.isdecimal():
        return whole(text, most=2**31)
    return POLICIES[check_choice("policy", text.lower(), POLICIES)]


class Scale(NamedTuple):
    argument: str
    mask: int
    value: float


@_parsed_once
def scales(text: str) -> tuple[Scale, ...]:
    def scale(part: str) -> Scale:
        argument, policy, value = fields(part, "ARG:common:VALUE", 2, "1")
        argument = check_choice("argument", argument, ("src", "src0", "src1", "wei", "dst"))
        return Scale(argument.removesuffix("0"), _mask(policy), real(value))

    return tuple(map(scale, _parts(text)))


class Operand(NamedTuple):
    """A post-op's tensor. Bit `d` of the mask is set if it has the output's extent along axis `d`."""

    dtype: str
    mask: int
    tag: str


class PostOp(NamedTuple):
    name: str
    constants: tuple[float, ...] = ()
    operands: tuple[Operand, ...] = ()


def _operand(dtype: str, mask: str, layout: str) -> Operand:
    return Operand(type_name(dtype), _mask(mask), tag(layout))


def _post_op(text: str) -> PostOp:
    name = text.partition(":")[0].lower().removeprefix("eltwise_").removeprefix("binary_")
    if name in FOREIGN_POST_OPS:
        return PostOp(name)
    if name == "select":
        form = "select:TYPE[.MASK[.TAG]][:CONDITION_MASK]"
        _, other, condition = fields(text, form, 2, "per_tensor")
        operand = _operand(*fields(other, form, 1, "common", "any", separator="."))
        return PostOp(name, (), (operand, _operand("s8", condition, "any")))
    if name in BINARY:
        return PostOp(name, (), (_operand(*fields(text, f"{name}:TYPE[:MASK[:TAG]]", 2, "common", "any")[1:]),))
    if name not in _ELTWISE_NAMES:
        raise InvalidArgument(f"unknown post-op {quoted(name)}; {suggestion(name, (*_ELTWISE_NAMES, *BINARY))}")
    return PostOp(name, tuple(map(real, fields(text, f"{name}[:ALPHA[:BETA]]", 1, "0", "0")[1:])))


@_parsed_once
def post_ops(text: str) -> tuple[PostOp, ...]:
    return tuple(map(_post_op, _parts(text)))


def _parts(text: str) -> list[str]:
    """A plus sign joins parts, unless it belongs to an exponent."""
    return re.split(r"\+(?![0-9])", text) if text else []


class Dropout(NamedTuple):
    """The tag `undef` means that there is no mask output."""

    probability: float
    key: int
    tag: str
    offset: int


@_parsed_once
def dropout(text: str) -> Dropout | None:
    if not text:
        return None
    form = "P[:KEY[:MASK_TAG[:OFFSET[:HOST_SCALARS]]]]"
    p, key, layout, offset, on_host = fields(text, form, 1, "0", "any", "0", "false")
    if not 0 <= real(p) <= 1:
        raise InvalidArgument(f"the probability {p} must be from 0 to 1")
    boolean(on_host)  # Scalars always travel with the launch.
    return Dropout(
        real(p), whole(key, -(2**63), 2**64 - 1), layout if layout == "undef" else tag(layout), whole(offset)
    )


def basic_regex(text: str) -> re.Pattern[str]:
    """Compile a POSIX basic regular expression, in which `( ) { } + ? |` are special only after a backslash."""
    classes = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "lower": "a-z", "upper": "A-Z", "space": r"\s"}

    def translate(match: re.Match[str]) -> str:
        piece = match[0]
        if piece[0] == "[":
            return re.sub(r"\[:(\w+):\]", lambda it: classes[check_choice("class", it[1], classes)], piece)
        if piece[0] == "\\":
            return piece[1] if piece[1] in "(){}+?|" else piece
        return "\\" + piece

    # A search needs no leading `.*`, which would make a failing one quadratic.
    pattern = re.sub(r"\[\^?\]?(?:\[:\w+:\]|[^]])*\]|\\.|[(){}+?|]|^\*", translate, text).removeprefix(".*")
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"{quoted(text)} is not a regular expression: {error}") from None
