"""The vectors in which a product's kernel reads each factor, and reads and writes beside the sums."""

from .._arrays import DTYPES
from .._devices import Target
from .fragments import UNIT_BYTES, Fragment
from .kernel import itemsize
from .tiling import LEFT, PART_AXES, RIGHT, SUMS, Axis, Matrices, Tiling, Vectors, is_short

# The sums that a thread of a GPU has side by side.
_MOST_ADJACENT_SUMS = 4


def vector_width(fragment: Fragment, dtype: str, part: int, axis: Axis, target: Target) -> int:
    """The most elements that a part's vectors have along the axis."""
    if target.is_gpu:
        return _MOST_ADJACENT_SUMS if part == SUMS else UNIT_BYTES // DTYPES[dtype].itemsize
    return fragment.rows if axis == "rows" else target.lanes * 4 // DTYPES[dtype].itemsize


def unpacks(matrices: Matrices) -> bool:
    """Whether each element of an array of integers gives several neighbouring terms."""
    inner, outer = matrices.loop("depth"), matrices.loop("depth", 1)
    integers = (
        n for side in (LEFT, RIGHT) for n in matrices.stored(side) if matrices.formula.slots[n].dtype[0] in "su"
    )
    return is_short(inner) and any((inner.strides[n], outer.strides[n]) == (0, 1) for n in integers)


class _Lanes:
    """What holds for each operand in vectors of some shape."""

    def __init__(self, matrices: Matrices, part: int, vectors: Vectors, target: Target) -> None:
        self._matrices, self._vectors, self._target = matrices, vectors, target
        spanned = 1 + (vectors.inner > 1)
        self._inner, self._line = matrices.loop(vectors.axis), matrices.loop(vectors.axis, spanned - 1)
        self._others = matrices.other_loops(part, vectors.axis, spanned)

    def stay_in_line(self, rank: int) -> bool:
        """A CPU masks the end of a single line."""
        width, inner = self._vectors.width, self._vectors.inner
        if inner > 1 and self._inner.extent != inner:
            return False
        return (rank == 1 and not self._target.is_gpu) or self._line.extent % (width // inner) == 0

    def _is_aligned(self, operand: int, width: int) -> bool:
        geometry = self._matrices.geometry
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


def best_vectors(matrices: Matrices, part: int, axis: Axis, widest: int, target: Target) -> Vectors:
    """For a GPU's factors, the widest that keep a contiguous operand aligned. Others have one width, or none."""
    rank, stored, fastest = max(1, len(matrices.loops[axis])), matrices.stored(part), matrices.loop(axis)
    spans = target.is_gpu and axis == "depth" and unpacks(matrices) and fastest.extent <= widest
    narrower = [it for it in (4, 2) if it < widest and target.is_gpu and part != SUMS]
    shapes = [Vectors(axis, it) for it in (widest, *narrower)]
    for shape in [Vectors(axis, widest, inner=fastest.extent)] * spans + shapes:
        if not (lanes := _Lanes(matrices, part, shape, target)).stay_in_line(rank):
            continue
        adjacent, same = tuple(filter(lanes.adjacent, stored)), tuple(filter(lanes.same, matrices.slots[part]))
        if shape.inner > 1:
            periodic = (n for n in matrices.slots[part] if n not in same and lanes.periodic(n))
            shape = shape._replace(packed=tuple(filter(lanes.packed, stored)), periodic=tuple(periodic))
        if adjacent or not any(map(lanes.is_contiguous, stored)):
            return shape._replace(adjacent=adjacent, same=same)
    return Vectors(axis)


def factor_vectors(matrices: Matrices, part: int, fragment: Fragment, dtype: str, target: Target) -> Vectors:
    """Along the axis in which the factor's matrices are contiguous, whatever its vectors are."""
    own = PART_AXES[part][1:]
    full = [n for n in matrices.stored(part) if all(any(it.strides[n] for it in matrices.loops[axis]) for axis in own)]
    full = full or matrices.stored(part)

    def worth(vectors: Vectors) -> tuple[bool, int, bool, bool]:
        strides, adjacent = matrices.loop(vectors.axis).strides, [n for n in vectors.adjacent if n in full]
        is_in_order = target.is_gpu and any(strides[n] == 1 for n in full)
        return (
            bool(vectors.packed),
            sum(itemsize(matrices.formula, n) for n in adjacent),
            is_in_order,
            vectors.width > 1,
        )

    axes = own if fragment.turns else own[1:]
    choices = (best_vectors(matrices, part, it, vector_width(fragment, dtype, part, it, target), target) for it in axes)
    return max(choices, key=worth)


def why_no_vectors(matrices: Matrices, tiling: Tiling, part: int, target: Target) -> str | None:
    vectors = tiling.vectors[part]
    lanes = _Lanes(matrices, part, vectors, target)
    if not lanes.stay_in_line(tiling.rank(vectors.axis)):
        return f"vectors of {vectors.width} do not divide the {vectors.axis}"
    for kind in ("adjacent", "same", "packed", "periodic"):
        for operand in getattr(vectors, kind):
            if not getattr(lanes, kind)(operand):
                return f"{matrices.formula.slots[operand].name} has other strides or another alignment"
    return None
