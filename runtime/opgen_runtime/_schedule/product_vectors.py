"""The vectors in which a product's kernel reads each factor, and reads and writes beside the sums."""

from collections.abc import Sequence

from .._arrays import DTYPES
from .._devices import Target
from .fragments import UNIT_BYTES, Fragment
from .kernel import itemsize
from .tiling import LEFT, PART_AXES, SUMS, Axis, Part, Vectors, is_short

# The sums that a thread of a GPU has side by side.
_MOST_ADJACENT_SUMS = 4


def vector_width(fragment: Fragment, dtype: str, part: int, axis: Axis, target: Target) -> int:
    """The most elements that a part's vectors have along the axis."""
    if target.is_gpu:
        return _MOST_ADJACENT_SUMS if part == SUMS else UNIT_BYTES // DTYPES[dtype].itemsize
    return fragment.rows if (part, axis) == (LEFT, "rows") else target.lanes * 4 // DTYPES[dtype].itemsize


def unpacks(factor: Part) -> bool:
    """Whether each element of an array of integers gives several neighbouring terms."""
    inner, outer = factor.loop("depth"), factor.loop("depth", 1)
    integers = (n for n in factor.stored if factor.formula.slots[n].dtype[0] in "su")
    return is_short(inner) and any((inner.strides[n], outer.strides[n]) == (0, 1) for n in integers)


class _Lanes:
    """What holds for each operand in vectors of some shape."""

    def __init__(self, part: Part, vectors: Vectors, target: Target) -> None:
        self._part, self._vectors, self._target = part, vectors, target
        spanned = 1 + (vectors.inner > 1)
        self._inner, self._line = part.loop(vectors.axis), part.loop(vectors.axis, spanned - 1)
        self._others = part.other_loops(vectors.axis, spanned)

    def stay_in_line(self, rank: int) -> bool:
        """A CPU masks the end of a single line, and that of each line of sums along the rows."""
        width, inner = self._vectors.width, self._vectors.inner
        if inner > 1 and self._inner.extent != inner:
            return False
        is_masked = rank == 1 or (self._vectors.axis == "rows" and "depth" not in self._part.loops)
        return (is_masked and not self._target.is_gpu) or self._line.extent % (width // inner) == 0

    def _is_aligned(self, operand: int, width: int) -> bool:
        geometry = self._part.geometry
        lookups = (stride for slot, stride in geometry.lookups if slot == operand)
        steps = (geometry.offsets[operand], *(loop.strides[operand] for loop in self._others), *lookups)
        return not self._target.is_gpu or not any(step % width for step in steps)

    def is_contiguous(self, operand: int) -> bool:
        return self._inner.strides[operand] == 1 and self._line.strides[operand] == self._vectors.inner

    def adjacent(self, operand: int) -> bool:
        return self.is_contiguous(operand) and self._is_aligned(operand, self._vectors.width)

    def same(self, operand: int) -> bool:
        return not self._inner.strides[operand] and not self._line.strides[operand]

    def packed(self, operand: int) -> bool:
        is_packed = not self._inner.strides[operand] and self._line.strides[operand] == 1
        return is_packed and self._is_aligned(operand, self._vectors.width // self._vectors.inner)

    def periodic(self, operand: int) -> bool:
        return not any(loop.strides[operand] for loop in (self._line, *self._others))


def best_vectors(part: Part, axis: Axis, widths: Sequence[int], target: Target) -> Vectors:
    """Of the first width that keeps a contiguous operand aligned."""
    rank, stored, fastest = max(1, len(part.loops[axis])), part.stored, part.loop(axis)
    spans = target.is_gpu and axis == "depth" and unpacks(part) and fastest.extent <= widths[0]
    for shape in [Vectors(axis, widths[0], inner=fastest.extent)] * spans + [Vectors(axis, it) for it in widths]:
        if not (lanes := _Lanes(part, shape, target)).stay_in_line(rank):
            continue
        adjacent, same = tuple(filter(lanes.adjacent, stored)), tuple(filter(lanes.same, part.slots))
        if shape.inner > 1:
            periodic = (n for n in part.slots if n not in same and lanes.periodic(n))
            shape = shape._replace(packed=tuple(filter(lanes.packed, stored)), periodic=tuple(periodic))
        if adjacent or not any(map(lanes.is_contiguous, stored)):
            return shape._replace(adjacent=adjacent, same=same)
    return Vectors(axis)


def factor_vectors(part: Part, side: int, fragment: Fragment, dtype: str, target: Target) -> Vectors:
    """Along the axis in which the factor's matrices are contiguous, whatever its vectors are."""
    axes = PART_AXES[side][1:]
    tables = dict(part.geometry.lookups)
    moving = [{n for loop in part.loops[axis] for n in part.stored if loop.strides[n] or n in tables} for axis in axes]
    full = set.intersection(*moving) or set(part.stored)

    def along(axis: Axis) -> Vectors:
        widest = vector_width(fragment, dtype, side, axis, target)
        return best_vectors(part, axis, [widest, *(it for it in (4, 2) if it < widest and target.is_gpu)], target)

    def worth(vectors: Vectors) -> tuple[bool, int, bool, bool]:
        size = sum(itemsize(part.formula, n) for n in vectors.adjacent if n in full)
        is_in_order = target.is_gpu and any(part.loop(vectors.axis).strides[n] == 1 for n in full)
        return bool(vectors.packed), size, is_in_order, vectors.width > 1

    return max(map(along, axes if fragment.turns else axes[1:]), key=worth)


def why_no_vectors(part: Part, vectors: Vectors, rank: int, target: Target) -> str | None:
    lanes = _Lanes(part, vectors, target)
    if not lanes.stay_in_line(rank):
        return f"vectors of {vectors.width} do not divide the {vectors.axis}"
    for kind in ("adjacent", "same", "packed", "periodic"):
        for operand in getattr(vectors, kind):
            if not getattr(lanes, kind)(operand):
                return f"{part.formula.slots[operand].name} has other strides or another alignment"
    return None
