"""Where each element of an array lives: shape, type, strides and blocks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._extents import ceil_div, example, is_plural, magnitude

Shape = tuple[int, ...]
Blocks = tuple[tuple[int, int], ...]


class View(NamedTuple):
    """An array without its data. Strides and the offset count bytes, as NumPy's do.

    `blocks` lists (axis, size) from the outermost block inwards. They are packed densely at the
    innermost end, and the stride of a blocked axis steps from one whole block to the next.
    """

    shape: Shape
    dtype: np.dtype
    strides: Shape
    blocks: Blocks = ()
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def block(self, axis: int) -> int:
        """How many indices of the axis one stride covers."""
        return math.prod(size for blocked, size in self.blocks if blocked == axis)

    def digits(self, axis: int) -> list[tuple[int, int]]:
        """The (extent, stride) parts of an axis, most significant first, padding included."""
        inner, stride = [], self.dtype.itemsize
        for blocked, size in reversed(self.blocks):
            if blocked == axis:
                inner.append((size, stride))
            stride *= size
        return [(ceil_div(self.shape[axis], self.block(axis)), self.strides[axis]), *reversed(inner)]

    def unblocked(self) -> "View":
        """The same memory as a plain view with one axis for each digit, padding included."""
        digits = [digit for axis in range(len(self.shape)) for digit in self.digits(axis)]
        return _from_digits(digits, self.dtype, self.offset)

    def bounds(self) -> tuple[int, int]:
        """The first byte and the one past the last."""
        if 0 in self.shape:
            return self.offset, self.offset
        plain = self.unblocked() if self.blocks else self
        low = high = 0
        for extent, stride in zip(plain.shape, plain.strides):
            if example(stride) < 0:  # No extent changes a stride's sign.
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return self.offset + low, self.offset + high + self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The length of the memory that holds it, gaps and padding included."""
        low, high = self.bounds()
        return high - low

    def rebased(self) -> "View":
        """The same view of a buffer that starts with its first byte."""
        return self._replace(offset=self.offset - self.bounds()[0])

    def order(self) -> Shape:
        """The axes from the slowest to the fastest. Those whose stride says nothing keep their place."""
        telling = [
            axis
            for axis, extent in enumerate(self.shape)
            if self.strides[axis] and (is_plural(extent) or self.block(axis) > 1)
        ]
        # Of two equal strides, that of an axis with a single block is the inner one.
        ranked = iter(sorted(telling, key=lambda axis: (-magnitude(self.strides[axis]), self.digits(axis)[0][0] == 1)))
        return tuple(next(ranked) if axis in telling else axis for axis in range(len(self.shape)))

    def like(self, dtype: np.dtype | None = None, shape: Shape | None = None) -> "View":
        """A fresh array with the same axis order and blocks, and no gaps."""
        shape = self.shape if shape is None else shape
        return dense(shape, self.dtype if dtype is None else dtype, self.order(), self.blocks)

    def broadcast_to(self, shape: Shape) -> "View":
        """Repeat along new leading axes and along those of extent 1."""
        if shape == self.shape:
            return self
        view = self
        while len(view.shape) < len(shape):
            view = view.with_axis(0)
        plain = [axis for axis, extent in enumerate(shape) if view.shape[axis] == extent]
        strides = tuple(stride if axis in plain else 0 for axis, stride in enumerate(view.strides))
        # The blocks of a repeated axis still spread the others, so they stay under no axis.
        blocks = tuple((axis if axis in plain else -1, size) for axis, size in view.blocks)
        return View(shape, view.dtype, strides, blocks, view.offset)

    def with_axis(self, axis: int) -> "View":
        """Insert an axis of extent 1."""
        return self._replace(
            shape=(*self.shape[:axis], 1, *self.shape[axis:]),
            strides=(*self.strides[:axis], 0, *self.strides[axis:]),
            blocks=tuple((blocked + (blocked >= axis), size) for blocked, size in self.blocks),
        )

    def placement(self) -> tuple[Shape, Blocks]:
        """What two views of one shape share if their layouts are equal, whatever their types."""
        telling = [is_plural(extent) or self.block(axis) > 1 for axis, extent in enumerate(self.shape)]
        strides = (stride // self.dtype.itemsize for stride in self.strides)
        return tuple(stride * tells for stride, tells in zip(strides, telling)), self.blocks

    def is_row_major(self) -> bool:
        expected = dense(self.shape, self.dtype).strides
        return not self.blocks and all(
            extent == 1 or stride == step for extent, stride, step in zip(self.shape, self.strides, expected)
        )

    def padding(self) -> Iterator["View"]:
        """Plain views that together cover the padding of a blocked layout."""
        digits = [self.digits(axis) for axis in range(len(self.shape))]
        for axis, extent in enumerate(self.shape):
            if extent % self.block(axis) == 0 or 0 in self.shape:
                continue
            others = list(itertools.chain(*digits[:axis], *digits[axis + 1 :]))
            offset, weight = self.offset, self.block(axis)
            # Past the last index means equal to it in the leading digits and larger in the next.
            for place, (size, stride) in enumerate(digits[axis]):
                weight //= size if place else 1
                last = (extent - 1) // weight % size
                offset += last * stride
                if last + 1 < size:
                    box = [*others, (size - last - 1, stride), *digits[axis][place + 1 :]]
                    yield _from_digits(box, self.dtype, offset + stride)


def _from_digits(digits: Sequence[tuple[int, int]], dtype: np.dtype, offset: int) -> View:
    return View(tuple(size for size, _ in digits), dtype, tuple(stride for _, stride in digits), (), offset)


def dense(shape: Shape, dtype: np.dtype, order: Shape | None = None, blocks: Blocks = ()) -> View:
    """A view without gaps; row-major unless `order` lists the axes from the slowest to the fastest."""
    view = View(shape, dtype, (), blocks)
    strides = [0] * len(shape)
    stride = dtype.itemsize * math.prod(size for _, size in blocks)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= ceil_div(shape[axis], view.block(axis)) or 1
    return view._replace(strides=tuple(strides))


def view_of(array: np.ndarray) -> View:
    """The view of a NumPy array within the memory that it spans."""
    return View(array.shape, array.dtype, array.strides).rebased()


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) if shape else "()"


def size_text(nbytes: int) -> str:
    return f"{nbytes / 1e6:.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"
