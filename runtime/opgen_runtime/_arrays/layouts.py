"""oneDNN's format tags, and the descriptors that users build from them."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from .._errors import InvalidArgument
from .._extents import Extent
from .dtypes import dtype_name, parse_dtype
from .views import Blocks, Shape, View, dense, shape_text

LETTERS = "abcdefghijkl"
MAX_BYTES = 2**63 - 1

_NAMED_AXES = {1: "x", 2: "nc", 3: "ncw", 4: "nchw", 5: "ncdhw"}
_TAG = re.compile(r"([a-lA-L]*)((?:[1-9][0-9]{0,8}[a-l])*)")
_BLOCK = re.compile(r"([0-9]+)([a-l])")


def _spell_out(tag: str, rank: int) -> str:
    """Turn a named tag (`nChw16c`) or a meta tag (`aBx16b`) into plain letters."""
    if "n" in tag.lower():
        names = _NAMED_AXES.get(len(re.split("[0-9]", tag)[0]), "")
        letters = LETTERS[: len(names)]
        if not set(tag.lower()) <= set(names + "0123456789"):
            return tag
        return tag.translate(str.maketrans(names + names.upper(), letters + letters.upper()))
    if "x" not in tag or (tag == "x" and rank != 1):
        return tag
    beyond = LETTERS[rank:]
    rest = "".join(letter for letter in LETTERS[:rank] if letter not in tag.lower())
    return (re.sub(f"[0-9]*[{beyond}{beyond.upper()}]", "", tag) if beyond else tag).replace("x", rest, 1)


def parse_tag(tag: Any, rank: int) -> tuple[Shape, Blocks]:
    """The axis order and the blocks that a tag names."""
    match = _TAG.fullmatch(_spell_out(tag, rank)) if isinstance(tag, str) else None
    if match is None:
        raise InvalidArgument(f"the layout {tag!r} is not a format tag such as nhwc, acdb or nChw16c")
    outer, inner = match.groups()
    order = tuple(LETTERS.index(letter) for letter in outer.lower())
    if sorted(order) != list(range(rank)):
        raise InvalidArgument(f"the layout {tag!r} must name each of the array's {rank} axes once")
    blocks = tuple((LETTERS.index(letter), int(size)) for size, letter in _BLOCK.findall(inner))
    if {axis for axis, _ in blocks} != {axis for axis, letter in zip(order, outer) if letter.isupper()}:
        raise InvalidArgument(f"in the layout {tag!r} each capital needs a block, and each block a capital")
    return order, tuple(block for block in blocks if block[1] > 1)


def tag_of(view: View) -> str | None:
    """The tag that gives this layout, if one does."""
    if len(view.shape) > len(LETTERS) or view.like().placement() != view.placement():
        return None
    if any(stride % view.dtype.itemsize for stride in view.strides):
        return None
    outer = (LETTERS[axis].upper() if view.block(axis) > 1 else LETTERS[axis] for axis in view.order())
    return "".join(outer) + "".join(f"{size}{LETTERS[axis]}" for axis, size in view.blocks)


def whole_numbers(what: str, numbers: Any) -> Shape:
    try:
        listed = numbers if np.iterable(numbers) else [numbers]
        return tuple(cast(int, it) if type(it) is Extent else operator.index(it) for it in listed)
    except TypeError:
        raise InvalidArgument(f"{what} must be whole numbers, not {numbers!r}") from None


def make_view(shape: Any, dtype: Any, layout: str | None = None, strides: Sequence[int] | None = None) -> View:
    """Check a user's description of an array. `strides` count elements."""
    extents, element = whole_numbers("a shape", shape), parse_dtype(dtype)
    if any(extent < 0 for extent in extents):
        raise InvalidArgument(f"the shape {extents} has a negative extent")
    if strides is None:
        view = dense(extents, element, *(() if layout is None else parse_tag(layout, len(extents))))
    elif layout is not None:
        raise InvalidArgument("give a layout or strides, not both")
    else:
        steps = whole_numbers("strides", strides)
        if len(steps) != len(extents):
            raise InvalidArgument(f"the shape {extents} needs {len(extents)} strides, not {len(steps)}")
        view = View(extents, element, tuple(step * element.itemsize for step in steps)).rebased()
    if max(view.nbytes, math.prod(extents)) > MAX_BYTES:
        raise InvalidArgument(f"the size of an array of shape {shape_text(extents)} overflows 64 bits")
    return view


class Descriptor:
    """The shape, type and layout of an argument, without data.

    `layout` is a format tag, or "any" to leave the choice to the operator; `strides` count elements.
    With neither, the layout is row-major. `Descriptor()` stands for an argument that does not exist.
    """

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        dtype: Any = "f32",
        layout: str | None = None,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        self._exists = shape is not None
        self._undecided = layout == "any" and strides is None
        extents = () if shape is None else shape
        self._view = make_view(extents, dtype, None if self._undecided else layout, strides)
        if len(self._view.shape) > len(LETTERS):
            raise InvalidArgument(f"a descriptor has at most {len(LETTERS)} axes, not {len(self.shape)}")

    @classmethod
    def _of(cls, view: View) -> "Descriptor":
        descriptor = cls(())
        descriptor._view = view.rebased()
        return descriptor

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def layout(self) -> str | None:
        """A tag in plain letters, "any", or None where only strides can say it."""
        return "any" if self._undecided else tag_of(self._view)

    @property
    def strides(self) -> Shape | None:
        """In elements; for a blocked axis, from one block to the next. None while the layout is "any"."""
        if self._undecided:
            return None
        return tuple(stride // self.dtype.itemsize for stride in self._view.strides)

    @property
    def nbytes(self) -> int:
        """The memory it needs, gaps and padding included."""
        return self._view.nbytes if self._exists and not self._undecided else 0

    def _identity(self) -> tuple:
        return self._exists, self.shape, self.dtype, None if self._undecided else self._view.placement()

    def __bool__(self) -> bool:
        return self._exists

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Descriptor) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        if not self._exists:
            return "Descriptor()"
        layout = f"strides={self.strides}" if self.layout is None else repr(self.layout)
        return f"Descriptor({self.shape}, {dtype_name(self.dtype)!r}, {layout})"
