"""A matrix product with odd rows, written by torch's aligned kernels straight into a dense result.

Every eighth row of the result starts at the same distance from a multiple of 16 bytes. So each such set of rows is one
matrix of a batch, and starts at a column that is aligned in it. Two narrow products give the columns at the ends.
"""

import torch

MULTIPLE = 8
# No row skips more columns than this at either end.
_END = MULTIPLE * (MULTIPLE - 1)


def staggered_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    (rows, inner), columns = left.shape, right.shape[1]
    if rows < MULTIPLE or columns < 2 * _END:
        return left @ right
    result, shift, height = left.new_empty(rows, columns), -columns % MULTIPLE, rows // MULTIPLE
    width, whole = (columns - (MULTIPLE - 1) * shift) // MULTIPLE * MULTIPLE, height * MULTIPLE
    torch.bmm(
        left[:whole].unflatten(0, (height, MULTIPLE)).transpose(0, 1),
        right.as_strided((MULTIPLE, inner, width), (shift * right.stride(1), *right.stride())),
        out=result.as_strided((MULTIPLE, height, width), (columns + shift, MULTIPLE * columns, 1)),
    )
    for end in (slice(_END), slice(-_END, None)):
        result[:, end] = left @ right[:, end]
    if whole < rows:
        torch.mm(left[whole:], right, out=result[whole:])
    return result


@torch.library.custom_op("opgen::staggered_mm", mutates_args=())
def staggered_mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A CPU gains nothing by it. Its graphs have the operator only so that they are the same as a GPU's."""
    return left @ right if left.is_cpu else staggered_product(left, right)


@staggered_mm.register_fake
def _(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.new_empty(left.shape[0], right.shape[1])
