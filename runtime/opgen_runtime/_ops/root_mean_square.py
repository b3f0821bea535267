"""The arithmetic of RMS normalisation, for rows of any size that their type can hold.

It runs on traced arrays when a fused function calls the operator, and on the code generator's values for the operator's
own kernels, whose formulas bundles and tuning files name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A mean square beyond `limit` or its inverse is taken from elements divided or multiplied by `scale`. These
# (limit, scale, shift) leave room for rows of 2^48 elements.
_POWERS = {"f32": (2.0**100, 2.0**90, 2.0**48), "f64": (2.0**960, 2.0**600, 2.0**128)}


def has_room_for_squares(stored: str, computing: str) -> bool:
    return stored == "f16" or (computing == "f64" and stored != "f64")


class Root(NamedTuple):
    """The inverse of a row's root may itself be out of range, so `shift`, a power of two, is split off it.

    That is 1 for ordinary rows, and None where it always would be.
    """

    shift: Any
    inverse: Any


class RootMeanSquare(NamedTuple):
    """`xp` has NumPy's multiply, square, sqrt, where and ones_like. `means` gives the mean of each term's row."""

    xp: Any
    means: Callable[..., Sequence[Any]]

    def root(self, x: Any, eps: Any, stored: str, computing: str, least_eps: float = 0.0) -> Root:
        """Squares may overflow or underflow, so two scaled sums run beside the plain one."""
        xp, times = self.xp, self.xp.multiply
        if has_room_for_squares(stored, computing):
            (plain,) = self.means(times(x, x))
            return Root(None, 1 / xp.sqrt(plain + eps))
        limit, scale, shift = _POWERS[computing]
        plain, of_shrunk, of_grown = self.means(times(x, x), *(xp.square(times(x, it)) for it in (1 / scale, scale)))
        rough, one = plain + eps, xp.ones_like(plain)

        def by_size(huge: Any, ordinary: Any, tiny: Any) -> Any:
            rest = xp.where(rough < 1 / limit, tiny, ordinary) if least_eps < 1 / limit else ordinary
            return xp.where(rough > limit, huge, rest)

        used = by_size(1 / scale, one, scale)
        root = xp.sqrt(by_size(of_shrunk, plain, of_grown) + times(times(eps, used), used))
        return Root(by_size(1 / shift, one, shift), by_size(shift / scale, one, scale / shift) / root)

    def divided(self, rows: Any, root: Root) -> Any:
        return self.xp.multiply(rows if root.shift is None else self.xp.multiply(rows, root.shift), root.inverse)

    def gradient(self, g: Any, unit: Any, root: Root) -> Any:
        """Of the input, from `unit`, the divided rows, and `g`, their gradient."""
        (along,) = self.means(self.xp.multiply(g, unit))
        return self.divided(g - self.xp.multiply(unit, along), root)
